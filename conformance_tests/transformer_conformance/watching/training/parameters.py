"""Whether each trainable parameter learns, and whether tied ones stay tied."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from transformer_conformance.reporting.results import Unjudged
from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.training.schedule import instances
from transformer_conformance.watching.training.updates import Updates


def _listed(parameters: Sequence[Tensor], names: dict[int, str]) -> str:
    known = [names.get(id(p), f"one of shape {tuple(p.shape)}") for p in parameters]
    return ", ".join(known[:3]) + (f" and {len(known) - 3} more" if len(known) > 3 else "")


def names_in(models: Iterable[nn.Module]) -> dict[int, str]:
    return {id(p): name for model in models for name, p in model.named_parameters()}


def _owned(optimisers: Iterable[Optimizer], among: list[Tensor]) -> set[int]:
    groups = (group for one in optimisers for group in getattr(one, "param_groups", ()))
    return {id(p) for group in groups for p in group["params"]} & set(map(id, among))


def judge_learning(
    ledger: Ledger, models: list[nn.Module], feeding: list[Tensor], updates: Updates
) -> None:
    """`feeding` are the parameters whose values went into the logits that were trained."""
    names = names_in(models)
    trainable: list[Tensor] = [
        p for p in feeding if p.requires_grad and isinstance(p, nn.Parameter)
    ]
    owned = _owned(updates.optimisers, trainable)
    if len(owned) < len(trainable):  # One may step seldom, as a GAN's generator does.
        owned = _owned(instances(Optimizer), trainable)
    cut = [p for p in trainable if id(p) not in updates.with_gradient]
    if cut := [p for p in cut if id(p) in owned or not owned]:
        message = f"the logits depend on {_listed(cut, names)}, but no gradient reaches them"
        if updates.with_gradient:
            ledger.differs("UPD-1", "gradient-cut", message)
    elif trainable:
        ledger.holds("UPD-1")
    learning = [p for p in trainable if id(p) in updates.with_gradient]
    left = [p for p in learning if id(p) not in owned and id(p) not in updates.changed]
    if updates.count and not owned:  # By hand, a small step can be lost to rounding.
        left = [p for p in left if id(p) not in names]
    if updates.count and left:
        message = f"a gradient reaches {_listed(left, names)}, but no update does"
        if models and any(id(p) not in names for p in left):
            ledger.fails("UPD-2", "parameter-unregistered", message)
        else:
            ledger.differs("UPD-2", "parameter-left-out", message)
    elif updates.count and learning:
        ledger.holds("UPD-2")
    busy = updates.with_gradient | set(map(id, feeding))
    idle = [p for m in models for p in m.parameters() if p.requires_grad and id(p) not in busy]
    if idle and feeding:
        reason = "trainable, and the loss did not depend on it"
        ledger.unjudged.append(Unjudged(name=_listed(idle, names), kind="parameter", reason=reason))


def judge_tying(ledger: Ledger, table: Tensor, head_weights: list[Tensor]) -> None:
    if not table.requires_grad or table.min() == table.max():
        return
    for weight in head_weights:
        if weight.data_ptr() == table.data_ptr():
            ledger.holds("UPD-7")
            ledger.state("update", "tying", "the head is the embedding")
        elif weight.ndim == 2 and (torch.equal(weight, table) or torch.equal(weight.T, table)):
            message = "the head starts as a copy of the embedding, and is trained apart from it"
            ledger.differs("UPD-7", "tying-lost", message)
