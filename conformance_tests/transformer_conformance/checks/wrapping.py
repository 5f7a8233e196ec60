"""A sub-layer that brings its own residual connection or norm."""

from collections.abc import Callable
from typing import Any

from transformer_conformance.checks.general import WIDE
from transformer_conformance.checks.masking import UNMASKED
from transformer_conformance.harness.candidate import Candidate
from transformer_conformance.harness.component import Search
from transformer_conformance.harness.draw import Regime
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Case
from transformer_reference.substitution import Reference
from transformer_reference.weights import scope
from transformer_spec.variants import Choices

TINY: Regime = {**UNMASKED, **WIDE, "scale": ["tiny"]}
NORM_PROBES = ({**UNMASKED, **WIDE}, TINY, {**TINY, "scale": ["minute"]})


def has_norm(choices: Choices) -> bool:
    return choices.get("wrapping") in ("residual_and_norm", "norm_only")


def least_width(trial: Trial) -> int:
    return WIDE["least width"][0] if has_norm(trial.choices) else 1


def wrapped(
    ref: Reference, case: Case, choices: Choices, x: Any, sublayer: Callable[[Any], Any]
) -> Any:
    norm = {"gain": 1.0, "bias": 0.0, **scope(case.weights, "norm")}
    match choices.get("wrapping"):
        case "residual_and_norm":
            return ref.residual(norm, x, sublayer, ref.no_dropout)
        case "norm_only":
            return sublayer(ref.layer_norm(norm, x))
        case "residual_only":
            return x + sublayer(x)
    return sublayer(x)


def searches(variant: str, regime: Regime) -> list[Search]:
    """For the sub-layer's own variant, and those of its norm if it has one."""

    def bare(candidate: Candidate, choices: Choices) -> str | None:
        return "it has a norm" if has_norm(choices) else None

    def normed(candidate: Candidate, choices: Choices) -> str | None:
        return None if has_norm(choices) else "it has no norm"

    probes = [{**regime, **probe} for probe in NORM_PROBES]
    return [
        Search([variant], [regime], [bare]),
        Search([variant, "norm_placement", "norm_eps"], probes, [normed]),
    ]
