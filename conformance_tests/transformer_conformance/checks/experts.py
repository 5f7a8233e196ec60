"""Mixtures of experts, and the loss that balances them.

A choice of experts jumps where two scores tie, so cases keep clear of ties.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from transformer_conformance.checks import general
from transformer_conformance.checks.general import STRIDED
from transformer_conformance.harness.candidate import Candidate
from transformer_conformance.harness.component import Check, Component, Search
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.strategies import STATES, draw_weights
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Uninformative
from transformer_reference.substitution import Reference
from transformer_spec import Config
from transformer_spec.variants import VARIANTS, Choices

_NUDGES, _SPARE_TOKENS, _MARGIN = 32, 60, 8


def _active(choices: Choices) -> int:
    return int(choices.get("active_experts", VARIANTS["active_experts"].default))


def _routed_firmly(trial: Trial, weights: dict[str, Array], x: Array) -> Array:
    """Which rows of x keep their experts when the scores move by more than rounding explains."""
    ref, logits = trial.oracle.reference, x @ weights["w_r"] + weights.get("b_r", 0.0)
    signs = trial.rng.choice([-1, 1], (_NUDGES, *logits.shape))
    nudge, bias = _MARGIN * trial.dtype.roundoff * signs, weights.get("choice_bias", 0.0)
    gates = ref.route(
        logits + nudge, _active(trial.choices), lambda s: s + bias + nudge * (s + abs(bias)) / 4
    )
    firm: Array = np.all((gates > 0) == (gates[0] > 0), axis=(0, 2))
    return firm


def _draw_experts(trial: Trial) -> Case:
    draw = trial.draw
    batch, length = draw.size("batch", 3), draw.size("length", 5)
    if trial.choices.get("expert_capacity") == "limited":
        batch = length = 1
    config = Config(d_model=draw.size("d_model", 12, 6), d_ff=draw.size("d_ff", 9, 2), dropout=0.0)
    weights = {name: trial.dtype.round(w) for name, w in draw_weights(trial, config).items()}
    spread, tokens = draw.directed("spread", 1), batch * length
    x = spread * trial.normal(4 * tokens + _SPARE_TOKENS, config.d_model)
    if not trial.candidate.unmatched:
        x = x[_routed_firmly(trial, weights, x)]
    if len(x) < tokens:
        raise Uninformative(f"{trial.dtype.name} is too coarse to choose among its experts")
    x = x[np.zeros(tokens, int)] if draw.directed("crowded", False) else x[:tokens]
    return Case({"x": x.reshape(batch, length, -1)}, {"x": STATES}, STATES, {}, config, weights)


def _mixture(ref: Reference, case: Case, choices: Choices) -> Any:
    return ref.mixture_of_experts(case.weights, case["x"], _active(choices))


def _token_is_independent(trial: Trial) -> None:
    case = trial.case()
    together = trial.run(case)
    message = "a token's output changes with the other tokens"
    for index in (0, -1):
        alone = case.take("batch", [index]).take("length", [index])
        trial.require_law(alone, together[None, None, index, index], trial.run(alone), message)


def _network(candidate: Candidate) -> Choices:
    names = candidate.parameter_names
    if "experts.0.w_1" not in names:
        return {}
    shared = "gated" if "w_s" in names else "present" if "shared.w_1" in names else "absent"
    bias = "present" if {"experts.0.b_1", "experts.0.b_2"} <= {*names} else "absent"
    return {"expert_network": "plain", "feed_forward_bias": bias, "shared_expert": shared}


def _search(network: str, activation: str) -> Search:
    def need(candidate: Candidate, choices: Choices) -> str | None:
        return None if choices.get("expert_network", "gated") == network else f"is not {network}"

    variants = ["active_experts", "router_scores", "expert_weights", activation]
    return Search([*variants, "routed_multiplier"], [_MANY, {**_FEW, "spread": [4]}], [need])


def _no_capacity(candidate: Candidate, choices: Choices) -> str | None:
    return "a capacity is declared" if choices.get("expert_capacity") == "limited" else None


def _draw_router_logits(trial: Trial) -> Case:
    """Each token ranks the experts in its own order, with the first expert favoured."""
    tokens, experts = trial.draw.size("tokens", 9), trial.draw.size("experts", 8, 4)
    ranks = np.argsort(np.argsort(trial.normal(tokens, experts) + np.eye(experts)[0]))
    logits = 0.6 * ranks + 0.1 * trial.rng.random(ranks.shape)
    arguments = {"logits": logits, "k": trial.draw.pick("k", [2, 1, 3])}
    return Case(arguments, {"logits": ("tokens", "experts")})


_MANY: Regime = {**DISTINCT, "batch": [3], "length": [5]}
_FEW: Regime = {**DISTINCT, "batch": [1], "length": [2]}
_SEVERAL_CHOICES: Regime = {"tokens": [9], "experts": [5], "k": [2, 3]}

COMPONENTS = [
    Component(
        name="mixture_of_experts",
        draw=_draw_experts,
        formula=_mixture,
        fields=("d_model",),
        parts=("gated_feed_forward",),
        fit=lambda candidate, config: config,
        evident=general.declared("expert_groups", "kept_groups", "expert_capacity"),
        structure=_network,
        searches=[_search("gated", "gate_activation"), _search("plain", "activation")],
        checks=[
            general.PARAMETERS,
            *general.CALLS[:3],
            general.formula("MOE-1", _MANY, _FEW, {**_FEW, "spread": [4]}, STRIDED, effort=0.5),
            Check(
                "MOE-2",
                _token_is_independent,
                [_MANY, {"batch": [4], "length": [16], "crowded": [True]}],
                [_no_capacity],
                weight_free=True,
                effort=0.25,
            ),
            general.gradients(DISTINCT, effort=0.25),
            replace(general.LEARNS, regimes=[_MANY]),
            general.paths(effort=0.25),
            general.DECLARED,
        ],
    ),
    Component(
        name="balancing_loss",
        draw=_draw_router_logits,
        formula=lambda ref, case, choices: ref.balancing_loss(case["logits"], case["k"]),
        searches=[
            Search(["expert_load"], [_SEVERAL_CHOICES, {**_SEVERAL_CHOICES, "experts": [7]}])
        ],
        checks=[
            general.SHAPE,
            general.formula("MOE-3", _SEVERAL_CHOICES, {**_SEVERAL_CHOICES, "k": [1]}, effort=0.5),
            general.gradients(_SEVERAL_CHOICES, effort=0.25),
            general.DECLARED,
        ],
    ),
]
