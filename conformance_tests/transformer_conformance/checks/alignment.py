"""Bahdanau's and Luong's attention."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.checks import dropout, general, masking, softmax
from transformer_conformance.checks.cells import (
    KNOWS_PADDING,
    PADDED,
    WHOLE,
    draw_key_mask,
    real_keys,
)
from transformer_conformance.harness.candidate import SAMPLE, Candidate
from transformer_conformance.harness.component import Check, Component, Need, Search
from transformer_conformance.harness.draw import Regime
from transformer_conformance.harness.masks import PADDINGS, sight
from transformer_conformance.harness.strategies import draw_weights
from transformer_conformance.harness.trial import Trial
from transformer_conformance.oracle.budget import OUTPUT_UNITS
from transformer_conformance.oracle.evaluation import Oracle
from transformer_conformance.records.cases import Case
from transformer_conformance.records.exceptions import Uninformative
from transformer_reference.substitution import Function, Reference
from transformer_spec import Config
from transformer_spec.config import CHOICES
from transformer_spec.parameters import Shape
from transformer_spec.variants import Choices

FORMS: list[Regime] = [
    {"score": [score], "window": [window]}
    for score, window in (("general", "global"), ("concat", "local-p"), ("dot", "local-m"))
]
"""Between them, every score and every window."""
LOCAL_P: Regime = {"window": ["local-p"], "window_radius": [2]}
_LONG: Regime = {"keys": [24, 13], "step": [12, 0]}
"""Past the paper's window, for code that is not told a radius."""


def draw_form(trial: Trial) -> dict[str, Any]:
    options: dict[str, Any] = {**CHOICES, "window_radius": [1, 2, 10]}
    names = [n for n in ("score", "window", "window_radius") if n in trial.candidate.fields]
    return {name: trial.draw.pick(name, options[name]) for name in names}


def told(candidate: Candidate) -> set[str]:
    """What it takes. Bound code may lack a score that it is asked for, and build another."""
    taken = candidate.fields | candidate.interface.keywords
    return set(taken - {"score"} if candidate.entry.name else taken)


def read_attention(config: Config, shapes: Mapping[str, Shape], given: Collection[str]) -> Config:
    """With the fields that are not `given` read from the parameters."""
    local = "local-m" if {"window_radius", "step"} & set(given) else "global"
    own: dict[str, Any] = {
        "score": "concat" if "w_v" in shapes else "general" if "w_k" in shapes else "dot",
        "window": "local-p" if "w_p" in shapes else local,
        "d_k": shapes.get("w_k", [config.d_model])[0],
        "d_ff": shapes.get("w_v", shapes.get("w_u", [1]))[0],
    }
    config = replace(config, **{name: value for name, value in own.items() if name not in given})
    return config if "w_k" in shapes else replace(config, d_k=config.d_model)


def _fit(candidate: Candidate, config: Config) -> Config:
    return read_attention(config, candidate.weight_map(config).shapes, told(candidate))


def has(**form: Any) -> Need:
    def need(candidate: Candidate, choices: Choices) -> str | None:
        found = candidate.fitted(replace(SAMPLE, **form))
        lacking = [
            f"{value} {name}" for name, value in form.items() if getattr(found, name) != value
        ]
        return f"has no {lacking[0]}" if lacking else None

    return need


def _gives_the_context(candidate: Candidate, choices: Choices) -> str | None:
    inside = choices.get("attentional_state") == "inside"
    return "it returns the attentional state" if inside else None


def _only(check: Check, *needs: Need, **form: Any) -> Check:
    pins = {name: [value] for name, value in form.items()}
    regimes = [{**regime, **pins} for regime in check.regimes]
    return replace(check, regimes=regimes, needs=[*check.needs, *needs, has(**form)])


def biases(candidate: Candidate) -> Choices:
    """Under any score and window: each has parameters of its own."""
    samples = (replace(SAMPLE, score=f["score"][0], window=f["window"][0]) for f in FORMS)
    leaves = {n.rpartition(".")[2] for s in samples for n in candidate.weight_map(s).shapes}
    present = any(leaf.startswith("b_") for leaf in leaves - {"b_x", "b_h"})
    return {"attention_bias": "present" if present else "absent"}


def away_from_the_edge(trial: Trial, case: Case, keys: int) -> Case:
    """Where rounding decides whether a key is in the window, both answers are right."""
    if case.config.window != "local-p" or keys <= case.config.window_radius:
        return case
    if trial.candidate.unmatched:
        return case
    gaps, shift = [], 0.5 * (trial.choices.get("window_centre") == "nearest")

    def record(ref: Reference, paper: Function, *args: Any) -> Any:
        centre = paper(*args)
        gaps.append(np.abs(centre + shift - np.round(centre + shift)).min())
        return centre

    formula = trial.candidate.component.formula
    Oracle(formula, trial.choices, [("predicted_centre", record)]).output(trial.rounded(case))
    if min(gaps) < OUTPUT_UNITS * trial.dtype.roundoff * keys:
        raise Uninformative(f"{trial.dtype.name} cannot place the window's edge")
    return case


