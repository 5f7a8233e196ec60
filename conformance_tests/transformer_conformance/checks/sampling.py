"""The distribution that a sampler draws from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from transformer_conformance.checks import general
from transformer_conformance.harness.component import Check, Component, Search
from transformer_conformance.harness.draw import Regime
from transformer_conformance.harness.trial import Trial
from transformer_conformance.oracle.noise import Noisy
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Uninformative
from transformer_reference.substitution import Reference
from transformer_spec import Block
from transformer_spec.variants import Choices

SWITCHED_OFF: Mapping[str, float | None] = {
    "temperature": 1.0,
    "top_k": None,
    "top_p": None,
    "min_p": None,
    "repetition_penalty": 1.0,
}
"""Every setting that a sampler takes is passed, so that its own defaults play no part."""

_OPTIONS: Mapping[str, list[Any]] = {
    "temperature": [0.5, 2.0],
    "top_k": [3, 1, 2, 4],
    "top_p": [0.7, 0.3, 0.85],
    "min_p": [0.3, 0.15],
    "repetition_penalty": [2.0, 1.5],
}
_AXES = ("batch", "vocab_size")
_DRAWS, _SPARE_ROWS, _NUDGES = 20_000, 60, 16


def _clear_of_thresholds(trial: Trial, logits: Array, settings: dict[str, Any]) -> Array:
    """Which rows keep the same tokens when logits and thresholds move by more than rounding."""
    margin, kept = max(8 * trial.dtype.roundoff, 0.01), []
    for _ in range(_NUDGES):
        moved = logits + margin * trial.rng.choice([-1, 1], logits.shape)
        nudged = {
            name: settings[name] * (1 + margin * trial.rng.choice([-1, 1]))
            for name in ("top_p", "min_p")
            if settings.get(name)
        }
        kept.append(trial.oracle.reference.sampling_distribution(moved, **settings | nudged) > 0)
    clear: Array = np.all(np.equal(kept, kept[0]), axis=(0, 2))
    return clear


def _draw(trial: Trial) -> Case:
    draw, takes = trial.draw, trial.candidate.takes
    batch, vocabulary = draw.size("batch", 3), draw.size("vocab_size", 9, 5)
    wanted = draw.directed("features", "temperature").split()
    settings: dict[str, Any] = {
        name: draw.pick(name, _OPTIONS[name]) if name in wanted else off
        for name, off in SWITCHED_OFF.items()
        if takes(name)
    }
    logits, axes = trial.normal(batch + _SPARE_ROWS, vocabulary), {"logits": _AXES}
    if takes("history"):
        history = trial.rng.integers(vocabulary, size=(len(logits), 3))
        settings["history"], axes["history"] = history[:, [0, 1, 0, 2]], ("batch", "history")
    rows = np.flatnonzero(_clear_of_thresholds(trial, logits, settings))[:batch]
    if len(rows) < batch:
        raise Uninformative(f"{trial.dtype.name} is too coarse to tell which tokens are kept")
    if takes("draws"):
        settings["draws"] = draw.pick("draws", [_DRAWS])
    return Case({"logits": logits}, axes, _AXES, settings).take("batch", rows)


def _distribution(ref: Reference, case: Case, choices: Choices) -> Any:
    settings = dict(case.keywords)
    draws = settings.pop("draws", 0)
    p = ref.sampling_distribution(case["logits"], **settings)
    return p.counted(draws) if draws and isinstance(p, Noisy) else p


def _call(block: Block[Any], case: Case, arity: int, keywords: Mapping[str, Any]) -> Any:
    """Drawn tokens are turned into each one's share of the draws."""
    result = block.call(case["logits"], **keywords)
    if not keywords.get("draws"):
        return result
    tokens = np.array(result.tolist())
    return np.mean(tokens[..., None] == np.arange(case["logits"].shape[-1]), axis=-2)


def _with(features: str, **more: list[Any]) -> Regime:
    return {"features": [features], "batch": [3], "vocab_size": [8], **more}


def _setting(requirement: str, features: str, *more: Regime) -> Check:
    telling = [_with(features), *more]
    return Check(
        requirement,
        general.matches_reference,
        [{"features": [features]}, *telling],
        dtypes="every",
        after_formula=True,
        telling=telling,
        features=features.split(),
        effort=0.5,
    )


_ORDERS = [
    _with("temperature top_p min_p", temperature=[0.5], top_p=[0.85], min_p=[0.15]),
    _with("top_k top_p", top_k=[3], top_p=[0.7]),
]

COMPONENTS = [
    Component(
        name="sampler",
        draw=_draw,
        formula=_distribution,
        invoke=_call,
        searches=[Search(["temperature_order", "filter_input"], _ORDERS)],
        checks=[
            general.SHAPE,
            general.formula("SAM-1", _with("temperature"), _with(""), effort=0.5),
            _setting("SAM-2", "top_k"),
            _setting("SAM-3", "top_p", _with("top_p", top_p=[0.85])),
            _setting("SAM-4", "min_p"),
            _setting("SAM-5", "repetition_penalty"),
            replace(
                _setting("SAM-6", " ".join(SWITCHED_OFF), *_ORDERS),
                after=("SAM-2", "SAM-3", "SAM-4", "SAM-5"),
            ),
            general.DECLARED,
        ],
    )
]
