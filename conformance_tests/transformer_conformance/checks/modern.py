"""Rotary positions, the RMS norm, the gated feed-forward network and the decoder made of them."""

from dataclasses import replace
from functools import partial

from transformer_conformance.checks import dropout, general, masking, model, needs
from transformer_conformance.checks.general import STRIDED, WIDE
from transformer_conformance.checks.wrapping import NORM_PROBES, TINY
from transformer_conformance.harness.candidate import CHUNKED, Candidate
from transformer_conformance.harness.component import Check, Component, Search
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.strategies import SHORT_LIMIT, draw_states
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Case
from transformer_spec import Config

_HEADS = ("batch", "heads", "length", "d_k")
_TURNED: Regime = {**DISTINCT, "d_k": [8], "length": [12], "offset": [0]}

CHUNKS = Check(
    "LLM-2",
    partial(model.stepwise_agrees, CHUNKED),
    [{**masking.SEVERAL, "length": [5, 7, 8]}],
    [needs.takes("chunked")],
    dtypes="every",
    effort=0.5,
)


def _draw_rotary(trial: Trial) -> Case:
    draw = trial.draw
    shape = [draw.size(axis, 4) for axis in _HEADS[:3]] + [draw.size("d_k", 8, 2, 2)]
    offset = (
        {"offset": draw.pick("offset", [0, 1, 7, 300])} if trial.candidate.takes("offset") else {}
    )
    return Case({"x": trial.normal(*shape)}, {"x": _HEADS}, _HEADS, offset)


def _fit(candidate: Candidate, config: Config) -> Config:
    shapes = candidate.weight_map(config).shapes
    own = {"d_ff": next((s[-1] for name, s in shapes.items() if name.endswith("w_g")), config.d_ff)}
    if layers := sum(name.endswith("w_o") for name in shapes):
        own["layers"] = layers
        own["d_k"] = own["d_v"] = shapes["decoder.0.self_attention.w_o"][0] // config.heads
        own["kv_heads"] = max(1, shapes["decoder.0.self_attention.w_k"][1] // own["d_k"])
    changes: dict[str, object] = {n: size for n, size in own.items() if n not in candidate.fields}
    return replace(config, **changes)  # type: ignore[arg-type]


def _draw_decoder(trial: Trial) -> Case:
    draw, fields = trial.draw, trial.candidate.fields
    batch, d_k, kv_heads = draw.size("batch", 3), draw.pick("d_k", [4, 8]), draw.size("heads", 3)
    heads = kv_heads * (draw.pick("group", [1, 2, 3]) if "kv_heads" in fields else 1)
    config = Config(
        layers=draw.pick("layers", [1, 2]),
        d_model=draw.size("d_model", 14, 8) if "d_k" in fields else heads * d_k,
        d_ff=draw.size("d_ff", 9, 2),
        heads=heads,
        kv_heads=kv_heads,
        d_k=d_k,
        d_v=d_k,
        dropout=draw.directed("dropout", 0.0),
        vocab_size=draw.size("vocab_size", 18, 15),
        max_length=SHORT_LIMIT,
    )
    return model.draw_sentences(trial, batch, trial.candidate.fitted(config))


_GROUPED: Regime = {**_TURNED, "heads": [2], "group": [2], "layers": [1], "padding": ["none"]}
_DEEP: Regime = {**DISTINCT, "heads": [2], "layers": [2]}
_OF_EACH_POSITION = (general.PARAMETERS, *general.CALLS, general.EQUIVARIANT, general.LEARNS)

COMPONENTS = [
    Component(
        name="rotary",
        draw=_draw_rotary,
        formula=lambda ref, case, choices: ref.rotary(case["x"], **case.keywords),
        searches=[Search(["rotary_pairs", "rotary_base"], [_TURNED, {**_TURNED, "length": [40]}])],
        checks=[
            *general.CALLS,
            general.formula(
                "ROT-1", _TURNED, {**_TURNED, "offset": [7]}, {"length": [257, 1025]}, STRIDED
            ),
            general.gradients(DISTINCT),
            general.DECLARED,
        ],
    ),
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
        name="rotary_decoder",
        draw=_draw_decoder,
        formula=lambda ref, case, choices: ref.rotary_decoder(
            case.weights, case["decoder_input"], case.config
        ),
        fields=("vocab_size", "d_model", "heads"),
        parts=("softmax", "causal_mask", "attention", "rotary", "rms_norm", "gated_feed_forward"),
        fit=_fit,
        sight=model.sight,
        structure=lambda candidate: {"stacks": "decoder_only"},
        implied=("stacks",),
        searches=[
            Search(
                ["rotary_pairs", "gate_activation", "rms_gain", "rotary_base", "norm_eps"],
                [_GROUPED, {**_GROUPED, "scale": ["tiny"]}, {**_GROUPED, "length": [30]}],
            )
        ],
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