def _draw(luong: bool, trial: Trial) -> Case:
    draw, candidate = trial.draw, trial.candidate
    batch, queries, keys = draw.size("batch", 3), draw.size("queries", 3), draw.size("keys", 6)
    least = draw.directed("least width", 1)
    taken = [name for name in ("d_model", "d_k", "d_ff") if name in candidate.fields]
    sizes: dict[str, Any] = {name: draw.size(name, least + 6, least) for name in taken}
    sizes |= draw_form(trial) if luong else {}
    config = candidate.fitted(Config(heads=1, dropout=draw.directed("dropout", 0.0), **sizes))
    paddings = PADDINGS if config.window == "global" else PADDINGS[:2]
    keywords, axes = draw_key_mask(trial, batch, keys, "keys", paddings)
    if candidate.takes("step"):
        keywords["step"] = draw.pick("step", [0, 1, 3, 12])
    inside = trial.choices.get("attentional_state") == "inside"
    case = Case(
        {
            "query": trial.normal(batch, queries, config.d_model),
            "memory": trial.normal(batch, keys, config.d_k),
        },
        {"query": ("batch", "queries", "d_model"), "memory": ("batch", "keys", "d_k"), **axes},
        ("batch", "queries", "d_model" if inside else "d_k"),
        keywords,
        config,
        draw_weights(trial, config),
    )
    return away_from_the_edge(trial, case, keys)


def _additive(ref: Reference, case: Case, choices: Choices) -> Any:
    return ref.additive_attention(case.weights, *case.arguments.values(), real_keys(case, "keys"))


def _luong(ref: Reference, case: Case, choices: Choices) -> Any:
    rest = real_keys(case, "keys"), case.config, case.keywords.get("step", 0)
    context = ref.luong_attention(case.weights, *case.arguments.values(), *rest)
    if "w_c" in case.weights:
        return ref.attentional_state(case.weights, context, case["query"])
    return context


def _weights_are_a_distribution(trial: Trial) -> None:
    """The memory is the identity, with zeros to fill its width."""
    case = trial.case()
    batch, keys, width = case["memory"].shape
    if width < keys:
        raise Uninformative("its memory is too narrow to hold the identity")
    case = case.changed({"memory": np.tile(np.eye(keys, width), (batch, 1, 1))})
    weights = trial.run(case)
    softmax.require_distribution(trial, case, weights)
    softmax.require_zero_where_masked(weights[..., :keys], real_keys(case, "keys"))


def _is_one_head(trial: Trial) -> None:
    case = trial.case()
    width, memory = case.config.d_model, case["memory"]
    scale = 1.0 if trial.choices.get("score_scale") == "root_d" else math.sqrt(width)
    identities: Mapping[str, Any] = {f"w_{role}": np.eye(width) for role in "qkvo"}
    head = Reference().multi_head_attention(
        identities, case["query"] * scale, memory, memory, real_keys(case, "keys"), heads=1
    )
    trial.require_same(case, trial.run(case), head, "output differs from a Transformer head's")


SEARCHES = [
    Search(
        ["window_centre", "centre_range"],
        [{**WHOLE, **LOCAL_P, "keys": [n], "queries": [6], "source": [n]} for n in (7, 24)],
        [has(window="local-p")],
    ),
    Search(["score_scale"], [{**WHOLE, **FORMS[0]}]),
]
_NORMALISED = Check(
    "ATT-2",
    _weights_are_a_distribution,
    [{"least width": [8], "keys": [2, 5], "padding": [where]} for where in ("none", "right")],
    dtypes="every",
    effort=0.5,
)
_COMMON = (
    general.PARAMETERS,
    *general.CALLS,
    general.LEARNS,
    masking.CONTENTS,
    masking.PADDING,
    KNOWS_PADDING,
    dropout.OFF_IN_EVALUATION,
    general.DECLARED,
)
_EACH = [{**PADDED, **form, "window_radius": [2], "keys": [7], "step": [1]} for form in FORMS]

COMPONENTS = [
    Component(
        name="additive_attention",
        draw=partial(_draw, False),
        formula=_additive,
        fields=("d_model",),
        parts=("softmax",),
        fit=lambda candidate, config: replace(_fit(candidate, config), window="global"),
        sight=sight,
        checks=[
            *_COMMON,
            general.formula("BAH-1", WHOLE, PADDED, general.STRIDED, _LONG, effort=0.5),
            general.gradients(PADDED),
            general.paths(effort=0.25),
            _NORMALISED,
            general.EQUIVARIANT,
        ],
    ),
    Component(
        name="luong_attention",
        draw=partial(_draw, True),
        formula=_luong,
        fields=("d_model",),
        parts=("softmax", "additive_attention"),
        fit=_fit,
        sight=sight,
        structure=biases,
        searches=SEARCHES,
        checks=[
            *_COMMON,
            replace(
                general.formula("LUO-1", *_EACH, WHOLE, _LONG, effort=0.5),
                telling=[
                    *_EACH,
                    {**WHOLE, **FORMS[0], "window_radius": [10]},
                    {**WHOLE, **_LONG, **LOCAL_P},
                ],
            ),
            _only(
                Check("LUO-2", _is_one_head, [WHOLE, PADDED], effort=0.5),
                _gives_the_context,
                score="dot",
                window="global",
            ),
            general.gradients(*_EACH, effort=0.25),
            general.paths(effort=0.25),
            _only(_NORMALISED, _gives_the_context, window="global"),
            _only(general.EQUIVARIANT, window="global"),
            _only(masking.INFINITE_FILL, _gives_the_context, window="global"),
        ],
    ),
]
