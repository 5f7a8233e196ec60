"""Which parts of its protocol a function implements, read from its signature."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from inspect import Parameter
from typing import Any

from transformer_conformance.records.exceptions import Unverifiable
from transformer_spec import Config
from transformer_spec.protocols import PROTOCOLS

CONFIG_FIELDS = frozenset(field.name for field in fields(Config))

_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Interface:
    positional: tuple[str, ...]
    """The protocol's names for the arguments that it takes by position."""
    keywords: frozenset[str]
    required: frozenset[str]
    """The keywords that have no default."""

    @property
    def arity(self) -> int:
        return len(self.positional)


def with_signature(function: Any, positional: Sequence[str], keywords: Iterable[str] = ()) -> Any:
    """Gives a function the signature that `read_interface` or `read_fields` should see."""
    own = [Parameter(n, Parameter.POSITIONAL_OR_KEYWORD) for n in positional]
    own += [Parameter(n, Parameter.KEYWORD_ONLY, default=None) for n in keywords]
    function.__signature__ = inspect.Signature(own)
    return function


def read_interface(component: str, call: Callable[..., Any], fewest: int | None) -> Interface:
    """`fewest` is the least arity, where the protocol allows less than its full one."""
    protocol = list(inspect.signature(PROTOCOLS[component].__call__).parameters.values())[1:]
    positional = [p.name for p in protocol if p.kind is Parameter.POSITIONAL_ONLY]
    features = [p.name for p in protocol if p.kind is Parameter.KEYWORD_ONLY]
    wanted = f"({', '.join(positional)})"
    if features:
        wanted += f" and any of {', '.join(features)}"
    try:
        own = list(inspect.signature(getattr(call, "forward", call)).parameters.values())
    except (TypeError, ValueError) as error:
        raise Unverifiable(
            f"cannot read its signature; wrap it in a function of {wanted}"
        ) from error

    arity = 0
    for parameter in own[: len(positional)]:
        if parameter.kind is Parameter.VAR_POSITIONAL:
            arity = len(positional)
        if (
            parameter.kind not in _BY_POSITION
            or parameter.name in features
            or "mask" in parameter.name
        ):
            break
        arity += 1
    leading = own[:arity] if all(p.kind in _BY_POSITION for p in own[:arity]) else []
    rest = [p for p in own if p not in leading and p.kind not in _VARIADIC]
    keywords = {p.name for p in rest if p.name in features and p.kind != Parameter.POSITIONAL_ONLY}
    required = {p.name for p in rest if p.default is Parameter.empty}
    if arity < (fewest or len(positional)) or required - keywords:
        names = ", ".join(p.name for p in own)
        raise Unverifiable(f"it takes ({names}); wrap it in a function of {wanted}")
    return Interface(tuple(positional[:arity]), frozenset(keywords), frozenset(required))


def switches_left(
    function: Callable[..., Any], by_name: Collection[str], by_position: int = 0
) -> tuple[str, ...]:
    """Its arguments that have a plain default and are never given. A module's own do not count."""
    own = [] if hasattr(function, "forward") else [*inspect.signature(function).parameters.values()]
    plain = [p for p in own[by_position:] if isinstance(p.default, int | float | None)]
    return tuple(p.name for p in plain if p.name not in by_name)


def read_fields(builder: Callable[..., Any], needed: tuple[str, ...]) -> tuple[str, ...]:
    """The names that a builder takes: `config`, or some of its fields."""
    own = inspect.signature(builder).parameters.values()
    known = CONFIG_FIELDS | {"config"}
    for p in own:
        if p.name not in known and p.default is Parameter.empty and p.kind not in _VARIADIC:
            raise Unverifiable(
                f"the adapter's function takes {p.name!r}; it should return a Block, and take "
                f"config or any of {', '.join(sorted(CONFIG_FIELDS))}"
            )
    taken = tuple(p.name for p in own if p.name in known)
    if "config" not in taken and (missing := [name for name in needed if name not in taken]):
        raise Unverifiable(f"the adapter's function must also take {', '.join(missing)}")
    return taken
