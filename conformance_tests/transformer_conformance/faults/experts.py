"""Mistakes in routing tokens to experts, and in the balancing loss."""

from typing import Any

import numpy as np

from transformer_conformance.faults.fault import Evidence, Fault, each, seen_in
from transformer_reference.substitution import Function, Reference


def _biased_weights(ref: Reference, paper: Function, logits: Any, k: int, prefer: Any) -> Any:
    scores = prefer(ref.affinities(logits))
    return ref.renormalised(np.where(ref.choose(scores, k), scores, 0.0))


def _softmax_again(ref: Reference, paper: Function, logits: Any, k: int, prefer: Any) -> Any:
    scores = ref.affinities(logits)
    return ref.softmax(scores, ref.choose(prefer(scores), k))


def _last_expert_alone(ref: Reference, paper: Function, gates: Any, outputs: Any) -> Any:
    numbers = np.where(gates == 0, -1, np.arange(gates.shape[-1]))
    return paper(np.where(ref.choose(numbers, 1), gates, 0.0), outputs)


def _unweighted(ref: Reference, paper: Function, gates: Any, outputs: Any) -> Any:
    return paper(np.where(gates == 0, 0.0, 1.0), outputs)


def _right_on_single_tokens(seen: Evidence) -> bool:
    is_mixture = seen.candidate.component.name == "mixture_of_experts"
    return is_mixture and seen.matches({"batch": [1], "length": [1]}, ())


FAULTS = (
    Fault(
        "experts-unweighted",
        "mixture_of_experts",
        "the chosen experts' outputs are added without their weights, so the router cannot learn",
        "multiply each output by its expert's weight",
        each("mix", _unweighted),
    ),
    Fault(
        "experts-overwritten",
        "mixture_of_experts",
        "each expert's output replaces those before it",
        "add into the result, as index_add_ does",
        each("mix", _last_expert_alone),
    ),
    Fault(
        "router-softmax-twice",
        "mixture_of_experts",
        "the chosen scores go through a second softmax, which makes them nearly equal",
        "divide them by their sum",
        each("route", _softmax_again),
    ),
    Fault(
        "router-picks-lowest",
        "mixture_of_experts",
        "tokens go to the experts with the lowest scores",
        "sort in descending order, or use top-k",
        each("choose", lambda ref, paper, scores, k: paper(-scores, k)),
    ),
    Fault(
        "choice-bias-in-weights",
        "mixture_of_experts",
        "the balancing bias changes the experts' weights too",
        "choose by the biased scores, and weigh by the plain ones",
        each("route", _biased_weights),
    ),
    Fault(
        "shared-expert-lost",
        "mixture_of_experts",
        "the shared expert's output is not added",
        "add it to every token's result",
        each("shared_expert", lambda ref, paper, weights, x: 0 * x),
    ),
    Fault(
        "tokens-compete",
        "mixture_of_experts",
        "tokens compete for experts: there is a capacity, or scores are normalised over tokens",
        "route each token by itself; if a capacity is meant, declare expert_capacity=limited",
        signs=seen_in("MOE-1", "MOE-2", saying="differs|changes", when=_right_on_single_tokens),
    ),
    Fault(
        "balance-unscaled",
        "balancing_loss",
        "the sum is not multiplied by the number of experts, or is a mean",
        "multiply the sum by the number of experts, so that an even spread gives 1",
        each(
            "expert_load",
            lambda ref, paper, chosen: paper(chosen) / chosen.shape[-1],
            lambda ref, paper, chosen: paper(chosen) / chosen.shape[-1] ** 2,
        ),
    ),
    Fault(
        "balance-counts-tokens",
        "balancing_loss",
        "the load is a count, so the loss grows with the batch",
        "divide each expert's count by the number of assignments",
        each("expert_load", lambda ref, paper, chosen: np.sum(chosen, axis=0)),
    ),
)
