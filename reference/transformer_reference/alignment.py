"""Attention before the Transformer: Bahdanau's additive score, and Luong's scores and windows."""

import numpy as np
from jaxtyping import Bool, Float, Int

from transformer_reference.attention import softmax
from transformer_reference.cells import side_by_side, sigmoid
from transformer_reference.weights import Array, Flags, Ids, Weights, project
from transformer_spec import Config

Queries = Float[Array, "*batch queries d"]
Memory = Float[Array, "*batch keys d_k"]
Keys = Bool[Flags, "*batch 1 keys"]
"""True at the positions that are not padding."""
Scores = Float[Array, "*batch queries keys"]
Centres = Float[Array, "*batch queries 1"]
Context = Float[Array, "*batch queries d_k"]


def pairs(
    weights: Weights, query: Queries, memory: Memory
) -> Float[Array, "*batch queries keys d_ff"]:
    """q W_q + m W_k, for every query and every key."""
    queries, keys = project(weights, "q", query), project(weights, "k", memory)
    return queries[..., :, None, :] + keys[..., None, :, :]


def additive_scores(weights: Weights, query: Queries, memory: Memory) -> Scores:
    """Bahdanau's, which Luong calls concat."""
    return project(weights, "v", np.tanh(pairs(weights, query, memory)))[..., 0]


def additive_attention(weights: Weights, query: Queries, memory: Memory, real: Keys) -> Context:
    return softmax(additive_scores(weights, query, memory), real) @ memory


def dot_scores(query: Queries, memory: Float[Array, "*batch keys d"]) -> Scores:
    return query @ memory.mT


def general_scores(weights: Weights, query: Queries, memory: Memory) -> Scores:
    return dot_scores(query, project(weights, "k", memory))


def luong_scores(weights: Weights, query: Queries, memory: Memory, score: str) -> Scores:
    if score == "dot":
        return dot_scores(query, memory)
    return (general_scores if score == "general" else additive_scores)(weights, query, memory)


def source_length(real: Keys) -> Int[Ids, "*batch 1 1"]:
    length: Ids = np.sum(real, axis=-1, keepdims=True)
    return length


def monotonic_centre(step: int, queries: int, length: Int[Ids, "*batch 1 1"]) -> Centres:
    """p = t, within the sentence. The first query is for position `step`."""
    centre: Array = np.minimum(step + np.arange(queries)[:, None], length - 1.0)
    return centre


def predicted_centre(weights: Weights, query: Queries, length: Int[Ids, "*batch 1 1"]) -> Centres:
    """p = S σ(tanh(q W_p) W_u)"""
    return sigmoid(project(weights, "u", np.tanh(project(weights, "p", query)))) * length


def in_window(centre: Centres, keys: int, radius: int) -> Bool[Flags, "*batch queries {keys}"]:
    return (centre >= np.arange(keys) - radius) & (centre <= np.arange(keys) + radius)


def gaussian(centre: Centres, keys: int, sigma: float) -> Float[Array, "*batch queries {keys}"]:
    offsets = centre - np.arange(keys)
    bell: Array = np.exp(offsets * offsets / (-2 * sigma**2))
    return bell


def local_p_weights(scores: Scores, centre: Centres, real: Keys, radius: int) -> Scores:
    """They are not normalised again, and so sum to at most 1."""
    keys = scores.shape[-1]
    aligned = softmax(scores, real & in_window(centre, keys, radius))
    return aligned * gaussian(centre, keys, radius / 2)


def luong_attention(
    weights: Weights, query: Queries, memory: Memory, real: Keys, config: Config, step: int = 0
) -> Context:
    scores, radius = luong_scores(weights, query, memory, config.score), config.window_radius
    if config.window == "local-p":
        centre = predicted_centre(weights, query, source_length(real))
        return local_p_weights(scores, centre, real, radius) @ memory
    if config.window == "local-m":
        centre = monotonic_centre(step, query.shape[-2], source_length(real))
        return softmax(scores, real & in_window(centre, memory.shape[-2], radius)) @ memory
    return softmax(scores, real) @ memory


def attentional_state(weights: Weights, context: Context, query: Queries) -> Queries:
    """tanh([c; h] W_c)"""
    state: Array = np.tanh(project(weights, "c", side_by_side(context, query)))
    return state
