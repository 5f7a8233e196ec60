"""The features that attention kernels have beyond the paper's."""

from dataclasses import replace
from typing import Any

import numpy as np

from transformer_conformance.checks import general
from transformer_conformance.checks.masking import BY_FLAGS, MASKED, UNMASKED
from transformer_conformance.harness.component import Check
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.masks import effective_mask
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Case
from transformer_conformance.records.exceptions import Uninformative
from transformer_reference.substitution import Reference

FEATURES = ("grouped", "scale", "slopes", "window", "softcap", "sinks", "lengths")


def with_features(trial: Trial, case: Case) -> Case:
    """Those that the regime directs, and that the candidate takes."""
    draw, wanted = trial.draw, trial.draw.directed("features", "").split()
    if not (wanted := [name for name in wanted if trial.candidate.takes(name)]):
        return case
    keywords, axes, arguments = dict(case.keywords), dict(case.axes), dict(case.arguments)
    queries, keys = case["query"].shape[2], case["key"].shape[2]
    if {"slopes", "window"} & set(wanted):
        seen = effective_mask(trial.oracle.reference, case, trial.choices)
        future = ~trial.oracle.reference.causal_mask(queries, keys)
        is_causal = not ((seen if seen.dtype == bool else seen > -np.inf) & future).any()
        if not is_causal or (queries not in (1, keys) and "causal" not in keywords):
            raise Uninformative("it cannot be made causal")
    if "grouped" in wanted:
        batch, heads, *rest = case["query"].shape
        arguments["query"] = trial.normal(batch, heads * draw.pick("group", [2, 3]), *rest)
        for name in ("key", "value"):
            axes[name] = ("batch", "kv_heads", *axes[name][2:])
        keywords["grouped"] = True
    if "slopes" in wanted:
        keywords["slopes"] = trial.rng.uniform(0.1, 1, arguments["query"].shape[1])
        axes["slopes"] = ("heads",)
    if "sinks" in wanted:
        keywords["sinks"] = 1 + trial.normal(arguments["query"].shape[1])
        axes["sinks"] = ("heads",)
    if "lengths" in wanted:
        cuts = np.sort(
            trial.rng.permutation(np.arange(1, keys))[: draw.pick("sequences", [2, 3]) - 1]
        )
        keywords["lengths"] = tuple(np.diff([0, *cuts, keys]).tolist())
    options: dict[str, list[Any]] = {
        "scale": [0.25, 1.5],
        "window": [2, 1, 3],
        "softcap": [1.0, 2.5],
    }
    keywords |= {name: draw.pick(name, options[name]) for name in options if name in wanted}
    return replace(case, arguments=arguments, axes=axes, keywords=keywords)


def attend(ref: Reference, case: Case, mask: Any) -> Any:
    features = {name: case.keywords[name] for name in FEATURES if name in case.keywords}
    if not features:
        return ref.attention(*case.arguments.values(), mask)
    features.pop("grouped", None)
    return ref.kernel_attention(*case.arguments.values(), mask, **features)


def _together(trial: Trial) -> None:
    general.matches_reference(trial)
    if trial.candidate.library.differentiable:
        general.gradients_match(trial)


_CAUSAL: Regime = {
    **DISTINCT,
    **BY_FLAGS,
    "pattern": ["causal"],
    "padding": ["none"],
    "use": ["self"],
    "length": [5, 7],
}
_CHUNK: Regime = {**_CAUSAL, "use": ["cross"], "queries": [2, 3], "keys": [6, 7]}
_DECODING: Regime = {**_CHUNK, "queries": [1]}
_LONG: Regime = {**_CAUSAL, "batch": [1], "heads": [2], "length": [65, 129], "d_k": [8, 16]}
_PACKED: Regime = {"batch": [1], "use": ["self"], "length": [5, 7], "padding": ["none"]}


def _check(requirement: str, feature: str, *regimes: Regime) -> Check:
    every = [{**regime, "features": [feature]} for regime in regimes]
    return Check(
        requirement,
        general.matches_reference,
        every,
        dtypes="every",
        after_formula=True,
        telling=[regime for regime in every if regime.get("length") != _LONG["length"]],
        features=feature.split(),
        effort=0.5,
    )


CHECKS = [
    _check("KER-1", "grouped", UNMASKED, _CAUSAL, {**MASKED, "heads": [1]}),
    _check("KER-2", "scale", UNMASKED, MASKED),
    _check("KER-3", "slopes", _CAUSAL, _CHUNK, _LONG),
    _check("KER-4", "window", _CAUSAL, _CHUNK, _DECODING, _LONG),
    _check("KER-5", "softcap", UNMASKED, _CAUSAL, MASKED),
    _check("KER-6", "lengths", {**_PACKED, "pattern": ["full"]}, {**_CAUSAL, **_PACKED}, _LONG),
    _check("KER-8", "sinks", UNMASKED, _CAUSAL, _DECODING, MASKED),
    replace(
        _check("KER-7", " ".join(FEATURES[:-1]), _CAUSAL, _CHUNK),
        test=_together,
        after=("KER-1", "KER-2", "KER-3", "KER-4", "KER-5", "KER-8", "GEN-4"),
    ),
]
