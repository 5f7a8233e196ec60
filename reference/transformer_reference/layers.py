"""Sections 3.1, 3.3 and 5.4: the norm, the feed-forward network, dropout and the two layers."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from transformer_reference.attention import Mask, multi_head_attention, row_sum
from transformer_reference.weights import Array, Weights, affine, scope

States = Float[Array, "*batch length d_model"]
Map = Callable[[Array], Array]


def mean(x: Float[Array, "*rows d"]) -> Float[Array, "*rows 1"]:
    return row_sum(x) / float(x.shape[-1])


def deviation(centred: Float[Array, "*rows d"], eps: float = 1e-6) -> Float[Array, "*rows 1"]:
    """√(σ² + ε). The variance divides by d, not d − 1."""
    return np.sqrt(mean(centred * centred) + eps)


def standardise(x: Float[Array, "*rows d"]) -> Float[Array, "*rows d"]:
    centred = x - mean(x)
    return centred / deviation(centred)


def layer_norm(weights: Weights, x: Float[Array, "*rows d"]) -> Float[Array, "*rows d"]:
    """gain · (x − μ) / √(σ² + ε) + bias"""
    return weights["gain"] * standardise(x) + weights["bias"]


def relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return np.maximum(x, 0.0)


def feed_forward(weights: Weights, x: States) -> States:
    """Equation 2: max(0, xW₁ + b₁)W₂ + b₂."""
    return affine(weights, "2", relu(affine(weights, "1", x)))


def dropout(
    x: Float[Array, "*shape"], rate: float, rng: np.random.Generator
) -> Float[Array, "*shape"]:
    """In training. Survivors are scaled up, so that the expected value is x."""
    return x * (rng.random(x.shape) >= rate) / (1 - rate)


def no_dropout(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """In evaluation."""
    return x


def residual(norm: Weights, x: States, sublayer: Map, drop: Map) -> States:
    """LayerNorm(x + Dropout(Sublayer(x)))"""
    return layer_norm(norm, x + drop(sublayer(x)))


def self_attention_sublayer(
    weights: Weights, x: States, mask: Mask, heads: int, drop: Map
) -> States:
    def attend(x: Array) -> Array:
        return multi_head_attention(scope(weights, "self_attention"), x, x, x, mask, heads=heads)

    return residual(scope(weights, "self_attention_norm"), x, attend, drop)


def cross_attention_sublayer(
    weights: Weights,
    x: States,
    memory: Float[Array, "*batch source d_model"],
    mask: Mask,
    heads: int,
    drop: Map,
) -> States:
    """Section 3.2.3: the decoder gives the queries, and the encoder the keys and the values."""

    def attend(x: Array) -> Array:
        own = scope(weights, "cross_attention")
        return multi_head_attention(own, x, memory, memory, mask, heads=heads)

    return residual(scope(weights, "cross_attention_norm"), x, attend, drop)


def feed_forward_sublayer(weights: Weights, x: States, drop: Map) -> States:
    def transform(x: Array) -> Array:
        return feed_forward(scope(weights, "feed_forward"), x)

    return residual(scope(weights, "feed_forward_norm"), x, transform, drop)


def encoder_layer(
    weights: Weights, x: States, mask: Mask = None, *, heads: int, drop: Map = no_dropout
) -> States:
    x = self_attention_sublayer(weights, x, mask, heads, drop)
    return feed_forward_sublayer(weights, x, drop)


def decoder_layer(
    weights: Weights,
    x: States,
    memory: Float[Array, "*batch source d_model"],
    mask: Mask = None,
    memory_mask: Mask = None,
    *,
    heads: int,
    drop: Map = no_dropout,
) -> States:
    x = self_attention_sublayer(weights, x, mask, heads, drop)
    x = cross_attention_sublayer(weights, x, memory, memory_mask, heads, drop)
    return feed_forward_sublayer(weights, x, drop)
