"""The LSTM, and the encoder that reads a sentence with it in both directions."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Float

from transformer_reference.weights import Array, Flags, Weights, scope

Row = Float[Array, "*batch d"]
State = tuple[Row, Row]
"""The hidden state and the cell."""
Sentences = Float[Array, "*batch length width"]
Real = Bool[Flags, "*batch 1 length"]


def sigmoid(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """1 / (1 + exp(−x)), through tanh, which cannot overflow."""
    curve: Array = np.tanh(x / 2)
    return (1 + curve) / 2


def side_by_side(*parts: Array) -> Array:
    """[a; b]"""
    return np.concatenate(parts, axis=-1)


def blocks(x: Array, count: int) -> list[Array]:
    width = x.shape[-1] // count
    return [x[..., start : start + width] for start in range(0, x.shape[-1], width)]


def from_input(weights: Weights, x: Float[Array, "*batch n"]) -> Float[Array, "*batch gates"]:
    return x @ weights["w_x"] + weights["b_x"]


def from_hidden(weights: Weights, hidden: Row) -> Float[Array, "*batch gates"]:
    return hidden @ weights["w_h"]


def lstm_cell(weights: Weights, x: Float[Array, "*batch n"], state: State) -> State:
    hidden, cell = state
    i, f, g, o = blocks(from_input(weights, x) + from_hidden(weights, hidden), 4)
    cell = sigmoid(f) * cell + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(cell), cell


def read(
    weights: Weights, x: Sentences, real: Real, order: Iterable[int]
) -> Float[Array, "*batch length d"]:
    """The hidden state at each position, when they are read in `order` and padding is skipped."""
    empty = np.zeros((*x.shape[:-2], 1, weights["w_h"].shape[0]))
    state, outputs = (empty, empty), {}
    for t in order:
        hidden, cell = lstm_cell(weights, x[..., t : t + 1, :], state)
        counts = real[..., t : t + 1]
        state = np.where(counts, hidden, state[0]), np.where(counts, cell, state[1])
        outputs[t] = state[0]
    return np.concatenate([outputs[t] for t in sorted(outputs)], axis=-2)


def read_backward(weights: Weights, x: Sentences, real: Real) -> Float[Array, "*batch length d"]:
    return read(weights, x, real, reversed(range(x.shape[-2])))


def bidirectional_encoder(
    weights: Weights, x: Sentences, real: Real, layers: int
) -> Float[Array, "*batch length both"]:
    for index in range(layers):
        onward = read(scope(weights, f"{index}.onward"), x, real, range(x.shape[-2]))
        x = side_by_side(onward, read_backward(scope(weights, f"{index}.backward"), x, real))
    return x


def sum_of_directions(both: Float[Array, "*batch both"]) -> Float[Array, "*batch both//2"]:
    onward, backward = blocks(both, 2)
    return onward + backward
