"""The optimiser, the learning rate and checkpoint averaging (sections 5.3 and 6.1)."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from transformer_torch.architectures import Model
from transformer_torch.recipe import Recipe, peak_rate
from transformer_torch.recurrent import general_score_scale
from transformer_torch.training.muon import Muon

_RISE = 0.25
"""The share of a budget by which the linear schedule has peaked, and from which it falls."""


def adam(parameters: Iterable[Tensor], decay: float = 0.0) -> Optimizer:
    """Without decay, this is the paper's."""
    return torch.optim.AdamW(
        parameters, betas=(0.9, 0.98), eps=1e-9, weight_decay=decay, fused=True
    )


def make_optimisers(model: Model, recipe: Recipe) -> list[Optimizer]:
    """Muon takes the matrices that map states to states, and leaves the rest to Adam."""
    config, groups = model.config, defaultdict(list)
    for name, parameter in model.named_parameters():
        is_map = parameter.ndim == 2 and min(parameter.shape) > 1 and not name.endswith("table")
        is_slow = name == "attention.w_k" and config.of_attention().score == "general"
        groups[is_map and recipe.optimiser == "muon", is_slow].append(parameter)
    optimisers = []
    for (by_muon, is_slow), parameters in groups.items():
        optimisers.append((Muon if by_muon else adam)(parameters, recipe.weight_decay))
        for group in optimisers[-1].param_groups:
            group["share"] = general_score_scale(config) if is_slow else 1.0
    return optimisers


def update(optimisers: Iterable[Optimizer], rate: float) -> None:
    """Apply the gradients at `rate`, and clear them."""
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            group["lr"] = rate * group.get("share", 1.0)
        optimiser.step()
        optimiser.zero_grad()


def learning_rate(recipe: Recipe, d_model: int, step: int, spent: float) -> float:
    """The rate of update `step`, counted from 1, which starts with `spent` of the budget used."""
    peak = peak_rate(recipe, d_model)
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
