"""Mixtures of experts: a router sends each token to a few of many feed-forward networks."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from transformer_reference.attention import row_sum, softmax
from transformer_reference.cells import sigmoid
from transformer_reference.layers import Map, States
from transformer_reference.modern import gated_feed_forward
from transformer_reference.training import Scalar
from transformer_reference.weights import Array, Flags, Weights, project, scope

PerExpert = Float[Array, "*tokens experts"]
Chosen = Bool[Flags, "*tokens experts"]


def affinities(logits: PerExpert) -> PerExpert:
    """How well each expert suits each token. DeepSeek-V3 takes a sigmoid here."""
    return softmax(logits)


def choose(scores: PerExpert, k: int) -> Chosen:
    """The k highest scores of each token. Among equals, the lower index wins."""
    ranks = np.argsort(np.argsort(-scores, axis=-1, stable=True), axis=-1)
    return ranks < k


def within_best_groups(scores: PerExpert, groups: int, kept: int, counted: int) -> PerExpert:
    """−∞ outside the `kept` best groups of consecutive experts.

    A group is worth the sum of its `counted` best scores: 1 in DeepSeek-V2, and 2 in V3.
    """
    grouped = scores.reshape(*scores.shape[:-1], groups, -1)
    worth = np.sum(np.where(choose(grouped, counted), grouped, 0.0), axis=-1)
    return np.where(choose(worth, kept)[..., None], grouped, -np.inf).reshape(*scores.shape)


def renormalised(gates: PerExpert) -> PerExpert:
    return gates / row_sum(gates)


def route(logits: PerExpert, k: int, prefer: Map = lambda scores: scores) -> PerExpert:
    """Each expert's weight, which is 0 unless it is among the k chosen.

    `prefer` adds a balancing bias or limits the groups. It changes the choice, and no weight.
    """
    scores = affinities(logits)
    return renormalised(np.where(choose(prefer(scores), k), scores, 0.0))


def mix(gates: Float[Array, "*batch length experts"], outputs: Sequence[States]) -> States:
    """Σ gate_e · output_e"""
    weighted = [gates[..., e : e + 1] * output for e, output in enumerate(outputs)]
    return sum(weighted[1:], weighted[0])


def expert(weights: Weights, x: States) -> States:
    return gated_feed_forward(weights, x)


def shared_expert(weights: Weights, x: States) -> States:
    """Every token passes through it. Qwen2-MoE gates it by sigmoid(x W_s)."""
    output = expert(scope(weights, "shared"), x)
    return sigmoid(project(weights, "s", x)) * output if "w_s" in weights else output


def mixture_of_experts(weights: Weights, x: States, k: int) -> States:
    """Shazeer et al., 2017, in Mixtral's form, with DeepSeek's bias and shared expert if given."""
    logits = project(weights, "r", x)
    gates = route(logits, k, lambda scores: scores + weights.get("choice_bias", 0.0))
    each = [expert(scope(weights, f"experts.{e}"), x) for e in range(logits.shape[-1])]
    routed = mix(gates, each)
    return routed + shared_expert(weights, x) if scope(weights, "shared") else routed


def expert_load(chosen: Bool[Flags, "tokens experts"]) -> Float[Array, " experts"]:
    """Each expert's share of all the assignments."""
    load: Array = np.sum(chosen, axis=0) / np.sum(chosen)
    return load


def balancing_loss(logits: Float[Array, "tokens experts"], k: int) -> Scalar:
    """Fedus et al., 2022: experts · Σ load · mean probability. An even spread gives 1."""
    tokens, experts = logits.shape
    p = softmax(logits)
    loss: Scalar = np.sum(expert_load(choose(p, k)) * p) * (experts / tokens)
    return loss
