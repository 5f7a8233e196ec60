"""The ways to build a whole model: its author's values made small, and guesses for the rest."""

from __future__ import annotations

import ast
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from inspect import Parameter
from typing import Any, Literal

from torch import nn

from transformer_conformance.assembling import stated
from transformer_conformance.assembling.scale import SCALES, Scale, role_of
from transformer_conformance.binding import hints
from transformer_conformance.binding.hints import Fixed
from transformer_conformance.binding.pins import Pin
from transformer_conformance.binding.recipe import (
    Built,
    Recipe,
    Subject,
    Value,
    config_class_given,
    constructor_parameters,
    parameters_of,
    recipes,
)
from transformer_conformance.binding.sizes import ABSENT, Sizes
from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.discovery.effects import first_effect
from transformer_conformance.discovery.kinds import words
from transformer_conformance.records.exceptions import Raised, Unverifiable
from transformer_spec import Config

_MOST_RECIPES = 6
"""At each scale."""
_PICTURES = {r"(image|img) (size|width|height)": 48, r"patch (size|width|height)": 8}
_HARMLESS = r".*(bias|affine).*"
"""A flag that selects only a variant."""

_RATE = 0.1

Change = Literal["", "other guesses", "no dropout"]
"""How a second instance differs from the one that is observed."""


@dataclass
class Plan:
    """What all the constructors of one model share."""

    own: Mapping[str, Any]
    """The author's values, by name."""
    computed: set[str]
    scale: Scale
    change: Change = ""
    guesses: list[str] = field(default_factory=list)
    """The names whose values came from nowhere in the code."""

    supplied: dict[str, Any] = field(default_factory=dict)
    """The globals and the attributes of a configuration that the code read, and the suite set."""
    takes_dropout: bool = False

    @property
    def config(self) -> Config:
        return replace(self.scale.config, dropout=0.0 if self.change == "no dropout" else _RATE)

    def value(self, name: str, own: Any) -> Any:
        """What stands for one of the author's values. A rate of 0 would hide dropout's faults."""
        if "drop" not in name.lower() or type(own) not in (int, float) or not 0 <= own < 1:
            return self.scale(name, own)
        self.takes_dropout = True
        is_plain = role_of(name) == "dropout"
        return 0.0 if self.change == "no dropout" else own or _RATE * is_plain

    def guess(self, name: str, value: Any) -> Any:
        if isinstance(value, bool) and not hints.matches(_HARMLESS, name):
            self.guesses += [name] * (name not in self.guesses)
            return value != (self.change == "other guesses")
        return value


class _Sizes(Sizes):
    """For globals and the attributes of a configuration, the author's values come first."""

    plan: Plan

    def role_of(self, name: str) -> str | Fixed | None:
        role = super().role_of(name)
        if name in self._pinned or role == "device":
            return role
        if name in self.plan.own:
            return Fixed(self.plan.value(name, self.plan.own[name]))
        return None if name in self.plan.computed else role

    def replacement(self, name: str, own: Callable[[], Any]) -> Any:
        return self._noted(name, super().replacement(name, own), ABSENT)

    def setting(self, name: str, own: Any) -> Any:
        return self._noted(name, self._setting(name, own), own)

    def _noted(self, name: str, value: Any, own: Any) -> Any:
        if isinstance(value, int | float) and value not in (own, self.plan.own.get(name)):
            self.plan.supplied[name] = value
        return value

    def _setting(self, name: str, own: Any) -> Any:
        if name in self._pinned or role_of(name) == "device":
            return super().setting(name, own)
        if own is not ABSENT:
            return self.plan.value(name, own)
        value = super().setting(name, own)
        return value if name in self.plan.own else self.plan.guess(name, value)


