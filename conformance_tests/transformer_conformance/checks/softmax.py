"""Softmax."""

from dataclasses import replace
from typing import Any

import numpy as np

from transformer_conformance.checks import buffers, general, masking, needs
from transformer_conformance.harness.component import Check, Component
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.masks import Masking
from transformer_conformance.harness.trial import Trial
from transformer_conformance.oracle.evaluation import OUTPUT, Oracle
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Uninformative, Violation
from transformer_reference.substitution import Reference
from transformer_spec.variants import Choices

SPREADS = {"ordinary": 1.0, "flat": 0.01, "sharp": 10.0, "large": 200.0}
"""The standard deviation of the scores. All stay within the ordinary range of ±1,000."""

VARIED: Regime = {**DISTINCT, "scores": ["sharp", "flat", "large"]}
LONG: Regime = {
    "batch": [1, 2],
    "heads": [1, 2],
    "queries": [1, 3],
    "keys": [65, 63, 129, 255, 257, 1024, 1025],
    "length": [33, 65, 63, 129],
    "scores": ["ordinary", "flat"],
}

_AXES = ("batch", "queries", "keys")


def _draw(trial: Trial) -> Case:
    draw, masks = trial.draw, Masking.draw(trial)
    batch, queries = draw.size("batch", 3), draw.size("queries", 3)
    sizes = batch, queries, draw.size("keys", 6, queries if masks.pattern == "causal" else 1)
    scores = SPREADS[draw.directed("scores", "ordinary")] * trial.normal(*sizes)
    keywords, axes = masks.fill(trial, sizes, _AXES)
    return Case({"scores": scores}, {"scores": _AXES, **axes}, _AXES, keywords)


def _formula(ref: Reference, case: Case, choices: Choices) -> Any:
    return ref.softmax(case["scores"], case.keywords.get("mask"))


def require_distribution(trial: Trial, case: Case, weights: Array) -> None:
    def totals(*args: Any) -> Any:
        return np.sum(trial.candidate.component.formula(*args), axis=-1, keepdims=True)

    if (weights < 0).any():
        raise Violation("a weight is negative", f"got {weights.min():.7g}")
    budget = Oracle(totals, trial.choices).output_budget(case, trial.dtype)
    got = {OUTPUT: weights.sum(-1, keepdims=True)}
    trial.require_close(budget, got, "the sum of a row of weights differs from 1")


def require_zero_where_masked(weights: Array, allowed: Array, when: str = "") -> None:
    if (leak := np.where(allowed, 0.0, weights)).any():
        raise Violation(
            f"a masked key has weight{when}", f"got {np.abs(leak).max():.7g}, expected 0"
        )


def _weights_sum_to_one(trial: Trial) -> None:
    case = trial.case()
    require_distribution(trial, case, trial.run(case))


def _shifting_a_row_changes_nothing(trial: Trial) -> None:
    case = trial.case()
    # On a grid of halves, and this small, the shifted scores are exact even in bfloat16.
    scores = np.clip(np.round(2 * case["scores"]) / 2, -8, 8)
    shift = trial.rng.integers(-40, 40, (*scores.shape[:-1], 1))
    before, after = case.changed({"scores": scores}), case.changed({"scores": scores + shift})
    message = "adding a constant to a row of scores changes its weights"
    trial.require_law(after, trial.run(after), trial.run(before), message)


def _large_scores_give_finite_weights(trial: Trial) -> None:
    case = trial.case()
    level = trial.draw.pick("added", [990, -990])
    case = trial.rounded(case.changed({"scores": case["scores"] + level}))
    if not np.isfinite(trial.run(case)).all():
        raise Violation(f"weights are not finite for scores near {level}")


def _masked_keys_weigh_nothing(trial: Trial, level: float = 490, when: str = "") -> None:
    case = trial.case()
    if (mask := case.keywords.get("mask")) is None or mask.all():
        raise Uninformative("nothing was hidden")
    # The masked keys score far higher than the others, which is the hardest case for a fill.
    scores = case["scores"] + np.where(mask, -level, level) * trial.draw.pick("opposed", [0, 1, 2])
    case = trial.rounded(case.changed({"scores": scores}))
    weights = trial.run(case)
    require_zero_where_masked(np.nan_to_num(weights) if when else weights, mask, when)


def _mask_holds_against_any_score(trial: Trial) -> None:
    _masked_keys_weigh_nothing(
        trial, trial.dtype.largest**0.8, " when the allowed scores are very negative"
    )


_MASK = [needs.takes("mask")]

COMPONENTS = [
    Component(
        name="softmax",
        draw=_draw,
        formula=_formula,
        checks=[
            *general.CALLS,
            general.formula(
                "SMX-1", masking.UNMASKED, masking.MASKED, VARIED, LONG, general.STRIDED
            ),
            Check("SMX-2", _weights_sum_to_one, [general.ANY, VARIED, LONG], dtypes="every"),
            Check("SMX-3", _shifting_a_row_changes_nothing, [DISTINCT], dtypes="every"),
            Check("SMX-4", _large_scores_give_finite_weights, dtypes="every", effort=2),
            Check(
                "SMX-5",
                _masked_keys_weigh_nothing,
                [masking.PADDED],
                _MASK,
                dtypes="every",
                effort=3,
            ),
            general.gradients(DISTINCT, VARIED, general.STRIDED),
            masking.EMPTY_ROWS,
            replace(masking.INFINITE_FILL, test=_mask_holds_against_any_score, effort=3),
            *buffers.OF_SOFTMAX,
        ],
    )
]
