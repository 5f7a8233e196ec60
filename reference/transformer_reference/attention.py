"""Section 3.2: attention and its masks."""

import math

import numpy as np
from jaxtyping import Bool, Float, Int

from transformer_reference.weights import Array, Flags, Ids, Weights, project
from transformer_spec import PAD

Mask = Bool[Flags, "..."] | Float[Array, "..."] | None
"""Broadcasts to the scores. Boolean: true where a query may attend. Float: added to the scores."""


def causal_mask(queries: int, keys: int) -> Bool[Flags, "{queries} {keys}"]:
    """Section 3.2.3: no query sees a later position. The queries are the last of the positions."""
    return np.arange(keys) <= np.arange(keys - queries, keys)[:, None]


def padding_mask(tokens: Int[Ids, "*batch keys"]) -> Bool[Flags, "*batch 1 keys"]:
    return np.not_equal(tokens, PAD)[..., None, :]


def apply_mask(scores: Float[Array, "*rows keys"], mask: Mask) -> Float[Array, "*rows keys"]:
    if mask is None:
        return scores
    if mask.dtype.kind in "iu":
        raise TypeError(
            f"a mask of {mask.dtype} could mean flags or biases: pass `mask == 1` if 1 means "
            "attend, `mask == 0` if 1 means hide, or `mask.astype(float)` to add it to the scores"
        )
    return np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask


def row_sum(x: Float[Array, "*rows n"]) -> Float[Array, "*rows 1"]:
    total: Array = np.sum(x, axis=-1, keepdims=True)
    return total


def log_sum_exp(x: Float[Array, "*rows n"]) -> Float[Array, "*rows 1"]:
    """log Σ exp(x), with the largest term taken out so that nothing overflows."""
    largest: Array = np.max(x, axis=-1, keepdims=True)
    return largest + np.log(row_sum(np.exp(x - largest)))


def softmax(scores: Float[Array, "*rows keys"], mask: Mask = None) -> Float[Array, "*rows keys"]:
    """exp(x) / Σ exp(x) over the allowed keys. A row that allows none is all zeros."""
    scores = apply_mask(scores, mask)
    empty = np.all(scores == -np.inf, axis=-1, keepdims=True)
    scores = np.where(empty, 0.0, scores)
    return np.where(empty, 0.0, np.exp(scores - log_sum_exp(scores)))


def attention_weights(
    query: Float[Array, "*batch queries d_k"],
    key: Float[Array, "*batch keys d_k"],
    mask: Mask = None,
) -> Float[Array, "*batch queries keys"]:
    """softmax(QKᵀ / √d_k)"""
    return softmax(query @ key.mT / math.sqrt(query.shape[-1]), mask)


def attention(
    query: Float[Array, "*batch queries d_k"],
    key: Float[Array, "*batch keys d_k"],
    value: Float[Array, "*batch keys d_v"],
    mask: Mask = None,
) -> Float[Array, "*batch queries d_v"]:
    """Equation 1: softmax(QKᵀ / √d_k) V."""
    return attention_weights(query, key, mask) @ value


def split_heads(
    x: Float[Array, "*batch length width"], heads: int
) -> Float[Array, "*batch {heads} length width//{heads}"]:
    """Head i owns the i-th block of columns, so W^Q is the W_i^Q side by side."""
    return x.reshape(*x.shape[:-1], heads, -1).swapaxes(-3, -2)


def concatenate_heads(
    x: Float[Array, "*batch heads length d_v"],
) -> Float[Array, "*batch length heads*d_v"]:
    x = x.swapaxes(-3, -2)
    return x.reshape(*x.shape[:-2], -1)


def multi_head_attention(
    weights: Weights,
    query: Float[Array, "*batch queries d_model"],
    key: Float[Array, "*batch keys d_model"],
    value: Float[Array, "*batch keys d_model"],
    mask: Mask = None,
    *,
    heads: int,
) -> Float[Array, "*batch queries d_model"]:
    """Section 3.2.2: Concat(head_1, ..., head_h) W^O. Every head has the same mask."""
    each = attention(
        split_heads(project(weights, "q", query), heads),
        split_heads(project(weights, "k", key), heads),
        split_heads(project(weights, "v", value), heads),
        None if mask is None else mask[..., None, :, :],
    )
    return project(weights, "o", concatenate_heads(each))
