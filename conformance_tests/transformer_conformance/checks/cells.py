"""The LSTM cell and the bidirectional encoder."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from transformer_conformance.checks import general, masking
from transformer_conformance.harness.candidate import SAMPLE, Candidate
from transformer_conformance.harness.component import Check, Component, Search
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.masks import draw_padding, real_queries, sight
from transformer_conformance.harness.strategies import STATES, draw_config, draw_weights
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Axes, Case
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Violation
from transformer_reference.substitution import Reference
from transformer_spec import Config
from transformer_spec.variants import Choices

PADDED: Regime = {**DISTINCT, "padding": ["right"]}
WHOLE: Regime = {**DISTINCT, "padding": ["none"]}


def kind_of_cell(candidate: Candidate) -> Choices:
    shapes = candidate.weight_map(SAMPLE).shapes
    gates = {shape[-1] / shape[0] for name, shape in shapes.items() if name.endswith("w_h")}
    return {"cell": "gru" if gates == {3} else "lstm"}


def _is_gru(candidate: Candidate, choices: Choices) -> str | None:
    return None if choices.get("cell") == "gru" else "it is an LSTM"


GRU_FORM = Search(["gru_reset", "gru_update"], [WHOLE], [_is_gru])


def fit_layers(candidate: Candidate, config: Config) -> Config:
    if "layers" in candidate.fields:
        return config
    names = candidate.weight_map(config).shapes
    return replace(config, layers=max(1, sum(name.endswith("onward.w_h") for name in names)))


def draw_key_mask(
    trial: Trial, batch: int, keys: int, axis: str, paddings: tuple[str, ...]
) -> tuple[dict[str, Any], dict[str, Axes]]:
    """The keyword and its axes, if the candidate takes it and there is anything to tell."""
    if not trial.candidate.takes("key_mask"):
        return {}, {}
    real = draw_padding(trial, batch, keys, trial.draw.pick("padding", paddings))
    if real.all() and "key_mask" not in trial.candidate.interface.required:
        return {}, {}
    return {"key_mask": real}, {"key_mask": ("batch", axis)}


def real_keys(case: Case, axis: str) -> Array:
    everything = np.ones((case.size("batch"), case.size(axis)), bool)
    real: Array = case.keywords.get("key_mask", everything)[:, None]
    return real


def _can_be_told(trial: Trial) -> None:
    if not trial.candidate.takes("key_mask"):
        is_encoder = trial.candidate.component.name == "bidirectional_encoder"
        raise Violation(
            "takes neither a mask nor lengths, so it reads padding as if it were text",
            fault="backward-reads-padding" if is_encoder else "padding-attended",
        )


KNOWS_PADDING = Check("MSK-9", _can_be_told, weight_free=True, effort=0)


def _draw_cell(trial: Trial) -> Case:
    batch, config = trial.draw.size("batch", 3), draw_config(trial)
    names = ("x", "hidden", "cell")[: 2 if trial.choices.get("cell") == "gru" else 3]
    size = trial.draw.directed("input size", 1.0)
    return Case(
        {name: size * trial.normal(batch, config.d_model) for name in names},
        dict.fromkeys(names, ("batch", "d_model")),
        ("batch", "state"),
        config=config,
        weights=draw_weights(trial, config),
        widths={"state": (len(names) - 1) * config.d_model},
    )


def _cell(ref: Reference, case: Case, choices: Choices) -> Any:
    state = ref.lstm_cell(case.weights, case["x"], (case["hidden"], case.arguments.get("cell")))
    return ref.side_by_side(*state) if "cell" in case.arguments else state[0]


def _draw_encoder(trial: Trial) -> Case:
    draw = trial.draw
    batch, length = draw.size("batch", 3), draw.size("length", 5)
    config = draw_config(trial, layers=draw.pick("layers", [1, 2]))
    keywords, axes = draw_key_mask(trial, batch, length, "length", ("none", "right"))
    directions = 1 if trial.choices.get("directions") == "summed" else 2
    return Case(
        {"x": trial.normal(batch, length, config.d_model)},
        {"x": STATES, **axes},
        ("batch", "length", "output"),
        keywords,
        config,
        draw_weights(trial, config),
        real_queries=real_queries(axes),
        widths={"output": directions * config.d_model},
    )


def _encoder(ref: Reference, case: Case, choices: Choices) -> Any:
    real = real_keys(case, "length")
    both = ref.bidirectional_encoder(case.weights, case["x"], real, case.config.layers)
    return ref.sum_of_directions(both) if choices.get("directions") == "summed" else both


def _directions(trial: Trial) -> Mapping[str, str]:
    case = trial.case()
    narrow = tuple(getattr(trial.call(case), "shape", ())) == case["x"].shape
    return {"directions": "summed" if narrow else "joined"}


_SATURATED: Regime = {**DISTINCT, "input size": [30.0, 200.0]}
_COMMON = (general.PARAMETERS, *general.CALLS, general.LEARNS, general.DECLARED)

COMPONENTS = [
    Component(
        name="lstm_cell",
        draw=_draw_cell,
        formula=_cell,
        fields=("d_model",),
        fewest_arguments=2,
        structure=kind_of_cell,
        searches=[GRU_FORM],
        checks=[
            *_COMMON,
            general.formula("RNN-1", DISTINCT, general.STRIDED, _SATURATED, effort=0.5),
            general.gradients(DISTINCT),
            general.paths(effort=0.25),
        ],
    ),
    Component(
        name="bidirectional_encoder",
        draw=_draw_encoder,
        formula=_encoder,
        fields=("d_model",),
        parts=("lstm_cell",),
        fit=fit_layers,
        sight=sight,
        structure=kind_of_cell,
        evident=_directions,
        searches=[GRU_FORM],
        checks=[
            *_COMMON,
            general.formula("RNN-2", WHOLE, PADDED, effort=0.5),
            general.gradients(PADDED, effort=0.25),
            general.paths(PADDED, effort=0.25),
            masking.CONTENTS,
            masking.PADDING,
            KNOWS_PADDING,
        ],
    ),
]
