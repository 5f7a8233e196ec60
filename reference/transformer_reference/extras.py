"""Formulas that are not in the paper, and that the named variants need."""

import math
from functools import partial

import numpy as np
from jaxtyping import Float, Int

from transformer_reference.attention import causal_mask
from transformer_reference.embeddings import angles
from transformer_reference.layers import Map, encoder_layer, no_dropout
from transformer_reference.model import Logits, Tokens, predict, stack, stack_input
from transformer_reference.weights import Array, Ids, Weights
from transformer_spec import Config

Values = Float[Array, "*shape"]


def erf(x: Values) -> Values:
    return np.reshape([math.erf(value) for value in x.flat], x.shape)


def gelu(x: Values) -> Values:
    return x * (1 + erf(x / math.sqrt(2))) / 2


def gelu_tanh(x: Values) -> Values:
    curve: Array = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    return x * (1 + curve) / 2


def silu(x: Values) -> Values:
    """x · sigmoid(x), through tanh, which cannot overflow."""
    curve: Array = np.tanh(x / 2)
    return x * (1 + curve) / 2


def concatenated_sinusoids(
    positions: Int[Ids, " length"], d_model: int, steps: float
) -> Float[Array, "length {d_model}"]:
    """All the sines, then all the cosines. The frequency falls 10,000-fold in `steps` columns."""
    column, half = np.arange(d_model), (d_model + 1) // 2
    angle = angles(positions, column % half / steps)
    return np.where(column < half, np.sin(angle), np.cos(angle))


def decoder_only(
    weights: Weights, tokens: Tokens, config: Config, drop: Map = no_dropout
) -> Logits:
    """A decoder layer without cross-attention is an encoder layer under the causal mask."""
    mask = causal_mask(tokens.shape[-1], tokens.shape[-1])
    layer = partial(encoder_layer, mask=mask, heads=config.heads, drop=drop)
    x = stack_input(weights, tokens, drop)
    return predict(weights, stack(weights, "decoder", layer, x, config.layers))
