"""The encoder-decoders of Bahdanau and of Luong. A step's arrays are (..., 1, width)."""

import numpy as np
from jaxtyping import Float, Int

from transformer_reference.alignment import (
    Keys,
    Memory,
    additive_attention,
    attentional_state,
    luong_attention,
)
from transformer_reference.attention import padding_mask
from transformer_reference.cells import (
    bidirectional_encoder,
    blocks,
    lstm_cell,
    side_by_side,
    sum_of_directions,
)
from transformer_reference.embeddings import embed
from transformer_reference.layers import relu
from transformer_reference.model import Logits, Tokens, predict
from transformer_reference.weights import Array, Ids, Weights, project, scope
from transformer_spec import Config

Source = Int[Ids, "*batch keys"]
Step = Float[Array, "*batch 1 d"]
Stack = list[tuple[Step, Step]]
"""Each layer's hidden state and cell, from the bottom up."""


def annotate(weights: Weights, source: Source, layers: int) -> Float[Array, "*batch keys both"]:
    x = embed(scope(weights, "embedding"), source)
    return bidirectional_encoder(scope(weights, "encoder"), x, padding_mask(source), layers)


def first_stack(weights: Weights, both: Float[Array, "*batch keys both"], layers: int) -> Stack:
    """From the backward state at the first position, which has read the whole sentence."""
    hidden = np.tanh(project(weights, "s", blocks(both[..., :1, :], 2)[1]))
    return [(hidden, np.zeros(hidden.shape))] * layers


def advance(weights: Weights, x: Float[Array, "*batch 1 n"], below: Stack) -> Stack:
    new = []
    for index, state in enumerate(below):
        new.append(lstm_cell(scope(weights, f"decoder.{index}"), x, state))
        x = new[-1][0]
    return new


def top(layers: Stack) -> Step:
    return layers[-1][0]


def embedded_steps(weights: Weights, tokens: Tokens) -> list[Step]:
    x = embed(scope(weights, "embedding"), tokens)
    return [x[..., t : t + 1, :] for t in range(tokens.shape[-1])]


def maxout(x: Float[Array, "*batch twice"]) -> Float[Array, "*batch twice//2"]:
    first, second = blocks(x, 2)
    return second + relu(first - second)


def bahdanau_step(
    weights: Weights, y: Step, previous: Stack, memory: Memory, real: Keys
) -> tuple[Step, Stack]:
    """The previous state attends, and the context is an input of the cell."""
    context = additive_attention(scope(weights, "attention"), top(previous), memory, real)
    current = advance(weights, side_by_side(y, context), previous)
    return maxout(project(weights, "o", side_by_side(top(current), y, context))), current


def bahdanau(weights: Weights, source: Source, decoder_input: Tokens, config: Config) -> Logits:
    memory = annotate(weights, source, config.layers)
    layers, outputs = first_stack(weights, memory, config.layers), []
    for y in embedded_steps(weights, decoder_input):
        output, layers = bahdanau_step(weights, y, layers, memory, padding_mask(source))
        outputs.append(output)
    return predict(weights, np.concatenate(outputs, axis=-2))


def feed(y: Step, attentional: Step) -> Float[Array, "*batch 1 2*d"]:
    """Input feeding: the cell learns where the last step attended."""
    return side_by_side(y, attentional)


def luong_step(
    weights: Weights, x: Array, previous: Stack, memory: Memory, real: Keys, config: Config, t: int
) -> tuple[Step, Stack]:
    """The cell moves first, and its current state attends."""
    current = advance(weights, x, previous)
    context = luong_attention(scope(weights, "attention"), top(current), memory, real, config, t)
    return attentional_state(weights, context, top(current)), current


def luong(weights: Weights, source: Source, decoder_input: Tokens, config: Config) -> Logits:
    both, real = annotate(weights, source, config.layers), padding_mask(source)
    memory, layers = sum_of_directions(both), first_stack(weights, both, config.layers)
    output, outputs = np.zeros(top(layers).shape), []
    for t, y in enumerate(embedded_steps(weights, decoder_input)):
        x = feed(y, output) if config.input_feeding else y
        output, layers = luong_step(weights, x, layers, memory, real, config, t)
        outputs.append(output)
    return predict(weights, np.concatenate(outputs, axis=-2))