@dataclass(frozen=True)
class Model(Subject):
    """A class or a function that makes a whole model. `configs` are all the target's classes."""

    plan: Plan = field(kw_only=True)

    def sizes(self, config: Config, taken: set[str], extra: Mapping[str, Any]) -> Sizes:
        device, config = self.library.device, self.plan.config
        sizes = _Sizes(config, self.kind, device, self.pinned, taken, extra)
        sizes.plan = self.plan
        return sizes

    def parameters(self) -> list[Parameter]:
        return constructor_parameters(self.load(self.sizes(self.plan.config, set(), {})))

    def options(self, parameter: Parameter) -> list[Value] | None:
        name, default, plan = parameter.name, parameter.default, self.plan
        if name in self.pinned:
            return [self.pinned[name]]
        if role_of(name) == "device":
            return ["device"]
        is_plain = isinstance(default, int | float | str)
        if not is_plain and (found := self._configuration(parameter)):
            return found
        if default is not Parameter.empty:
            small = plan.value(name, default)
            return None if small is default or (is_plain and small == default) else [Fixed(small)]
        if name in plan.own and role_of(name):
            return [Fixed(plan.value(name, plan.own[name]))]
        if part := self._class_of(parameter, [d for d in self.configs if d.is_module]):
            return [*itertools.islice(recipes(self.of(part)), 2)]
        if name in plan.own:
            return [Fixed(plan.own[name])]
        return self._without_a_value(parameter)

    def of(self, other: Definition) -> Model:
        """For one of its ready-made arguments."""
        return replace(self, definition=other, pin=Pin(arguments=self.pin.arguments))

    def configurations(self) -> Iterator[Definition]:
        """The classes of its arguments that hold settings."""
        return filter(None, map(self._configuration_class, self.parameters()))

    def _configuration(self, parameter: Parameter) -> list[Value]:
        found = self._configuration_class(parameter)
        own = self.of(found) if found else None
        if own and own.parameters():
            return [*itertools.islice(recipes(own), 3)]
        is_needed = parameter.default is Parameter.empty
        takes_one = hints.matches(hints.CONFIG, parameter.name) or own
        reads_many = len(stated.fields_read(self.definition, parameter.name)) > 2
        return ["config"] if is_needed and (takes_one or reads_many) else []

    def _configuration_class(self, parameter: Parameter) -> Definition | None:
        """The one that it is annotated with, or else that has the fields which the code reads."""
        plain = [d for d in self.configs if not d.is_module and d is not self.definition]
        read = stated.fields_read(self.definition, parameter.name)
        having = [d for d in plain if 2 * len(read & d.mentions) > len(read) > 1]
        if found := self._class_of(parameter, plain) or self.nearest(having):
            return found
        if not hints.matches(hints.CONFIG, parameter.name):
            return None
        if installed := config_class_given(self.definition):
            return replace(self.definition, name=installed.__name__, load=lambda: installed)
        return None if read else self.nearest([d for d in plain if d.is_configuration])

    def _class_of(self, parameter: Parameter, among: Sequence[Definition]) -> Definition | None:
        """By its annotation, or by its name, as `encoder` stands for the class `Encoder`."""
        annotation = getattr(parameter.annotation, "__name__", str(parameter.annotation))
        names = {*re.findall(r"\w+", annotation), type(parameter.default).__name__}
        spoken = [words(parameter.name), f"transformer {words(parameter.name)}"]
        by_name = [d for d in self.definition.direct_uses if words(d.name) in spoken]
        by_name = [] if role_of(parameter.name) else by_name
        fitting = (d for d in among if d.name in names or d in by_name)
        return self.nearest([d for d in fitting if self.definition not in (d, *d.uses)])

    def _without_a_value(self, parameter: Parameter) -> list[Value]:
        name, plan = parameter.name, self.plan
        for pattern, size in _PICTURES.items():
            if hints.matches(pattern, name):
                return [Fixed(size)]
        found = hints.setting_roles(parameter, self.kind) or []
        if parameter.annotation in (int, "int"):
            found = [role for role in found if role != Fixed(None)]
        if found:
            return [Fixed(plan.guess(name, x.value)) if isinstance(x, Fixed) else x for x in found]
        plan.guesses += [name] * (name not in plan.guesses)
        width, heads = plan.config.d_model, plan.config.heads
        sizes = (width * 3 // 2, heads * 2) if plan.change == "other guesses" else (width, heads)
        return [*map(Fixed, sizes), Fixed(None)]


def plans(subject: Subject, change: Change = "") -> Iterator[Model]:
    definition = subject.definition
    own, computed = stated.literal_globals(definition), stated.computed_globals(definition)
    as_written = Model(**vars(subject), plan=Plan(dict(own), computed, Scale(own)))
    parameters = as_written.parameters()
    settings: dict[str, Any] = {}
    for parameter in (p for p in parameters if p.default is p.empty):
        fields = stated.fields_read(definition, parameter.name)
        own |= stated.dictionary_with(fields, definition)
    for configuration in as_written.configurations():
        fields_of_it = as_written.of(configuration).parameters()
        settings |= _defaults(fields_of_it)
        own |= stated.given_by_callers(configuration, [p.name for p in fields_of_it])
        own |= {} if fields_of_it else stated.class_attributes(configuration)
    own |= stated.given_by_callers(definition, [p.name for p in parameters])
    # The scale goes by the values that the model will really get, so defaults come first.
    defaults = settings | _defaults(parameters)
    read = {name: value for name, value in own.items() if name not in defaults}
    mentioned = definition.all_mentions | set(re.findall(r"\w+", definition.code))
    sizes = defaults | {name: value for name, value in read.items() if name in mentioned}
    for scale in SCALES:
        yield replace(as_written, plan=Plan(own, computed, scale(sizes), change))


def _defaults(parameters: Sequence[Parameter]) -> dict[str, Any]:
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def builds(subject: Subject, errors: list[str], change: Change = "") -> Iterator[Built]:
    """Adds to `errors` why any other did not go through."""
    seen = set()
    for model in plans(subject, change):
        for recipe in itertools.islice(recipes(model), _MOST_RECIPES):
            try:
                built = recipe.build(model.plan.config)
            except Raised as error:
                errors.append(f"{spelled(recipe)} {error.message} ({error.detail})")
                continue
            if not isinstance(built.module, nn.Module):
                raise Unverifiable("it gives no PyTorch module")
            model.plan.takes_dropout |= "dropout" in recipe.taken
            built.module.to(subject.library.device)
            shapes = tuple(
                x.shape for x in built.module.parameters() if not nn.parameter.is_lazy(x)
            )
            if (spelled(recipe), shapes) not in seen:
                seen.add((spelled(recipe), shapes))
                yield built


def spelled(recipe: Recipe) -> str:
    """As Python, with the value of each argument."""
    sizes = recipe.subject.sizes(Config(), set(), {})

    def one(value: Value) -> str:
        if isinstance(value, Recipe):
            return spelled(value)
        own = sizes[value] if value != "config" else None
        return (
            repr(own) if value != "config" and isinstance(own, int | float | str | None) else "..."
        )

    given = (f"{name}={one(value)}" for name, value in recipe.arguments.items())
    return f"{recipe.subject.definition.name}({', '.join(given)})"


def preparations(built: Built) -> Iterator[str]:
    """Calls each method that takes only sizes and sets up the model, as `setup_caches` does."""
    definition, sizes = built.recipe.subject.definition, built.sizes
    for node in definition.node.body if definition.node and definition.is_class else ():
        if (
            not isinstance(node, ast.FunctionDef)
            or node.name.startswith("_")
            or node.decorator_list
        ):
            continue
        inner = list(ast.walk(node))
        sets = any(isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store) for n in inner)
        gives = any(isinstance(n, ast.Return) and n.value for n in inner)
        if gives or not sets or first_effect(replace(definition, node=node), sizes.replaces):
            continue
        method = getattr(built.module, node.name)
        required = [p.name for p in parameters_of(method) if p.default is p.empty]
        roles = {n: "one" if "batch" in n else role_of(n) for n in required}
        if inspect.ismethod(method) and all(roles.values()):
            with suppress(Raised):
                replace(built, function=method).call(roles, {})
                given = ", ".join(f"{name}={sizes[role]}" for name, role in roles.items())
                yield f"{node.name}({given})"
