"""The arguments of one call, as named tensors that can be replaced."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Self

from torch import Tensor, nn

from transformer_spec import InputError


@dataclass(frozen=True, eq=False)
class Call:
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    originals: dict[str, Tensor]
    """The tensors within those, each once, by the argument's name and the way to it."""
    tensors: dict[str, Tensor]
    """What stands in their places."""
    names: tuple[str, ...]
    """Of the arguments that are given."""

    @classmethod
    def of(cls, model: nn.Module, example: object) -> Self:
        """`example` is a tuple of arguments, a mapping of keywords, or one tensor."""
        if isinstance(example, cls):
            return example
        if isinstance(example, Mapping):
            return cls.given(model, (), example)
        if isinstance(example, tuple | list | Tensor):
            return cls.given(model, (example,) if isinstance(example, Tensor) else (*example,), {})
        kind = type(example).__name__
        raise InputError(f"example is a tuple of arguments or a dict of keywords, not a {kind}")

    @classmethod
    def given(
        cls, model: nn.Module, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> Self:
        declared = inspect.signature(model.forward).parameters.values()
        names = [x.name for x in declared if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        names += [f"argument {index}" for index in range(len(names), len(arguments))]
        named = {**dict(zip(names, arguments, strict=False)), **keywords}
        distinct: dict[int, tuple[str, Tensor]] = {}
        for name, value in named.items():
            for path, x in tensors_in(value, name):
                distinct.setdefault(id(x), (path, x))
        originals = dict(distinct.values())
        tensors = {name: x.detach() for name, x in originals.items()}
        return cls(arguments, dict(keywords), originals, tensors, tuple(named))

    def changed(self, tensors: Mapping[str, Tensor]) -> Self:
        return replace(self, tensors={**self.tensors, **tensors})

    def copied(self) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Tensor]]:
        """Arguments and keywords that the model may overwrite, and the tensors within them."""
        tensors = {name: x.clone() for name, x in self.tensors.items()}
        known: dict[int, Any] = {id(self.originals[name]): x for name, x in tensors.items()}
        given = (*self.arguments, *self.keywords.values())
        known |= {id(value): value for value in given if callable(value)}
        return *copy.deepcopy((self.arguments, self.keywords), known), tensors


def tensors_in(value: object, name: str = "", depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    """Within containers and the attributes of plain objects, but not within modules."""
    if isinstance(value, Tensor):
        yield name, value
    elif depth and isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, f"{name}[{key!r}]", depth - 1)
    elif depth and not callable(value) and not isinstance(value, ModuleType):
        for key, item in getattr(value, "__dict__", {}).items():
            yield from tensors_in(item, f"{name}.{key}", depth - 1)
