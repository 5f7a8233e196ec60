"""Mistakes that any component can hold: in its parameters, its gradients and its code paths."""

import re

from transformer_conformance.faults.fault import Evidence, Fault, seen_in
from transformer_conformance.harness.candidate import EVALUATION
from transformer_conformance.harness.draw import DISTINCT


def _builds_in_forward(seen: Evidence) -> bool:
    trial = seen.trial(DISTINCT)
    instance = trial.instance(case := trial.case())
    return instance.library.makes_parameters(lambda: trial.run(case))


def _only_under_a_mask(seen: Evidence) -> bool:
    trial = seen.trial({**DISTINCT, "padding": ["right"], "least width": [8], "use": ["self"]})
    case = trial.case()
    _, gradients = trial.instance(case).gradients(case, trial.upstream(case))
    scoring = [x for name, x in gradients.items() if re.search(r"w_[qk]$|^key$", name)]
    return any(not x.any() for x in scoring) and bool(case.keywords or "source" in case.arguments)


FAULTS = (
    Fault(
        "mask-detaches",
        "attention",
        "masking cuts the scores out of the graph, so queries and keys never learn (§5)",
        "do not mask through .data or .detach()",
        signs=seen_in("GEN-4", "GEN-8", when=_only_under_a_mask),
    ),
    Fault(
        "uninitialised",
        "multi_head_attention",
        "a parameter is left as uninitialised memory",
        "initialise what torch.empty or torch.Tensor(...) returns",
        signs=seen_in("GEN-7", saying="is not finite"),
    ),
    Fault(
        "parameters-shared",
        "encoder_layer",
        "one module serves in two places that the paper gives separate parameters (§3.1, §3.3)",
        "give each place a module of its own; look for a name used twice, or [layer] * n",
        signs=seen_in("GEN-7", saying="is shared by"),
    ),
    Fault(
        "sublayer-unused",
        "encoder_layer",
        "a sub-layer is built and never called (§3.1)",
        "call it, and keep its result",
        signs=seen_in("GEN-7", saying="is never used"),
    ),
    Fault(
        "built-in-forward",
        "multi_head_attention",
        "a layer is created inside the call, so its weights are new each time and never learn",
        "create it in the constructor",
        signs=seen_in(
            "GEN-5",
            "GEN-7",
            "ATT-1",
            "MHA-1",
            "FFN-1",
            "EMB-1",
            "ENC-1",
            "DEC-1",
            "MOD-1",
            when=lambda seen: (
                _builds_in_forward(seen)
                and (seen.requirement == "GEN-7" or not seen.trial({}).is_repeatable(EVALUATION))
            ),
        ),
    ),
    Fault(
        "backward-strided",
        "attention",
        "a hand-written backward pass assumes contiguous arrays",
        "use the strides, or make the upstream gradient contiguous first",
        signs=seen_in(
            "GEN-4", when=lambda seen: "strided" in seen.picks and seen.passes({"strided": [False]})
        ),
    ),
    Fault(
        "input-overwritten",
        "layer_norm",
        "an in-place operation changes the caller's array",
        "write x = x + y for x += y, or copy first",
        signs=seen_in("GEN-3", saying="^overwrites"),
    ),
    Fault(
        "paths-disagree",
        "attention",
        "a fast path and a slow one compute different things",
        "make both compute the formula, or remove one",
        signs=seen_in(
            "GEN-5",
            saying="differs from the usual path",
            when=lambda seen: not seen.picks.get("finite float mask"),
        ),
    ),
    Fault(
        "decoding-differs",
        "transformer",
        "decoding computes another distribution than training does",
        "give each step its true position, its whole past and the same scaling",
        signs=seen_in("MOD-2", saying="differs"),
    ),
)
