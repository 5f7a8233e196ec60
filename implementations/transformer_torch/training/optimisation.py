"""The optimiser, the learning rate and checkpoint averaging (sections 5.3 and 6.1)."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from transformer_torch.recipe import Recipe
from transformer_torch.training.muon import Muon

_RISE = 0.25
"""The share of a budget by which the linear schedule has peaked, and from which it falls."""


def adam(parameters: Iterable[Tensor], decay: float = 0.0) -> Optimizer:
    """Without decay, this is the paper's."""
    return torch.optim.AdamW(
        parameters, betas=(0.9, 0.98), eps=1e-9, weight_decay=decay, fused=True
    )


def make_optimisers(model: nn.Module, recipe: Recipe) -> list[Optimizer]:
    """Muon takes the matrices that map states to states, and leaves the rest to Adam."""
    if recipe.optimiser == "adam":
        return [adam(model.parameters(), recipe.weight_decay)]
    matrices, rest = list[Tensor](), list[Tensor]()
    for name, parameter in model.named_parameters():
        is_map = parameter.ndim == 2 and min(parameter.shape) > 1 and not name.endswith("table")
        (matrices if is_map else rest).append(parameter)
    return [adam(rest, recipe.weight_decay), Muon(matrices, recipe.weight_decay)]


def update(optimisers: Iterable[Optimizer], rate: float) -> None:
    """Apply the gradients at `rate`, and clear them."""
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            group["lr"] = rate
        optimiser.step()
        optimiser.zero_grad()


def learning_rate(recipe: Recipe, d_model: int, step: int, spent: float) -> float:
    """The rate of update `step`, counted from 1, which starts with `spent` of the budget used."""
    peak: float = recipe.peak_rate or (d_model * recipe.warmup) ** -0.5
    rise = step / recipe.warmup
    if recipe.schedule == "paper":
        return peak * min(rise, float(rise**-0.5))
    return peak * min(max(rise, spent / _RISE), 1, (1 - spent) / (1 - _RISE))


def average(checkpoints: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The mean of each parameter, summed in float64, reading one checkpoint at a time."""
    totals: dict[str, Tensor] = {}
    count, checkpoint = 0, dict[str, Tensor]()
    for count, checkpoint in enumerate(map(dict, checkpoints), 1):  # noqa: B007
        for name, tensor in checkpoint.items():
            totals[name] = totals.get(name, 0) + tensor.double()
    return {name: (totals[name] / count).to(tensor.dtype) for name, tensor in checkpoint.items()}
