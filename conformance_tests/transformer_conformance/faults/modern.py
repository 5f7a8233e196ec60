"""Mistakes in the features of attention kernels, and in rotary decoders."""

import math
from typing import Any

import numpy as np

from transformer_conformance.faults.fault import Evidence, Fault, each, seen_in
from transformer_conformance.harness.candidate import CACHED
from transformer_conformance.harness.draw import DISTINCT
from transformer_conformance.oracle.evaluation import OUTPUT, Oracle
from transformer_reference.substitution import Function, Reference

_UNTURNED = ("rotary_angles", lambda ref, paper, positions, each: paper(0 * positions, each))


def _tiled(ref: Reference, paper: Function, x: Any, heads: int) -> Any:
    return np.concatenate([x] * (heads // x.shape[-3]), axis=-3)


def _cap_last(ref: Reference, paper: Function, scores: Any, cap: Any, *rest: Any) -> Any:
    return ref.soft_cap(paper(scores, None, *rest), cap)


def _other_pairing(ref: Reference, paper: Function, positions: Any, frequencies: Any) -> Any:
    pairs = len(frequencies)
    neighbours = ref.pairing(2 * pairs)[1][0] == 1
    laid_out = np.tile(frequencies, 2) if neighbours else np.repeat(frequencies, 2)
    return positions[:, None] * laid_out


def _steps_are_all_at_zero(seen: Evidence) -> bool:
    if seen.candidate.component.name != "rotary_decoder" or not seen.candidate.takes("cached"):
        return False
    trial = seen.trial({**DISTINCT, "heads": [2], "layers": [1]})
    case = trial.case()
    oracle = Oracle(trial.candidate.component.formula, trial.choices, [_UNTURNED])
    return not oracle.output_budget(case, trial.dtype).rejects({OUTPUT: trial.run(case, CACHED)})


FAULTS = (
    Fault(
        "groups-tiled",
        "attention",
        "key heads are repeated as a block, so query heads read the wrong ones",
        "repeat each key head in place, as repeat_interleave does",
        each("share_heads", _tiled),
    ),
    Fault(
        "scale-argument-misused",
        "attention",
        "the given scale is ignored, divides the scores, or comes on top of 1 / √d_k",
        "multiply the scores by it alone",
        each(
            "scaled",
            lambda ref, paper, scores, scale, d_k: paper(scores, scale and None, d_k),
            lambda ref, paper, scores, scale, d_k: paper(scores, scale and 1 / scale, d_k),
            lambda ref, paper, x, scale, d_k: paper(x, scale and scale / math.sqrt(d_k), d_k),
        ),
    ),
    Fault(
        "alibi-reversed",
        "attention",
        "ALiBi favours distant keys, or gives the slopes to the heads in reverse",
        "subtract slope · (query's position − key's position)",
        each(
            "alibi",
            lambda ref, paper, slopes, *sizes: paper(-slopes, *sizes),
            lambda ref, paper, slopes, *sizes: paper(slopes[::-1], *sizes),
        ),
    ),
    Fault(
        "window-off-by-one",
        "attention",
        "the sliding window holds one key too many or too few",
        "keep the keys at a distance below the window, the query's own among them",
        each(
            "sliding_window",
            lambda ref, paper, queries, keys, size: paper(queries, keys, size + 1),
            lambda ref, paper, queries, keys, size: paper(queries, keys, size - 1) | (size == 1),
        ),
    ),
    Fault(
        "window-lost-in-decoding",
        "attention",
        "a single query ignores the sliding window, and reads the whole cache",
        "keep only the last `window` keys and values for a single query too",
        each("sliding_window", lambda ref, paper, n, *rest: paper(n, *rest) | (n == 1)),
    ),
    Fault(
        "sinks-dropped",
        "attention",
        "the sinks take no weight: they are left out, or the weights are normalised again",
        "add exp(sink) to the softmax's denominator on every code path",
        each("softmax_with_sinks", lambda ref, paper, scores, sinks: ref.softmax(scores)),
    ),
    Fault(
        "sinks-misused",
        "attention",
        "a sink goes to the wrong head, or is added to the denominator without exp",
        "treat each head's sink as one more score of that head",
        each(
            "softmax_with_sinks",
            lambda ref, paper, scores, sinks: paper(scores, sinks[::-1]),
            lambda ref, paper, scores, sinks: paper(scores, sinks[:1]),
            lambda ref, paper, scores, sinks: paper(scores, np.log(sinks)),
        ),
    ),
    Fault(
        "cap-misshapen",
        "attention",
        "the cap divides before the tanh or multiplies after it, and not both",
        "use cap · tanh(x / cap)",
        each(
            "soft_cap",
            lambda ref, paper, x, cap: paper(x * (cap or 1), cap),
            lambda ref, paper, x, cap: paper(x, cap) / (cap or 1),
        ),
    ),
    Fault(
        "cap-after-mask",
        "attention",
        "the cap is applied after the mask, which turns −∞ into −softcap",
        "cap the scores first",
        each("capped_and_masked", _cap_last),
    ),
    Fault(
        "packing-leaks",
        "attention",
        "packed sequences attend to each other",
        "hide the keys of every other sequence",
        each("same_sequence", lambda ref, paper, lengths: paper(lengths) | True),
    ),
    Fault(
        "rotary-offset-lost",
        "rotary",
        "new tokens are rotated as if the cache were empty",
        "count positions from the number of tokens in the cache",
        each("rotary", lambda ref, paper, x, offset=0: paper(x)),
        seen_in("MOD-2", "LLM-2", saying="differs", when=_steps_are_all_at_zero),
    ),
    Fault(
        "rotary-pairs-mixed",
        "rotary",
        "features are paired one way and their angles laid out the other, which is no rotation",
        "repeat each angle in place for neighbouring pairs, and the whole table for halves",
        each("rotary_angles", _other_pairing),
    ),
    Fault(
        "rotary-one-sided",
        "rotary_attention",
        "the queries or the keys are not rotated, or neither is",
        "rotate both, and keep the results",
        each(
            "positioned",
            lambda ref, paper, w, role, x: x if role == "k" else paper(w, role, x),
            lambda ref, paper, w, role, x: x if role == "q" else paper(w, role, x),
            lambda ref, paper, w, role, x: x,
        ),
    ),
    Fault(
        "rms-centred",
        "rms_norm",
        "the mean is subtracted, or the variance used; the RMS norm has neither",
        "divide x by √(mean(x²) + eps)",
        each(
            "rms_norm",
            lambda ref, paper, w, x: paper(w, x - ref.mean(x)),
            lambda ref, paper, w, x: w["gain"] * x / ref.deviation(x - ref.mean(x)),
        ),
    ),
    Fault(
        "rms-sum",
        "rms_norm",
        "the squares are summed, and not averaged",
        "take their mean",
        each("mean", lambda ref, paper, x: ref.row_sum(x)),
    ),
    Fault(
        "gate-misplaced",
        "gated_feed_forward",
        "the activation is missing, or is applied to the product",
        "use silu(x W_g) · x W_u",
        [
            *each("gate", lambda ref, paper, x: x),
            *each(
                "gated_feed_forward",
                lambda ref, paper, w, x: ref.project(
                    w, "d", ref.gate(ref.project(w, "g", x) * ref.project(w, "u", x))
                ),
            ),
        ],
    ),
)
