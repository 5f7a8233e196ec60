"""Sections 3.4 and 3.5: from ids to vectors with positions, and back to logits."""

import math

import numpy as np
from jaxtyping import Float, Int

from transformer_reference.layers import States
from transformer_reference.weights import Array, Ids, Weights


def embed(weights: Weights, tokens: Int[Ids, "*batch length"]) -> States:
    """Each token's row of the table, times √d_model."""
    table = weights["table"]
    return table[tokens] * math.sqrt(table.shape[1])


def to_logits(weights: Weights, x: States) -> Float[Array, "*batch length vocabulary"]:
    """The same table, transposed and not scaled."""
    return x @ weights["table"].mT


def angles(
    positions: Int[Ids, " length"], exponents: Float[Array, " n"]
) -> Float[Array, "length n"]:
    """pos / 10000^exponent"""
    return positions[:, None] / 10_000.0**exponents


def sinusoids(positions: Int[Ids, " length"], d_model: int) -> Float[Array, "length {d_model}"]:
    """PE(pos, 2i) = sin(pos / 10000^(2i/d_model)), and PE(pos, 2i+1) is the cosine."""
    column = np.arange(d_model)
    angle = angles(positions, 2 * (column // 2) / d_model)
    return np.where(column % 2 == 0, np.sin(angle), np.cos(angle))


def positional_encoding(weights: Weights, x: States) -> States:
    """Adds the sinusoids or, if there is one, the learned table of row E of Table 3."""
    length, d_model = x.shape[-2:]
    positions = np.arange(length)
    return x + (weights["table"][positions] if weights else sinusoids(positions, d_model))
