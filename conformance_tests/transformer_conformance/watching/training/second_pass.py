"""A second backward pass through the script's own graph, which leaves no mark on the model."""

from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from transformer_conformance.watching.recording.tape import own_randomness


def gradients_at(
    edges: list[GradientEdge], output: Tensor, seed: Tensor, weights: list[Tensor]
) -> list[Tensor | None]:
    """Of (output · seed). Raises a RuntimeError if the graph cannot be used again."""
    try:
        found = torch.autograd.grad([output], edges, [seed], retain_graph=True, allow_unused=True)
    except RuntimeError:
        # A reentrant checkpoint allows only a whole backward pass, which would fire any hooks.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if is_distributed or any(map(_has_hooks, weights)):
            raise
        return _by_a_whole_pass(edges, output, seed, weights)
    return list(found)


def _has_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def _by_a_whole_pass(
    edges: list[GradientEdge], output: Tensor, seed: Tensor, weights: list[Tensor]
) -> list[Tensor | None]:
    found: list[Tensor | None] = [None] * len(edges)

    def keep(index: int, gradients: tuple[Tensor | None, ...]) -> None:
        found[index] = gradients[edges[index].output_nr]

    hooks = [edge.node.register_prehook(partial(keep, n)) for n, edge in enumerate(edges)]
    kept = [weight.grad for weight in weights]
    try:
        for weight in weights:
            weight.grad = None
        with own_randomness(output.device):
            torch.autograd.backward([output], [seed], retain_graph=True)
    finally:
        for weight, gradient in zip(weights, kept, strict=True):
            weight.grad = gradient
        for hook in hooks:
            hook.remove()
    return found
