"""Models whose `forward` is not the whole of them. The rest is added to the instance."""

import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from types import MethodType
from typing import Any

from torch import Tensor, nn

from transformer_conformance.binding import hints
from transformer_conformance.binding.recipe import parameters_of
from transformer_conformance.observing.calls import tensors_in
from transformer_conformance.records.exceptions import Unverifiable


def join_stages(model: nn.Module) -> str:
    """For one that has the two stacks, or `encode` and `decode`, and no `forward`."""
    if type(model).forward is not nn.Module.forward or "forward" in vars(model):
        return ""
    names = [next((n for n in (v, f"{v}r") if hasattr(model, n)), "") for v in ("encode", "decode")]
    if not all(names):
        raise Unverifiable("it has no forward method")
    stages = (getattr(model, name) for name in names)
    first, second = (parameters_of(getattr(stage, "forward", stage)) for stage in stages)
    memory = [p for p in second if hints.matches(hints.MEMORY, p.name) and "mask" not in p.name][:1]
    # Both may call their tokens `x`, and the same mask by the same name.
    spoken = {p.name: p.name for p in second if p not in memory}
    spoken |= {p.name: "target" for p in second[:1] if p.name == first[0].name}

    def both(self: nn.Module, **given: Any) -> Any:
        encode, decode = (getattr(self, name) for name in names)
        encoded = encode(**{p.name: given[p.name] for p in first if p.name in given})
        rest = {name: given[ours] for name, ours in spoken.items() if ours in given}
        return decode(**rest, **{p.name: encoded for p in memory})

    later = [p.replace(name=spoken[p.name]) for p in second if p not in memory]
    _set_forward(model, both, list({p.name: p for p in (*first, *later)}.values()))
    return " then ".join(names)


def heads_for(model: nn.Module, used: set[str], states: Tensor) -> list[str]:
    """Its children that the call left out, and that turn these states into logits."""
    words = {part.num_embeddings for part in model.modules() if isinstance(part, nn.Embedding)}
    found = []
    for name, child in model.named_children() if states.shape[-1] not in words else ():
        own = dict(child.named_parameters(name))
        is_tied = own.keys().isdisjoint(dict(model.named_parameters()))
        lookups = [part for part in child.modules() if isinstance(part, nn.Embedding)]
        shapes = [tuple(x.shape) for x in own.values()]
        projects = any((count, states.shape[-1]) in shapes for count in words)
        if projects and not lookups and (is_tied or used.isdisjoint(own)):
            found.append(name)
    return found


def add_head(model: nn.Module, name: str) -> None:
    body = model.forward.__func__  # type: ignore[attr-defined]

    def whole(self: nn.Module, **given: Any) -> Any:
        _, states = next(tensors_in(body(self, **given)))
        return self.get_submodule(name)(states)

    _set_forward(model, whole, parameters_of(model.forward))


def _set_forward(model: nn.Module, function: Callable[..., Any], own: Sequence[Parameter]) -> None:
    """As a method, so that a copy of the model calls the copy."""
    itself = Parameter("self", Parameter.POSITIONAL_ONLY)
    signature = inspect.Signature([itself, *(p.replace(kind=p.KEYWORD_ONLY) for p in own)])
    function.__signature__ = signature  # type: ignore[attr-defined]
    model.forward = MethodType(function, model)
