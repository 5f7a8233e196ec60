"""A copy of the reference in which some functions are replaced.

Variants and the error budget both work this way, so the paper's functions need no flags and the
modules themselves are never changed.
"""

import difflib
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType
from typing import Any

from transformer_reference import (
    alignment,
    attention,
    bleu,
    blocks,
    cells,
    decoding,
    embeddings,
    experts,
    extras,
    gradients,
    latent,
    layers,
    model,
    modern,
    optimising,
    positions,
    recurrent,
    sampling,
    training,
    weights,
)

Function = Callable[..., Any]
Replacement = tuple[str, Function | float]
"""A function's name, and its stand-in, called as `(reference, replaced function, *arguments)`.

Or a constant's name, and its new value.
"""

MODULES = (
    weights,
    attention,
    layers,
    embeddings,
    model,
    training,
    decoding,
    bleu,
    gradients,
    cells,
    alignment,
    recurrent,
    extras,
    positions,
    blocks,
    modern,
    latent,
    experts,
    sampling,
    optimising,
)

_NAMES = {name: value for module in MODULES for name, value in vars(module).items()}
_FUNCTIONS = {
    name: value
    for name, value in _NAMES.items()
    if inspect.isfunction(value) and value.__module__.startswith("transformer_reference.")
}
_REPLACEABLE = {*_FUNCTIONS, *(name for name in _NAMES if name.isupper())}


class Reference:
    """Has every function of the reference. A later replacement wraps an earlier one."""

    def __init__(self, replacements: Iterable[Replacement] = ()) -> None:
        self.replacements = tuple(replacements)
        # The copies share one dictionary of globals, so a replacement reaches every caller.
        names = dict(_NAMES)
        for name, value in _FUNCTIONS.items():
            names[name] = FunctionType(value.__code__, names, name, value.__defaults__)
            names[name].__kwdefaults__ = value.__kwdefaults__
            names[name].__annotations__ = value.__annotations__
        for name, stand_in in self.replacements:
            if name not in _REPLACEABLE:
                close = difflib.get_close_matches(name, _REPLACEABLE, n=1)
                hint = f"; did you mean {close[0]!r}?" if close else ""
                raise ValueError(f"the reference has no function or constant {name!r}{hint}")
            names[name] = partial(stand_in, self, names[name]) if callable(stand_in) else stand_in
        self._names = names

    def __getattr__(self, name: str) -> Function:
        try:
            function: Function = self._names[name]
        except KeyError:
            raise AttributeError(f"the reference has no function {name!r}") from None
        return function

    def replacing(self, replacements: Iterable[Replacement]) -> "Reference":
        return Reference((*self.replacements, *replacements))
