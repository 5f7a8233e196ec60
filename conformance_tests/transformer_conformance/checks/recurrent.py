"""The whole recurrent models, under the laws of the whole Transformer."""

from dataclasses import replace
from functools import partial
from typing import Any

from transformer_conformance.checks import alignment, cells, dropout, general, masking, model
from transformer_conformance.checks.cells import PADDED, WHOLE
from transformer_conformance.harness.candidate import Candidate
from transformer_conformance.harness.component import Component, Search
from transformer_conformance.harness.draw import Regime
from transformer_conformance.harness.strategies import draw_config
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Case
from transformer_reference.substitution import Reference
from transformer_spec import Config
from transformer_spec.variants import Choices


def _draw(trial: Trial) -> Case:
    draw, form = trial.draw, dict[str, Any]()
    batch, vocabulary = draw.size("batch", 3), draw.size("vocab_size", 14, 11)
    if trial.candidate.component.name == "luong":
        form = {**alignment.draw_form(trial), "input_feeding": draw.pick("feeding", [True, False])}
    layers = draw.pick("layers", [1, 2])
    config = draw_config(trial, least_width=2, layers=layers, vocab_size=vocabulary, **form)
    case = model.draw_sentences(trial, batch, config)
    return alignment.away_from_the_edge(trial, case, case.size("source"))


def _fit(candidate: Candidate, config: Config) -> Config:
    config = replace(cells.fit_layers(candidate, config), architecture=candidate.component.name)
    if config.architecture == "bahdanau":
        return config
    shapes = candidate.weight_map(config).shapes
    if "input_feeding" not in candidate.fields:
        config = replace(
            config, input_feeding=shapes.get("decoder.0.w_x", [0])[0] != config.d_model
        )
    own = {name.removeprefix("attention."): shape for name, shape in shapes.items()}
    return alignment.read_attention(config, own, alignment.told(candidate))


def _formula(name: str, ref: Reference, case: Case, choices: Choices) -> Any:
    forward = partial(getattr(ref, name), case.weights, case["source"], config=case.config)
    return model.logits_or_loss(ref, case, forward)


def _model(name: str, requirement: str, forms: list[Regime], **own: Any) -> Component:
    regimes = [{**PADDED, "window_radius": [1], "feeding": [True], **form} for form in forms]
    return Component(
        name=name,
        draw=_draw,
        formula=partial(_formula, name),
        fields=("vocab_size", "d_model"),
        invoke=model.invoke,
        fit=_fit,
        sight=model.sight,
        evident=model.output_form,
        structure=lambda c: {**cells.kind_of_cell(c), **alignment.biases(c), "stacks": "both"},
        searches=[
            Search(
                ["embedding_gain", "gru_reset", "gru_update"],
                [{**WHOLE, **forms[0], "layers": [1]}],
                admits=lambda choices: choices["embedding_gain"] in ("lookup", "absent"),
            ),
            *own.pop("searches", ()),
        ],
        checks=[
            general.PARAMETERS,
            *general.CALLS,
            replace(
                general.formula(requirement, *regimes, effort=0.25),
                telling=[{**regime, "layers": [1]} for regime in regimes],
            ),
            general.gradients(*regimes, effort=0.1),
            general.LEARNS,
            general.paths(effort=0.25),
            replace(
                model.CACHE, regimes=[{**masking.SEVERAL, **form} for form in forms], effort=0.2
            ),
            replace(model.PADS, regimes=model.PADS.regimes[:1]),
            replace(model.LOSS, regimes=model.LOSS.telling, effort=0.5),
            model.PADDING,
            replace(model.CAUSAL, regimes=model.CAUSAL.regimes[:1], effort=0.5),
            replace(model.CAUSAL_GRADIENT, effort=0.5),
            dropout.OFF_IN_EVALUATION,
            general.DECLARED,
        ],
        **own,
    )


_PARTS = ("softmax", "lstm_cell", "bidirectional_encoder", "additive_attention")

COMPONENTS = [
    _model("bahdanau", "BAH-2", [{"layers": [1]}, {"layers": [2]}], parts=_PARTS),
    _model(
        "luong",
        "LUO-3",
        [*alignment.FORMS[:2], {**alignment.FORMS[2], "feeding": [False]}],
        parts=(*_PARTS, "luong_attention"),
        searches=alignment.SEARCHES,
    ),
]
