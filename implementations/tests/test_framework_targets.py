"""The findings in other frameworks: under the suite, and then without it."""

import os

import jax
import numpy as np
import pytest
import torch
from flax import linen, nnx
from transformers import BertConfig
from transformers.masking_utils import create_bidirectional_mask
from transformers.models.bert.modeling_bert import BertSelfAttention

from transformer_conformance import verify

os.environ.setdefault("KERAS_BACKEND", "jax")
import keras

VALUES = np.arange(4, dtype=np.float32).reshape(1, 2, 1, 2)
NOTHING = np.zeros((1, 1, 2, 2), bool)


@pytest.mark.parametrize(
    ("target", "checks", "broken"),
    [
        ("jax", ["SMX-1", "KER-1", "KER-4", "MSK-7"], {"MSK-7"}),
        ("flax:nnx", ["GEN-1", "NRM-2", "RMS-1"], {"GEN-1", "NRM-2"}),
        ("flax:linen", ["MHA-1"], set()),
        ("keras", ["GEN-1", "NRM-1"], {"GEN-1"}),
        ("huggingface", ["ENC-1", "DEC-1", "LLM-1", "LLM-2"], set()),
        ("huggingface:bert_eager", ["MSK-7"], {"MSK-7"}),
        ("onnxruntime", [], set()),
    ],
)
def test_under_the_suite(target, checks, broken):
    report = verify(target, checks=checks, dtypes=["float32"], profile="quick")
    assert {f.requirement for part in report.components for f in part.findings} == broken
    assert [part.reason for part in report.components if part.reason] == []


@pytest.mark.parametrize("library", [jax.nn, linen, nnx, keras.ops])
def test_a_query_with_no_allowed_key_gets_the_mean_of_the_values(library):
    output = library.dot_product_attention(0 * VALUES, VALUES, VALUES, mask=NOTHING)
    np.testing.assert_allclose(output[0, 0, 0], [1, 2])


def test_it_does_in_the_eager_attention_of_transformers_too():
    config = BertConfig(hidden_size=2, num_attention_heads=1, attn_implementation="eager")
    attention, x = BertSelfAttention(config).eval(), torch.tensor(VALUES[:, :, 0])
    mask = create_bidirectional_mask(config, x, torch.zeros(1, 2, dtype=torch.long))
    torch.testing.assert_close(attention(x, mask)[0][0, 0], attention.value(x)[0].mean(0))


def test_values_of_their_own_width_raise():
    wider = np.ones((1, 2, 1, 3), np.float32)
    with pytest.raises(ValueError, match="value shape should be"):
        nnx.dot_product_attention(VALUES, VALUES, wider)
    with pytest.raises(TypeError, match="cannot reshape"):
        keras.layers.MultiHeadAttention(1, key_dim=2, value_dim=3)(VALUES[:, :, 0], VALUES[:, :, 0])


def test_flaxs_layer_norm_loses_the_variance_of_a_shifted_row():
    row = np.array([[-1, 1]], np.float32) + 20_000
    assert np.abs(nnx.LayerNorm(2, rngs=nnx.Rngs(0))(row)).max() > 100
    exact = nnx.LayerNorm(2, use_fast_variance=False, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(exact(row), [[-1, 1]], atol=1e-3)
