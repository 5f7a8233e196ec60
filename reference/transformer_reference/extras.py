"""Formulas that are not in the paper, and that the named variants need."""

import math
from functools import partial

import numpy as np
from jaxtyping import Float, Int

from transformer_reference.attention import causal_mask
from transformer_reference.cells import Row, State, blocks, from_hidden, from_input, sigmoid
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
    return x * sigmoid(x)


def quick_gelu(x: Values) -> Values:
    return x * sigmoid(1.702 * x)


def squared_relu(x: Values) -> Values:
    """So et al., 2021."""
    positive: Array = np.maximum(x, 0.0)
    return positive * positive


def clamped_swiglu(g: Values, u: Values, limit: float = 7.0) -> Values:
    """gpt-oss's product of the two projections. The gate is bounded above, and u on both sides."""
    g = np.where(g >= limit, limit, g)
    u = np.where(u >= limit, limit, np.where(u <= -limit, -limit, u))
    return quick_gelu(g) * (u + 1)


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


def gru_cell(weights: Weights, x: Float[Array, "*batch n"], state: State) -> State:
    """It has no cell, and hands on what stands in its place."""
    hidden, unused = state
    r_x, z_x, n_x = blocks(from_input(weights, x), 3)
    r_h, z_h, _ = blocks(from_hidden(weights, hidden), 3)
    new = np.tanh(n_x + after_reset(weights, hidden, sigmoid(r_x + r_h)))
    return gru_mix(sigmoid(z_x + z_h), hidden, new), unused


def after_reset(weights: Weights, hidden: Row, reset: Row) -> Row:
    return blocks(from_hidden(weights, reset * hidden), 3)[2]


def gru_mix(gate: Row, old: Row, new: Row) -> Row:
    return gate * old + (1 - gate) * new
