"""Mistakes in dropout, the loss, the schedule and the optimiser."""

import math
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.faults.fault import Evidence, Fault, each, seen_in
from transformer_conformance.harness.candidate import EVALUATION, TRAINING
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_reference.substitution import Function, Reference
from transformer_spec import PAD


def _share_of_real(target: Any) -> float:
    return float(np.mean(target != PAD))


def _smoothing_everywhere(
    by_all: bool, ref: Reference, paper: Function, logits: Any, target: Any, smoothing: float
) -> Any:
    real, everywhere = target != PAD, np.full_like(target, PAD + 1)
    spread = ref.token_mean(
        -np.sum(ref.log_softmax(logits), axis=-1) / logits.shape[-1], everywhere
    )
    summed = ref.token_mean(np.ones(target.shape), target) > 1
    share = 1 if by_all or summed else real.mean()
    return (1 - smoothing) * paper(logits, target, 0.0) + smoothing * spread / share


def _drops_the_sum(seen: Evidence) -> bool:
    """It leaves exact zeros in the output or, before a norm, matches the reference that does so."""
    trial = seen.trial({**DISTINCT, "dropout": [0.5], "least width": [16], "padding": ["none"]})
    if (trial.run(trial.case(), TRAINING) == 0).mean() > 0.25:
        return True
    (form,) = each(
        "residual", lambda ref, _, norm, x, f, drop: ref.layer_norm(norm, drop(x + f(x)))
    )
    return seen.requirement == "DRP-5" and seen.passes({}, form)


def _stops_after_evaluation(seen: Evidence) -> bool:
    trial = seen.trial({**DISTINCT, "dropout": [0.5], "batch": [16], "padding": ["none"]})
    case = trial.case()
    at_first = trial.is_random(case, TRAINING)
    trial.run(case, EVALUATION)
    return at_first and not trial.is_random(case, TRAINING)


def _unscaled(seen: Evidence) -> bool:
    trial = seen.trial({**DISTINCT, "dropout": [0.5]})
    output = trial.run(case := trial.case(), TRAINING)
    return bool(output.any() and np.allclose(output, np.where(output == 0, 0, case["x"])))


def _ignores_the_rate(seen: Evidence) -> bool:
    trial = seen.trial({**DISTINCT, "dropout": [0.0], "batch": [16], "padding": ["none"]})
    return trial.is_random(case := trial.case(), TRAINING) and not trial.is_random(case, EVALUATION)


def _at_twice_the_rate(seen: Evidence) -> bool:
    measured, kept = float(seen.violation.detail.partition(" ")[0]), 1 - seen.picks["dropout"]
    return bool(abs(1 - measured - kept**2) < 0.07)


def _at_the_edges(seen: Evidence) -> bool:
    """With some padding and no tiny probability, it is right."""
    easy: Regime = {
        "pads": ["right"],
        "spread": [2],
        "length": [3, 4],
        "batch": [2],
    }
    return seen.is_precise and seen.passes(easy)


