"""How to build a definition at any size."""

from __future__ import annotations

import ast
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from inspect import Parameter
from typing import Any

from transformer_conformance.binding import hints
from transformer_conformance.binding.arrangement import Arrangement
from transformer_conformance.binding.hints import Fixed
from transformer_conformance.binding.pins import Pin
from transformer_conformance.binding.sizes import Options, Sizes
from transformer_conformance.discovery.definitions import READY_MADE, Definition
from transformer_conformance.discovery.kinds import words
from transformer_conformance.discovery.missing import Missing
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.libraries.base import Library
from transformer_conformance.records.exceptions import Raised, Unverifiable
from transformer_spec import Config

PROBE = Config(
    layers=1, d_model=20, d_ff=28, heads=5, d_k=4, d_v=4, vocab_size=23, max_length=37, dropout=0.0
)
"""No two sizes are alike, so that a shape shows what each axis is."""

_MOST_ASSIGNMENTS = 60
_ASSEMBLED = r"encoder|decoder|generator|projection layer|(src|tgt|trg) embed"
_CLASS = r".* (cls|class)"
_PARTS = {
    "multi_head_attention": r".*\b(attention|attn|att|mha)( (block|layer|module))?",
    "feed_forward": r".*(feed ?forward|\bffn?|\bmlp|\w+ ?wise)( (block|layer|net\w*))?",
    "layer_norm": r"(layer ?)?norm",
}


@dataclass(frozen=True)
class Subject:
    """A definition that is being bound, and all that may help."""

    definition: Definition
    kind: str
    library: Library
    pin: Pin
    parts: Callable[[], Mapping[str, Sequence[Recipe]]] = dict
    """The bound definitions beside it, by component, for arguments that take a ready one."""
    configs: Sequence[Definition] = ()
    """The target's configuration classes."""
    users: Sequence[Definition] = ()
    """The target's definitions that are built from it."""
    neighbours: Sequence[Definition] = ()
    """The other definitions of its file."""
    held: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The only sizes of some axes."""
    arrangements: dict[tuple[str, ...], Arrangement] = field(default_factory=dict)
    """Those of the target that are certain so far, by the names of attention's own parameters."""
    presumed: bool = False
    """Whether only its name or its code, and not its behaviour, suggests its kind."""
    beyond: str = ""
    """A part of it that the paper's components have no place for."""

    @property
    def pinned(self) -> Mapping[str, str | Fixed]:
        return self.pin.arguments

    def sizes(self, config: Config, taken: set[str], extra: Mapping[str, Any]) -> Sizes:
        return Sizes(config, self.kind, self.library.device, self.pinned, taken, extra)

    def load(self, sizes: Sizes) -> Any:
        with self.definition.project.using(sizes), target_code():
            loaded = self.definition.load()
        if isinstance(loaded, Missing):
            raise Unverifiable(loaded.reason)
        return loaded

    def finished(self, binding: Any) -> Any:
        """Its `Binding`, with whatever only this sort of subject can add."""
        return binding

    def nearest(self, others: Sequence[Definition]) -> Definition | None:
        return min(others, key=_distance(self.definition), default=None)

    def options(self, parameter: Parameter) -> list[Value] | None:
        """What to try for an argument that is no array. None leaves it; empty is unknown."""
        if parameter.name in self.pinned:
            return [self.pinned[parameter.name]]
        own = self.definition.options.get(parameter.name)
        if isinstance(own, bool | str) or inspect.isroutine(own):
            return [Fixed(own)]
        if (
            parameter.default is Parameter.empty
            and self.kind == "transformer"
            and hints.matches(_ASSEMBLED, parameter.name)
        ):
            return self._stack(parameter.name)
        if parameter.default is Parameter.empty and (part := self._part(parameter)):
            if hints.matches(_CLASS, parameter.name):
                return [Fixed(part.subject.load(self.sizes(PROBE, set(), {})))]
            return [part, *(hints.setting_roles(parameter, self.kind) or ())]
        found = hints.setting_roles(parameter, self.kind)
        return None if found is None else [*found]

    def _stack(self, name: str) -> list[Value]:
        for definition in self.definition.direct_uses:
            if name in READY_MADE and words(definition.name).removeprefix("transformer ") == name:
                found = recipes(replace(self, definition=definition, pin=Pin()))
                if own := list(itertools.islice(filter(_builds, found), 2)):
                    return [*own]
        raise Unverifiable(
            f"its caller builds its {name}; add a function such as "
            "make_model(vocab_size, d_model, heads, layers) that returns the whole model"
        )

    def _part(self, parameter: Parameter) -> Recipe | None:
        stated = str(getattr(parameter.annotation, "__name__", parameter.annotation))
        may_be_one = any(other.name == stated for other in self.definition.direct_uses) or any(
            hints.matches(f"({part})( cls| class)?", parameter.name) for part in _PARTS.values()
        )
        for component, recipes in self.parts().items() if may_be_one else ():
            named = [recipe for recipe in recipes if recipe.subject.definition.name == stated]
            hinted = (
                hints.matches(f"({_PARTS.get(component)})( cls| class)?", parameter.name)
                and stated != "int"
            )
            if named or hinted:
                near = _distance(self.definition)
                return min(named or recipes, key=lambda recipe: near(recipe.subject.definition))
        return None


