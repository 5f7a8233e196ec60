"""What came after the paper: the features of attention kernels, and the rotary decoder."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from transformer_reference.attention import (
    Mask,
    apply_mask,
    causal_mask,
    concatenate_heads,
    softmax,
    split_heads,
)
from transformer_reference.embeddings import angles
from transformer_reference.extras import silu
from transformer_reference.layers import States, deviation
from transformer_reference.model import Logits, Tokens, predict
from transformer_reference.weights import Array, Flags, Ids, Weights, project, scope
from transformer_spec import Config

HeadScores = Float[Array, "*batch heads queries keys"]
Heads = Float[Array, "*batch heads length d_k"]


def share_heads(
    x: Float[Array, "*batch kv_heads keys d"], heads: int
) -> Float[Array, "*batch {heads} keys d"]:
    """Query head h reads key head ⌊h · kv_heads / heads⌋."""
    owners = (head * x.shape[-3] // heads for head in range(heads))
    return np.concatenate([x[..., owner : owner + 1, :, :] for owner in owners], axis=-3)


def distances(queries: int, keys: int) -> Int[Ids, "{queries} {keys}"]:
    """How far each key lies before each query. The queries are the last of the positions."""
    return np.arange(keys - queries, keys)[:, None] - np.arange(keys)


def scaled(scores: HeadScores, scale: float | None, d_k: int) -> HeadScores:
    return scores * (scale or 1 / math.sqrt(d_k))


def soft_cap(scores: HeadScores, cap: float | None) -> HeadScores:
    return cap * np.tanh(scores / cap) if cap else scores


def alibi(
    slopes: Float[Array, " heads"], queries: int, keys: int
) -> Float[Array, "heads {queries} {keys}"]:
    return -slopes[:, None, None] * distances(queries, keys)


def sliding_window(queries: int, keys: int, size: int) -> Bool[Flags, "{queries} {keys}"]:
    return distances(queries, keys) < size


def same_sequence(lengths: Sequence[int]) -> Bool[Flags, "total total"]:
    owner = np.repeat(np.arange(len(lengths)), lengths)
    same: Flags = owner[:, None] == owner
    return same


def capped_and_masked(
    scores: HeadScores, cap: float | None, bias: Array | float, mask: Mask
) -> HeadScores:
    return apply_mask(soft_cap(scores, cap) + bias, mask)


def kernel_attention(
    query: Float[Array, "*batch heads queries d_k"],
    key: Float[Array, "*batch kv_heads keys d_k"],
    value: Float[Array, "*batch kv_heads keys d_v"],
    mask: Mask = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    slopes: Float[Array, " heads"] | None = None,
    window: int | None = None,
    lengths: Sequence[int] | None = None,
) -> Float[Array, "*batch heads queries d_v"]:
    (heads, queries, d_k), keys = query.shape[-3:], key.shape[-2]
    scores = scaled(query @ share_heads(key, heads).mT, scale, d_k)
    bias = 0.0 if slopes is None else alibi(slopes, queries, keys)
    allowed = sliding_window(queries, keys, window) if window else np.ones((queries, keys), bool)
    if lengths:
        allowed = allowed & same_sequence(lengths)
    weights = softmax(capped_and_masked(scores, softcap, bias, mask), allowed)
    return weights @ share_heads(value, heads)


def pairing(d_k: int) -> tuple[Int[Ids, " half"], Int[Ids, " half"]]:
    """The first and the second feature of each pair."""
    return np.arange(0, d_k, 2), np.arange(1, d_k, 2)


def rotary_angles(positions: Int[Ids, " length"], d_k: int) -> Float[Array, "length {d_k}"]:
    """Each feature has the angle of its pair."""
    pair = np.argsort(np.concatenate(pairing(d_k))) % (d_k // 2)
    return angles(positions, 2 * pair / d_k)


def rotary(x: Heads, offset: int = 0) -> Heads:
    length, d_k = x.shape[-2:]
    first, second = pairing(d_k)
    quarter_turn = np.zeros((d_k, d_k))
    quarter_turn[first, second], quarter_turn[second, first] = 1, -1
    angle = rotary_angles(offset + np.arange(length), d_k)
    turned: Array = x * np.cos(angle) + x @ quarter_turn * np.sin(angle)
    return turned


def rms_norm(weights: Weights, x: Float[Array, "*rows d"]) -> Float[Array, "*rows d"]:
    """gain · x / √(mean(x²) + ε)"""
    return weights["gain"] * (x / deviation(x))


def gate(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return silu(x)


def gated_feed_forward(weights: Weights, x: States) -> States:
    return project(weights, "d", gate(project(weights, "g", x)) * project(weights, "u", x))


def positioned(weights: Weights, role: str, x: Heads) -> Heads:
    """One head's queries or keys, ready to be scored."""
    return rotary(x)


def rotary_attention(weights: Weights, x: States, config: Config) -> States:
    kv_heads, length = config.kv_heads or config.heads, x.shape[-2]
    query = positioned(weights, "q", split_heads(project(weights, "q", x), config.heads))
    key = positioned(weights, "k", split_heads(project(weights, "k", x), kv_heads))
    value = split_heads(project(weights, "v", x), kv_heads)
    each = kernel_attention(query, key, value, causal_mask(length, length))
    return project(weights, "o", concatenate_heads(each))


def rotary_decoder(weights: Weights, tokens: Tokens, config: Config) -> Logits:
    x = weights["embedding.table"][tokens]
    for index in range(config.layers):
        layer = scope(weights, f"decoder.{index}")
        normed = rms_norm(scope(layer, "self_attention_norm"), x)
        x = x + rotary_attention(scope(layer, "self_attention"), normed, config)
        normed = rms_norm(scope(layer, "feed_forward_norm"), x)
        x = x + gated_feed_forward(scope(layer, "feed_forward"), normed)
    return predict(weights, rms_norm(scope(weights, "decoder_norm"), x))
