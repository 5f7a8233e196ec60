"""The RMS norm, the gated feed-forward network, today's attention and the decoder made of them."""

from dataclasses import replace
from functools import partial
from typing import Any

from transformer_conformance.checks import dropout, general, masking, model, needs
from transformer_conformance.checks.general import STRIDED, WIDE
from transformer_conformance.checks.positions import ROTARY_VARIANTS, TURNED
from transformer_conformance.checks.wrapping import NORM_PROBES, TINY
from transformer_conformance.harness.candidate import CHUNKED, SAMPLE, Candidate
from transformer_conformance.harness.component import Check, Component, Search
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.strategies import (
    SHORT_LIMIT,
    STATES,
    draw_scale,
    draw_states,
    draw_weights,
)
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Case
from transformer_reference.substitution import Reference
from transformer_spec import Config
from transformer_spec.variants import Choice, Choices

CHUNKS = Check(
    "LLM-2",
    partial(model.stepwise_agrees, CHUNKED),
    [{**masking.SEVERAL, "length": [5, 7, 8]}],
    [needs.takes("chunked")],
    dtypes="every",
    effort=0.5,
)


def _fit(candidate: Candidate, config: Config) -> Config:
    shapes = candidate.weight_map(config).shapes

    def shape_of(leaf: str) -> tuple[int, ...]:
        return next((shape for name, shape in shapes.items() if name.endswith(leaf)), ())

    own = {"d_ff": shape_of("w_g")[-1]} if shape_of("w_g") else {}
    if shape_of("w_o") and shape_of("w_k"):
        own["layers"] = sum(name.endswith("w_o") for name in shapes)
        own["d_k"] = own["d_v"] = shape_of("w_o")[0] // config.heads
        own["kv_heads"] = max(1, shape_of("w_k")[1] // own["d_k"])
    changes: dict[str, object] = {n: size for n, size in own.items() if n not in candidate.fields}
    return replace(config, **changes)  # type: ignore[arg-type]


def _norms(candidate: Candidate) -> Choices:
    """Where a module has norms, and how wide those of its queries are."""
    config = replace(SAMPLE, heads=2 * SAMPLE.heads, d_model=2 * SAMPLE.d_model)
    shapes = candidate.weight_map(config).shapes
    found: dict[str, Choice] = {}
    for name, shape in shapes.items():
        if name.endswith("q_norm.gain") and not candidate.unmatched:
            if shape != (_fit(candidate, config).d_k,):
                found["head_norm"] = "across"
        elif name.endswith("_output_norm.gain") and name.replace("_output", "") not in shapes:
            found["block_norms"] = "after"
    return found


def _draw_heads(trial: Trial, **sizes: int) -> Config:
    draw, fields = trial.draw, trial.candidate.fields
    # Any usual share of 16 features is an even number of them.
    d_k = draw.pick("d_k", [4, 8] if trial.choices.get("rotary_fraction", 1) == 1 else [16])
    kv_heads = draw.size("heads", 3)
    heads = kv_heads * (draw.pick("group", [1, 2, 3]) if "kv_heads" in fields else 1)
    config = Config(
        d_model=draw.size("d_model", 14, 8) if "d_k" in fields else heads * d_k,
        heads=heads,
        kv_heads=kv_heads,
        d_k=d_k,
        d_v=d_k,
        dropout=draw.directed("dropout", 0.0),
        max_length=SHORT_LIMIT,
    )
    return trial.candidate.fitted(replace(config, **sizes))  # type: ignore[arg-type]


def _draw_attention(trial: Trial) -> Case:
    config, scale = _draw_heads(trial), draw_scale(trial)
    x = trial.normal(trial.draw.size("batch", 3), trial.draw.size("length", 5), config.d_model)
    return Case({"x": scale * x}, {"x": STATES}, STATES, {}, config, draw_weights(trial, config))


def _draw_decoder(trial: Trial) -> Case:
    draw = trial.draw
    batch, layers = draw.size("batch", 3), draw.pick("layers", [1, 2])
    sizes = {"d_ff": draw.size("d_ff", 9, 2), "vocab_size": draw.size("vocab_size", 18, 15)}
    return model.draw_sentences(trial, batch, _draw_heads(trial, layers=layers, **sizes))


def _latent_attention(ref: Reference, case: Case, choices: Choices) -> Any:
    mask = ref.causal_mask(case.size("length"), case.size("length"))
    return ref.latent_attention(case.weights, case["x"], mask, heads=case.config.heads)


_GROUPED: Regime = {**TURNED, "heads": [2], "group": [2], "layers": [1], "padding": ["none"]}
_DEEP: Regime = {**DISTINCT, "heads": [2], "layers": [2]}
_LONG_AND_WIDER: Regime = {"length": [30], "heads": [3], "d_model": [13]}
"""A second width tells a factor of √d_model from a constant."""
_PROBES = [_GROUPED, {**_GROUPED, "scale": ["tiny"]}, {**_GROUPED, **_LONG_AND_WIDER}]
_OF_ATTENTION = ("rotary_pairs", "rms_gain", "rotary_base", "norm_eps")
_OF_BLOCKS = ("gate_activation", "block_layout", "embedding_scale")
_MULTIPLIERS = ("logit_multiplier", "residual_multiplier", "logit_cap")
"""They are fitted before eps, which could otherwise stand in for part of a multiplier."""
_OF_EACH_POSITION = (general.PARAMETERS, *general.CALLS, general.EQUIVARIANT, general.LEARNS)
_INSIDE_ATTENTION = ("softmax", "causal_mask", "attention", "rotary", "rms_norm")


def _attention_checks(requirement: str) -> list[Check]:
    return [
        general.PARAMETERS,
        *general.CALLS,
        general.formula(requirement, *_PROBES[:2], effort=0.5),
        general.gradients(_DEEP, effort=0.25),
        general.LEARNS,
        general.paths(effort=0.25),
        general.DECLARED,
    ]


COMPONENTS = [
    Component(
        name="rms_norm",
        draw=partial(draw_states, least_width=2),
        formula=lambda ref, case, choices: ref.rms_norm(case.weights, case["x"]),
        fields=("d_model",),
        searches=[Search(["rms_gain", "norm_eps"], NORM_PROBES)],
        checks=[
            *_OF_EACH_POSITION,
            general.formula("RMS-1", DISTINCT, TINY, {"d_model": [64, 255]}, STRIDED),
            general.gradients({**DISTINCT, **WIDE}),
            general.paths(effort=0.5),
            general.DECLARED,
        ],
    ),
    Component(
        name="gated_feed_forward",
        draw=draw_states,
        formula=lambda ref, case, choices: ref.gated_feed_forward(case.weights, case["x"]),
        fields=("d_model",),
        fit=_fit,
        searches=[Search(["gate_activation"], [{**DISTINCT, **WIDE}])],
        checks=[
            *_OF_EACH_POSITION,
            general.formula("GLU-1", DISTINCT, {**DISTINCT, **WIDE}, STRIDED),
            general.gradients(DISTINCT),
            general.paths(effort=0.5),
            dropout.OFF_IN_EVALUATION,
            general.DECLARED,
        ],
    ),
    Component(
        name="rotary_attention",
        draw=_draw_attention,
        formula=lambda ref, case, choices: ref.rotary_attention(
            case.weights, case["x"], case.config
        ),
        fields=("d_model", "heads"),
        parts=_INSIDE_ATTENTION,
        fit=_fit,
        structure=_norms,
        evident=general.declared(*ROTARY_VARIANTS),
        searches=[Search(["head_norm_order", *_OF_ATTENTION], _PROBES)],
        checks=_attention_checks("ROA-1"),
    ),
    Component(
        name="latent_attention",
        draw=_draw_attention,
        formula=_latent_attention,
        fields=("d_model", "heads"),
        parts=_INSIDE_ATTENTION,
        fit=_fit,
        # A fitted multiplier would pass off any wrong scale as a variant.
        evident=general.declared(*ROTARY_VARIANTS, "score_multiplier"),
        searches=[Search(_OF_ATTENTION, _PROBES)],
        checks=_attention_checks("MLA-1"),
    ),
    Component(
        name="rotary_decoder",
        draw=_draw_decoder,
        formula=lambda ref, case, choices: ref.rotary_decoder(
            case.weights, case["decoder_input"], case.config
        ),
        fields=("vocab_size", "d_model", "heads"),
        parts=(*_INSIDE_ATTENTION, "gated_feed_forward", "rotary_attention"),
        fit=_fit,
        sight=model.sight,
        structure=lambda candidate: {"stacks": "decoder_only", **_norms(candidate)},
        implied=("stacks",),
        evident=general.declared(*ROTARY_VARIANTS, "embedding_multiplier"),
        searches=[Search(["head_norm_order", *_OF_BLOCKS, *_MULTIPLIERS, *_OF_ATTENTION], _PROBES)],
        checks=[
            general.PARAMETERS,
            *general.CALLS,
            general.formula("LLM-1", _GROUPED, _DEEP, {**_DEEP, "scale": ["tiny"]}, effort=0.5),
            general.gradients(_DEEP, effort=0.25),
            general.LEARNS,
            general.paths(effort=0.25),
            model.CACHE,
            CHUNKS,
            replace(model.CAUSAL, regimes=model.CAUSAL.regimes[:1]),
            model.CAUSAL_GRADIENT,
            dropout.OFF_IN_EVALUATION,
            general.DECLARED,
        ],
    ),
]
