"""The ways to build and call a definition, where a role may go to the constructor or the call."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any

from transformer_conformance.binding import hints
from transformer_conformance.binding.attempts import Failures
from transformer_conformance.binding.recipe import (
    PROBE,
    Built,
    Recipe,
    Subject,
    Value,
    describe,
    parameters_of,
)
from transformer_conformance.records.exceptions import Raised
from transformer_spec import Config

Options = Callable[[Parameter], Sequence[Value | None]]
"""The roles to try for an argument, the likeliest first. None leaves it at its default."""
Named = Sequence[tuple[str, Sequence[Value | None]]]
"""A pattern of names, and the roles that such a name suggests."""

_MOST_WAYS, _MOST_LOOKED_AT = 48, 2000


@dataclass(frozen=True)
class Way:
    recipe: Recipe
    roles: Mapping[str, Value]
    """Those of the call."""
    method: str = ""
    """What is called, if not the definition or its instance."""

    def takes(self, role: str) -> bool:
        return role in (*self.recipe.arguments.values(), *self.roles.values())

    def build(self, config: Config = PROBE, **values: Any) -> Built:
        built = self.recipe.build(config, **values)
        return replace(built, function=getattr(built.module, self.method)) if self.method else built

    def run(self, config: Config = PROBE, **values: Any) -> Any:
        """Builds and calls it, with the value of each role."""
        return self.build(config, **values).call(self.roles, {})

    def __str__(self) -> str:
        return f"{self.method}({describe(self.roles)})"


def suggested(name: str, table: Named) -> Sequence[Value | None]:
    return next((roles for pattern, roles in table if hints.matches(pattern, name)), ())


def is_required(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty


def ways(
    failures: Failures, options: Options, values: Mapping[str, Any], method: str = ""
) -> Iterator[Way]:
    """A class is built with `values` for its roles, to see what its call takes."""
    subject = failures.subject
    loaded = subject.load(subject.sizes(PROBE, set(), values))

    def every() -> Iterator[Way]:
        for roles in _assignments(subject, parameters_of(loaded), options):
            if not subject.definition.is_class:
                yield Way(Recipe(subject, {}), roles)
                continue
            way = Way(Recipe(subject, roles), {}, method)
            try:
                built = way.build(**values)
            except (Raised, AttributeError) as error:
                failures.note(way.recipe, error)
                continue
            if callable(built.function):
                for own in _assignments(subject, built.parameters(), options):
                    yield replace(way, roles=own)

    return itertools.islice(every(), _MOST_WAYS)


def _assignments(
    subject: Subject, parameters: Sequence[Parameter], options: Options
) -> list[dict[str, Value]]:
    """No role is given twice. Those nearest to what the names suggest come first."""
    lists = [
        [subject.pinned[p.name]] if p.name in subject.pinned else options(p) for p in parameters
    ]
    ranks = itertools.product(*(range(len(roles)) for roles in lists))
    found = []
    for chosen in sorted(itertools.islice(ranks, _MOST_LOOKED_AT), key=sum):
        roles = [roles[rank] for roles, rank in zip(lists, chosen, strict=True)]
        named = [role for role in roles if isinstance(role, str)]
        if len(named) == len(set(named)):
            found.append({p.name: role for p, role in zip(parameters, roles, strict=True) if role})
    return found[:_MOST_WAYS]


def usual(subject: Subject, parameter: Parameter) -> Sequence[Value | None]:
    """For an argument that has no part in the formula, such as a device or a configuration."""
    found = subject.options(parameter) or ()
    plain = [role for role in found if role in ("config", "device") or not isinstance(role, str)]
    return plain if is_required(parameter) or plain in (["device"], ["config"]) else [None]
