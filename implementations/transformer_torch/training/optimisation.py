"""The optimiser, the learning rate and checkpoint averaging (sections 5.3 and 6.1)."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from transformer_torch.recipe import Recipe

_RISE = 0.25
"""The share of a budget by which the linear schedule has peaked, and from which it falls."""


def make_optimiser(parameters: Iterable[Tensor], decay: float = 0.0) -> torch.optim.AdamW:
    """Without decay, this is Adam."""
    return torch.optim.AdamW(
        parameters, betas=(0.9, 0.98), eps=1e-9, weight_decay=decay, fused=True
    )


def update(optimiser: torch.optim.Optimizer, rate: float) -> None:
    """Apply the gradients at `rate`, and clear them."""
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