@dataclass(eq=False)
class Recipe:
    subject: Subject
    arguments: Mapping[str, Value]
    """The constructor's. A plain function has none."""
    guessed: tuple[str, ...] = ()
    """The arguments whose names said nothing."""
    taken: set[str] = field(default_factory=set)
    """The roles that the code has asked for."""

    def build(self, config: Config, **extra: Any) -> Built:
        subject = self.subject
        sizes = subject.sizes(config, self.taken, extra)
        built = Built(self, sizes, None, subject.load(sizes))
        if subject.definition.is_class or subject.kind == "transformer":
            with subject.library.constructing():
                built.module = subject.library.adopt(built.call(self.arguments, {}))
            plain = subject.library.name != "torch" and not callable(built.module)
            built.function = getattr(built.module, "forward", None) if plain else built.module
        return built

    def __str__(self) -> str:
        return f"{self.subject.definition.name}({describe(self.arguments)})"


Value = str | Fixed | Recipe


@dataclass
class Built:
    recipe: Recipe
    sizes: Sizes
    module: Any
    function: Any
    silenced: set[str] = field(default_factory=set)
    """The parameters that are held at zero, where they are as if absent."""

    @property
    def library(self) -> Library:
        return self.recipe.subject.library

    def parameters(self) -> list[Parameter]:
        """Those of its call."""
        if not callable(self.function):
            raise Unverifiable("it has no forward method, and cannot be called; write an adapter")
        return parameters_of(getattr(self.function, "forward", self.function))

    def call(self, roles: Mapping[str, Value], given: Mapping[str, Any]) -> Any:
        """`given` holds values by the argument's name. The other `roles` are settings."""
        with self.recipe.subject.definition.project.using(self.sizes), target_code():
            values = {n: given[n] if n in given else self._value(r) for n, r in roles.items()}
            return self.function(**values)

    def _value(self, role: Value) -> Any:
        if isinstance(role, Recipe):
            module = role.build(self.sizes.config).module
            self.recipe.taken |= role.taken
            return module
        return Options(self.sizes, self._own_config) if role == "config" else self.sizes[role]

    def _own_config(self) -> Any:
        subject = self.recipe.subject
        for name, value in subject.definition.options.items():
            if hints.matches(hints.CONFIG, name) and name[0] != "_":
                return value  # That of a live instance.
        own = [c for c in subject.configs if c.is_configuration]
        mentioned = [c for c in own if c.name in subject.definition.mentions]
        try:
            if installed := config_class_given(subject.definition):
                return installed()
            if not (nearest := subject.nearest(mentioned or own)):
                return None
            recipe = next(recipes(Subject(nearest, "transformer", subject.library, subject.pin)))
            with suppress(Raised):
                return recipe.build(self.sizes.config).module
            return recipe.build(PROBE).module  # It refuses these sizes, and has the other settings.
        except Exception:  # Its sizes are all that most code reads from it.
            return None


def config_class_given(definition: Definition) -> type | None:
    """The configuration of an installed package that the code names for it."""
    source = definition.source
    if not (source and definition.node):
        return None
    named = [n.annotation for n in definition.nodes if isinstance(n, ast.arg)]
    for call in source.calls[definition.name]:
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        named += [value.func for value in given if isinstance(value, ast.Call)]
    for name in (node.id for node in named if isinstance(node, ast.Name)):
        is_installed = source.package_of(name) and not source.definition(name)
        if (
            name.endswith("Config")
            and is_installed
            and inspect.isclass(found := source.lookup(name))
        ):
            return found
    return None


def parameters_of(function: Any) -> list[Parameter]:
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError) as error:
        raise Unverifiable("its signature cannot be read; write an adapter") from error
    return [p for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def constructor_parameters(constructor: Any) -> list[Parameter]:
    own = parameters_of(constructor)
    if not own and inspect.isclass(constructor):  # A metaclass, such as Flax's, may hide them.
        return parameters_of(constructor.__init__)[1:]
    return own


def assignments(
    subject: Subject, parameters: Sequence[Parameter]
) -> Iterator[tuple[dict[str, Value], tuple[str, ...]]]:
    """Roles for settings, those that cover the most sizes first, and which were mere guesses."""
    options = {p.name: found for p in parameters if (found := subject.options(p)) is not None}
    guessed = tuple(name for name, found in options.items() if not found)
    lists = [found or hints.guesses(subject.kind) for found in options.values()]
    product = itertools.islice(itertools.product(*lists), 50 * _MOST_ASSIGNMENTS)
    ranked = sorted(product, key=lambda values: -len({v for v in values if _is_size(v)}))
    for values in ranked[:_MOST_ASSIGNMENTS]:
        yield dict(zip(options, values, strict=True)), guessed


def recipes(subject: Subject, **extra: Any) -> Iterator[Recipe]:
    if not (subject.definition.is_class or subject.kind == "transformer"):
        yield Recipe(subject, {})
        return
    constructor = subject.load(subject.sizes(PROBE, set(), extra))
    for arguments, guessed in assignments(subject, constructor_parameters(constructor)):
        yield Recipe(subject, arguments, guessed)


def describe(roles: Mapping[str, Value]) -> str:
    def one(name: str, role: Value) -> str:
        text = repr(role.value) if isinstance(role, Fixed) else str(role)
        text = getattr(role.value, "__name__", text) if isinstance(role, Fixed) else text
        text = role.subject.definition.name if isinstance(role, Recipe) else text
        return name if words(text) == words(name) else f"{name}={text}"

    return ", ".join(one(name, role) for name, role in roles.items())


def _builds(recipe: Recipe) -> bool:
    with suppress(Raised):
        return not recipe.guessed and bool(recipe.build(PROBE))
    return False


def _is_size(value: Value) -> bool:
    return value in ("d_model", "d_ff", "heads", "layers", "vocab_size", "max_length")


def _distance(start: Definition) -> Callable[[Definition], tuple[bool, int]]:
    """Those that it uses come first, then those whose paths are most alike."""

    def distance(other: Definition) -> tuple[bool, int]:
        pairs = zip(start.label, other.label, strict=False)
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1] != ":", pairs)
        return other not in start.uses, -len(list(shared))

    return distance