FAULTS = (
    Fault(
        "input-not-shifted",
        "transformer",
        "the decoder's input is not shifted, so it reads the token that it must predict (§3.1)",
        "feed START and all but the last target token",
        each("shift_right", lambda ref, paper, target: target),
    ),
    Fault(
        "dropout-in-evaluation",
        "dropout",
        "dropout stays active in evaluation (§5.4)",
        "pass training=self.training, or use a module that is registered",
        signs=seen_in("DRP-1", saying="changes"),
    ),
    Fault(
        "dropout-after-sum",
        "encoder_layer",
        "dropout is applied after the residual sum, so it cuts the residual path too (§5.4)",
        "use x + Dropout(Sublayer(x))",
        signs=seen_in("DRP-5", "DRP-4", when=_drops_the_sum),
    ),
    Fault(
        "dropout-switched-off",
        "dropout",
        "a call in evaluation mode switches dropout off for good (§5.4)",
        "read the mode on each call, and leave the rate alone",
        signs=seen_in("DRP-3", "DRP-4", when=_stops_after_evaluation),
    ),
    Fault(
        "dropout-unscaled",
        "dropout",
        "the elements that are kept are not scaled up (§5.4)",
        "divide them by 1 − rate",
        signs=seen_in("DRP-2", when=_unscaled),
    ),
    Fault(
        "rate-not-passed",
        "multi_head_attention",
        "the dropout rate does not reach every submodule, so one keeps its own default (§5.4)",
        "pass the rate to each part that drops",
        signs=seen_in(
            "GEN-5",
            "DRP-4",
            "DRP-5",
            saying="random in training|wrong rate|in training",
            when=_ignores_the_rate,
        ),
    ),
    Fault(
        "dropout-twice",
        "encoder_layer",
        "one output is dropped twice, as by its own module and again by the layer (§5.4)",
        "drop it in one place",
        signs=seen_in("DRP-4", when=_at_twice_the_rate),
    ),
    Fault(
        "dropout-missing",
        "encoder_layer",
        "nothing is dropped at one of the paper's places (§5.4)",
        "drop each sub-layer's output, and the sum of embeddings and positions, at the model's "
        "rate",
        signs=seen_in("DRP-4", when=lambda seen: seen.violation.detail.startswith("0.000")),
    ),
    Fault(
        "padding-counted",
        "label_smoothed_loss",
        "the loss is divided by a count that includes padding (§5.4)",
        "divide by the number of real tokens",
        each("token_mean", lambda ref, paper, x, ids: paper(x, ids) * _share_of_real(ids)),
    ),
    Fault(
        "padding-trained",
        "label_smoothed_loss",
        "padding is trained on like any other token (§5.4)",
        "leave PAD targets out of the sum and of the count",
        each("token_mean", lambda ref, paper, x, ids: paper(x, np.full_like(ids, PAD + 1))),
    ),
    Fault(
        "smoothing-on-padding",
        "label_smoothed_loss",
        "the smoothing term is summed over padding too (§5.4)",
        "leave PAD targets out of both terms",
        each(
            "label_smoothed_loss",
            partial(_smoothing_everywhere, False),
            partial(_smoothing_everywhere, True),
        ),
    ),
    Fault(
        "loss-edge-case",
        "label_smoothed_loss",
        "the loss breaks on a batch with no padding, or where a probability rounds to 0",
        "use log_softmax, and multiply by a mask instead of indexing by the pads",
        signs=seen_in("LOSS-1", "GEN-1", saying="^raises|NaN|infinity", when=_at_the_edges),
    ),
    Fault(
        "step-off-by-one",
        "learning_rate",
        "the schedule is off by one step (§5.3)",
        "give the first update the rate of step 1",
        each(
            "learning_rate",
            lambda ref, paper, step, *rest: paper(step + 1, *rest),
            lambda ref, paper, step, *rest: paper(max(1, step - 1), *rest),
            lambda ref, paper, step, *rest: paper(step - 1, *rest) if step > 1 else 0.0,
        ),
    ),
    Fault(
        "adam-default-beta",
        "adam",
        "β₂ is 0.999, the usual default; the paper uses 0.98 (§5.3)",
        "pass betas=(0.9, 0.98)",
        [(("BETA_2", 0.999),)],
    ),
    Fault(
        "adam-default-eps",
        "adam",
        "ε is 1e-8, the usual default; the paper uses 1e-9 (§5.3)",
        "pass eps=1e-9",
        [(("EPSILON", 1e-8),)],
    ),
    Fault(
        "adam-uncorrected",
        "adam",
        "the moments are not corrected for their start from zero (§5.3)",
        "divide m by 1 − β₁^t and v by 1 − β₂^t",
        [
            (
                ("adam_direction", lambda ref, paper, m, v, step: paper(m, v, math.inf)),
                ("unbiased", lambda ref, paper, moment, beta, step: moment),
            )
        ],
    ),
)
