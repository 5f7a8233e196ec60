"""The norm, the feed-forward network and the two layers."""

from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.checks import dropout, general, masking, wrapping
from transformer_conformance.checks.general import STRIDED, WIDE
from transformer_conformance.checks.masking import MASKED, UNMASKED
from transformer_conformance.checks.wrapping import NORM_PROBES, TINY
from transformer_conformance.harness.candidate import Candidate
from transformer_conformance.harness.component import Check, Component, Search
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.masks import (
    PADDINGS,
    Masking,
    draw_padding,
    effective_mask,
    real_queries,
    sight,
)
from transformer_conformance.harness.strategies import (
    BLANK,
    STATES,
    draw_config,
    draw_scale,
    draw_states,
    draw_weights,
    with_blank,
)
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Case
from transformer_conformance.records.exceptions import Violation
from transformer_reference.substitution import Reference
from transformer_spec.variants import Choices

LAYER_VARIANTS = ("norm_placement", "activation", "norm_eps")
LAYER_PARTS = (
    "softmax",
    "causal_mask",
    "attention",
    "multi_head_attention",
    "layer_norm",
    "feed_forward",
)
LEAST_WIDTH = 4
"""Narrower norms saturate, so that rounding flips a whole row and hides everything before it."""


def _draw_norm(trial: Trial) -> Case:
    case = draw_states(trial, least_width=2)  # One feature has nothing to normalise.
    x = case["x"]
    match trial.draw.directed("rows", "ordinary"):
        case "tiny":
            x = x / 1000
        case "shifted":
            # Far from zero for this dtype, while its spacing still resolves the spread.
            x = x + min(trial.dtype.roundoff**-0.6, 40_000)
        case "constant":
            x = 0 * x + trial.draw.pick("value", [0.0, 1.0, 1234.0])
    return case.changed({"x": x})


def _ignores_the_mean(trial: Trial) -> None:
    case = trial.case()
    got = trial.run(case)
    if not np.isfinite(got).all() and np.isfinite(trial.oracle.output(case)).all():
        raise Violation(f"output is not finite on {trial.draw.picks['rows']} rows")
    centred = case.changed({"x": case["x"] - case["x"][..., :1]})
    trial.require_law(
        case, got, trial.run(centred), "adding a constant to a row changes its output"
    )


def _draw_feed_forward(trial: Trial) -> Case:
    return draw_states(trial, least_width=wrapping.least_width(trial))


def _feed_forward(ref: Reference, case: Case, choices: Choices) -> Any:
    return wrapping.wrapped(ref, case, choices, case["x"], partial(ref.feed_forward, case.weights))


def _draw_layer(trial: Trial) -> Case:
    draw, masks, scale = trial.draw, Masking.draw(trial), draw_scale(trial)
    batch, length = draw.size("batch", 3), draw.size("length", 5)
    config = draw_config(trial, length=length, least_width=LEAST_WIDTH)
    arguments = {"x": with_blank(trial, scale * trial.normal(batch, length, config.d_model))}
    keywords, axes = masks.fill(trial, (batch, length, length), ("batch", "length", "length"))
    axes["x"] = STATES
    if trial.candidate.component.name == "decoder_layer":
        source = draw.size("source", 5)
        arguments["memory"] = scale * trial.normal(batch, source, config.d_model)
        axes["memory"] = ("batch", "source", "d_model")
        if trial.candidate.takes("memory_mask"):
            real = draw_padding(trial, batch, source, draw.pick("padding", PADDINGS))
            if not real.all() or "memory_mask" in trial.candidate.interface.required:
                keywords["memory_mask"], axes["memory_mask"] = real, ("batch", "source")
    weights = draw_weights(trial, config, scale)
    return Case(arguments, axes, STATES, keywords, config, weights, real_queries=real_queries(axes))


def _encoder_layer(ref: Reference, case: Case, choices: Choices) -> Any:
    mask = effective_mask(ref, case, choices)
    return ref.encoder_layer(case.weights, case["x"], mask, heads=case.config.heads)


def _decoder_layer(ref: Reference, case: Case, choices: Choices) -> Any:
    real = case.keywords.get("memory_mask")
    masks = effective_mask(ref, case, choices), None if real is None else real[:, None, :]
    return ref.decoder_layer(
        case.weights, *case.arguments.values(), *masks, heads=case.config.heads
    )


def _causal_unless_told(candidate: Candidate) -> Choices:
    """A decoder layer that cannot be given a causal mask has to bring its own."""
    return {} if candidate.takes("mask", "float_mask", "causal") else {"causality": "built_in"}


def _layer(name: str, requirement: str, **own: Any) -> Component:
    even: Regime = {"heads": [2, 4]}
    return Component(
        name=name,
        draw=_draw_layer,
        fields=("d_model", "heads"),
        sight=sight,
        searches=[Search([*LAYER_VARIANTS, "causality"], NORM_PROBES)],
        observe=dropout.observe_inner_dropout,
        checks=[
            general.PARAMETERS,
            *general.CALLS,
            general.formula(requirement, UNMASKED, MASKED, TINY, STRIDED, BLANK, effort=0.5),
            general.gradients({**MASKED, **WIDE}, {**STRIDED, **WIDE}, effort=0.25),
            general.LEARNS,
            general.paths({**MASKED, **even}, {**masking.BIASED, **even}, effort=0.5),
            general.EQUIVARIANT,
            *masking.LAWS,
            *dropout.IN_LAYERS,
            general.DECLARED,
        ],
        **own,
    )


_POSITION_WISE = (general.PARAMETERS, *general.CALLS, general.EQUIVARIANT)
_SMALL_ROWS: Regime = {**DISTINCT, **WIDE, "rows": ["tiny"]}
_BROAD: Regime = {"d_model": [64, 255, 256, 512]}

COMPONENTS = [
    Component(
        name="layer_norm",
        draw=_draw_norm,
        formula=lambda ref, case, choices: ref.layer_norm(case.weights, case["x"]),
        fields=("d_model",),
        searches=[Search(["norm_eps"], NORM_PROBES)],
        checks=[
            *_POSITION_WISE,
            general.formula("NRM-1", DISTINCT, _SMALL_ROWS, _BROAD, STRIDED),
            Check(
                "NRM-2",
                _ignores_the_mean,
                [
                    {**size, "rows": [rows]}
                    for rows in ("shifted", "constant")
                    for size in (WIDE, _BROAD)
                ],
                dtypes="every",
            ),
            general.gradients({**DISTINCT, **WIDE}, _SMALL_ROWS, {**STRIDED, **WIDE}),
            general.LEARNS,
            general.paths(),
            general.DECLARED,
        ],
    ),
    Component(
        name="feed_forward",
        draw=_draw_feed_forward,
        formula=_feed_forward,
        parts=("layer_norm",),
        fields=("d_model",),
        searches=wrapping.searches("activation", {**DISTINCT, **WIDE}),
        observe=dropout.observe_randomness,
        checks=[
            *_POSITION_WISE,
            general.formula("FFN-1", DISTINCT, {"d_model": [64], "d_ff": [129]}, STRIDED),
            general.gradients(DISTINCT, STRIDED),
            general.LEARNS,
            general.paths(),
            dropout.OFF_IN_EVALUATION,
            general.DECLARED,
        ],
    ),
    _layer("encoder_layer", "ENC-1", formula=_encoder_layer, parts=LAYER_PARTS),
    _layer(
        "decoder_layer",
        "DEC-1",
        formula=_decoder_layer,
        parts=(*LAYER_PARTS, "encoder_layer"),
        structure=_causal_unless_told,
    ),
]
