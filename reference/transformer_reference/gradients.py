"""The backward formulas of the primitives; the chain rule gives every other gradient.

Each takes the gradient of the result, then the forward function's arguments, and returns the
gradients of the leading arguments.
"""

import math

import numpy as np
from jaxtyping import Float

from transformer_reference.attention import Mask, attention_weights, row_sum, softmax
from transformer_reference.layers import deviation, mean
from transformer_reference.training import log_softmax
from transformer_reference.weights import Array

Rows = Float[Array, "*rows n"]


def softmax_backward(upstream: Rows, scores: Rows, mask: Mask = None) -> tuple[Rows]:
    p = softmax(scores, mask)
    return (p * (upstream - row_sum(upstream * p)),)


def log_softmax_backward(upstream: Rows, logits: Rows) -> tuple[Rows]:
    return (upstream - np.exp(log_softmax(logits)) * row_sum(upstream),)


def attention_backward(
    upstream: Float[Array, "*batch queries d_v"],
    query: Float[Array, "*batch queries d_k"],
    key: Float[Array, "*batch keys d_k"],
    value: Float[Array, "*batch keys d_v"],
    mask: Mask = None,
) -> tuple[Array, Array, Array]:
    p = attention_weights(query, key, mask)
    # Equal to Σ (dP · P), but written as fused kernels compute it, for their rounding is larger.
    row_term = row_sum(upstream * (p @ value))
    d_scores = p * (upstream @ value.mT - row_term) / math.sqrt(query.shape[-1])
    return d_scores @ key, d_scores.mT @ query, p.mT @ upstream


def standardise_backward(upstream: Rows, x: Rows) -> tuple[Rows]:
    centred = x - mean(x)
    sigma = deviation(centred)
    y = centred / sigma
    return ((upstream - mean(upstream) - y * mean(upstream * y)) / sigma,)


def erf_backward(upstream: Rows, x: Rows) -> tuple[Rows]:
    return (upstream * np.exp(-x * x) * (2 / math.sqrt(math.pi)),)
