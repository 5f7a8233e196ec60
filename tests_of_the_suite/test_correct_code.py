"""Correct code, however it is written, raises no alarm."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import zoo
from transformer_conformance import verify
from transformer_reference import decoding, layers, model
from transformer_spec import END, Adapter, Block, parameter_shapes


@pytest.mark.parametrize(
    ("style", "components"),
    [
        (
            None,
            ["transformer", "label_smoothed_loss", "adam", "beam_search", "positional_encoding"],
        ),
        ("by hand", ["softmax", "attention", "encoder_layer"]),
        ("exp2", ["softmax", "attention"]),
        ("tiled", ["attention", "multi_head_attention"]),
        ("fused", ["attention", "decoder_layer"]),
    ],
)
def test_other_styles_conform_in_every_dtype(style, components):
    report = verify(zoo.build(style=style), components=components, profile="quick")
    assert report.verdict == "conforms", str(report)


def test_a_textbook_norm_is_excused_where_its_float16_gradient_overflows():
    adapter = zoo.build(style="by hand")
    adapter.dtypes = ("float32", "float64", "bfloat16", "float16")
    (report,) = verify(adapter, components=["layer_norm"]).components
    assert [(f.requirement, f.dtype, f.verdict) for f in report.findings] == [
        ("GEN-4", "float16", "fragile")
    ]


class Head:
    def __init__(self, d_model, d_k, d_v):
        self.q, self.k = np.zeros((2, d_k, d_model))
        self.v = np.zeros((d_v, d_model))

    def __call__(self, x, memory, mask):
        scores = (x @ self.q.T) @ (memory @ self.k.T).mT / len(self.q) ** 0.5
        powers = np.exp(
            scores - scores.max(-1, keepdims=True, where=mask, initial=-1e30),
            where=mask,
            out=0 * scores,
        )
        return powers / np.maximum(powers.sum(-1, keepdims=True), 1) @ (memory @ self.v.T)


def test_numpy_code_with_a_matrix_for_each_head():
    adapter = Adapter("numpy")

    @adapter.component
    def multi_head_attention(d_model, heads, d_k, d_v):
        parts = {"heads": [Head(d_model, d_k, d_v) for _ in range(heads)]}
        parts["out"] = np.zeros((heads * d_v, d_model))

        def call(x, memory, mask):
            return np.concatenate([h(x, memory, mask) for h in parts["heads"]], -1) @ parts["out"]

        def weights():
            joined = {r: np.concatenate([getattr(h, r) for h in parts["heads"]]) for r in "qkv"}
            return {"w_o": parts["out"], **{f"w_{role}": w.T for role, w in joined.items()}}

        return Block(parts, call, weights)

    report = verify(adapter)
    assert report.verdict == "conforms", str(report)
    assert "not run    GEN-8, GEN-4, MSK-5: its library has no gradients" in str(report)


def test_numpy_code_may_widen_a_dtype_that_it_does_not_claim():
    adapter = Adapter("numpy")

    @adapter.component
    def attention(q, k, v):
        scores = q @ k.mT / np.sqrt(q.shape[-1])
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True) @ v

    assert verify(adapter).verdict == "conforms"
    assert verify(adapter, dtypes=["float32"]).verdict == "fragile"


def test_a_half_precision_run_still_checks_the_optimiser():
    report = verify(zoo.build("default beta"), components=["adam"], dtypes=["bfloat16"])
    assert report.verdict == "fails"


def test_a_whole_numpy_model_with_modes_and_a_search():
    adapter = Adapter("numpy", dtypes=["float64"])

    def dropping(state, rate):
        return lambda x: layers.dropout(
            x, rate * state.training, np.random.default_rng(np.random.randint(2**31))
        )

    @adapter.component
    def dropout(dropout):
        state = SimpleNamespace(training=True)
        return Block(state, dropping(state, dropout))

    @adapter.component
    def transformer(config):
        weights = {name: np.zeros(shape) for name, shape in parameter_shapes(config).items()}
        state = SimpleNamespace(training=True, weights=weights)
        drop = dropping(state, config.dropout)
        return Block(
            state, lambda *ids: model.transformer(weights, *ids, config, drop), lambda: weights
        )

    @adapter.component
    def beam_search(predictor, lengths, beam, alpha):
        found = (
            decoding.beam_search(partial(predictor.logits, i), length, beam, alpha)
            for i, length in enumerate(lengths)
        )
        return [([t for t in h.tokens if t != END], decoding.score(h, alpha)) for h in found]

    report = verify(adapter, profile="quick")
    assert report.verdict == "conforms", str(report)
