"""What came after the paper: the features of attention kernels, and the rotary decoder."""

import math
from collections.abc import Callable, Sequence
from functools import partial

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
from transformer_reference.blocks import pre_normed, serial_block
from transformer_reference.cells import side_by_side, sigmoid
from transformer_reference.extras import silu
from transformer_reference.layers import Map, States, deviation
from transformer_reference.model import Logits, Tokens, predict
from transformer_reference.positions import Frequencies, rotary_frequencies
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


def soft_cap(scores: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    """Gemma 2 bounds attention scores and logits in this way."""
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


def softmax_with_sinks(scores: HeadScores, sinks: Float[Array, " heads"]) -> HeadScores:
    """exp(s) / (Σ exp(s) + exp(sink)). A sink is one more score, of a key that has no value."""
    column = sinks[:, None, None] + np.zeros((*scores.shape[:-1], 1))
    return softmax(side_by_side(scores, column))[..., :-1]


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
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "*batch heads queries d_v"]:
    (heads, queries, d_k), keys = query.shape[-3:], key.shape[-2]
    scores = scaled(query @ share_heads(key, heads).mT, scale, d_k)
    bias = 0.0 if slopes is None else alibi(slopes, queries, keys)
    allowed = sliding_window(queries, keys, window) if window else np.ones((queries, keys), bool)
    if lengths:
        allowed = allowed & same_sequence(lengths)
    scores = apply_mask(capped_and_masked(scores, softcap, bias, mask), allowed)
    weights = softmax(scores) if sinks is None else softmax_with_sinks(scores, sinks)
    return weights @ share_heads(value, heads)


def pairing(d_k: int) -> tuple[Int[Ids, " half"], Int[Ids, " half"]]:
    """The first and the second feature of each pair."""
    return np.arange(0, d_k, 2), np.arange(1, d_k, 2)


def rotary_angles(
    positions: Int[Ids, " length"], frequencies: Frequencies
) -> Float[Array, "length 2*pairs"]:
    """Each feature has the angle of its pair: position · frequency."""
    pairs = len(frequencies)
    pair = np.argsort(np.concatenate(pairing(2 * pairs))) % pairs
    return positions[:, None] * frequencies[pair]


def rotate(
    x: Float[Array, "*rows length d_k"], positions: Int[Ids, " length"], frequencies: Frequencies
) -> Float[Array, "*rows length d_k"]:
    """Turns one pair of features for each frequency. Any features after those are left alone."""
    width = 2 * len(frequencies)
    if width < x.shape[-1]:
        return side_by_side(rotate(x[..., :width], positions, frequencies), x[..., width:])
    first, second = pairing(width)
    quarter_turn = np.zeros((width, width))
    quarter_turn[first, second], quarter_turn[second, first] = 1, -1
    angle = rotary_angles(positions, frequencies)
    turned: Array = x * np.cos(angle) + x @ quarter_turn * np.sin(angle)
    return turned


def head_frequencies(d_k: int) -> Frequencies:
    """The whole head is rotated, with no scaling. The variants choose others from `positions`."""
    return rotary_frequencies(d_k)


def rotary(x: Heads, offset: int = 0) -> Heads:
    length, d_k = x.shape[-2:]
    return rotate(x, offset + np.arange(length), head_frequencies(d_k))


def rms_norm(weights: Weights, x: Float[Array, "*rows d"]) -> Float[Array, "*rows d"]:
    """gain · x / √(mean(x²) + ε)"""
    return weights["gain"] * (x / deviation(x))


def gate(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return silu(x)


def gated(g: Float[Array, "*shape"], u: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return gate(g) * u


def gated_feed_forward(weights: Weights, x: States) -> States:
    return project(weights, "d", gated(project(weights, "g", x), project(weights, "u", x)))


def norm_each_head(weights: Weights, x: Heads) -> Heads:
    """QK-norm as in Qwen3 and Gemma 3: each head by its own size, with one gain for all."""
    return rms_norm(weights, x)


def norm_across_heads(weights: Weights, x: Heads) -> Heads:
    """QK-norm as in OLMo 2: the whole projection at once."""
    return split_heads(rms_norm(weights, concatenate_heads(x)), x.shape[-3])


def qk_norm(weights: Weights, role: str, x: Heads) -> Heads:
    """Queries and keys have a gain each."""
    return norm_each_head(scope(weights, f"{role}_norm"), x)


def positioned(weights: Weights, role: str, x: Heads) -> Heads:
    """The queries or keys, ready to be scored. A QK-norm comes before the rotation."""
    return rotary(x)


def gate_output(each: Heads, logits: Float[Array, "*batch heads length #d_k"]) -> Heads:
    """Qiu et al., 2025: a sigmoid for each feature or for each head, before W^O."""
    return each * sigmoid(logits)


def join_heads(weights: Weights, x: States, each: Heads) -> States:
    """Concat(heads) W^O. An output gate is computed from the layer's input x."""
    return project(weights, "o", concatenate_heads(each))


def rotary_attention(weights: Weights, x: States, config: Config) -> States:
    kv_heads, length = config.kv_heads or config.heads, x.shape[-2]
    query = positioned(weights, "q", split_heads(project(weights, "q", x), config.heads))
    key = positioned(weights, "k", split_heads(project(weights, "k", x), kv_heads))
    value = split_heads(project(weights, "v", x), kv_heads)
    mask = causal_mask(length, length)
    each = kernel_attention(query, key, value, mask, sinks=weights.get("sinks"))
    return join_heads(weights, x, each)


def branch(weights: Weights, name: str, sublayer: Callable[[Weights, Array], Array]) -> Map:
    """The sub-layer of this name with its norm, as a function of the stream."""
    norm = partial(rms_norm, scope(weights, f"{name}_norm"))
    return pre_normed(norm, partial(sublayer, scope(weights, name)))


def look_up(weights: Weights, tokens: Tokens) -> States:
    return weights["embedding.table"][tokens]


def rotary_decoder(weights: Weights, tokens: Tokens, config: Config) -> Logits:
    x = look_up(weights, tokens)
    for index in range(config.layers):
        layer = scope(weights, f"decoder.{index}")
        attend = branch(layer, "self_attention", partial(rotary_attention, config=config))
        x = serial_block(x, attend, branch(layer, "feed_forward", gated_feed_forward))
    return predict(weights, rms_norm(scope(weights, "decoder_norm"), x))
