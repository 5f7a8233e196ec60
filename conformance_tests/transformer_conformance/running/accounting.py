"""What no check reached: the target's code, by what was executed, and what the user declared."""

import ast
from collections.abc import Collection, Iterator, Sequence

from transformer_conformance.binding.binder import Binder
from transformer_conformance.binding.pins import SKIP
from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.discovery.execution import Event, event, has_run, was_run
from transformer_conformance.discovery.statements import (
    Defined,
    is_module,
    members_of,
    methods_of,
)
from transformer_conformance.reporting.results import Unjudged
from transformer_conformance.running.targets import Target

_NEVER_RUN = "no check ran it"
_WAYS_ON = (
    "call verify(model, example=...) on a model that runs it, write an adapter, or leave it out "
    'with component = "none" under [tool.tspec.bind]'
)


def unreached(
    definitions: Sequence[Definition],
    examined: Collection[Definition],
    binder: Binder,
    events: Collection[Event],
) -> Iterator[Unjudged]:
    """Whole definitions, and the methods and arguments of the others."""
    run = [d for d in definitions if d in examined or was_run(d, events)]
    inherited = {base for definition in run for base in definition.bases}
    for definition in definitions:
        node, label = definition.node, definition.label
        if node is None:
            continue
        if definition in run or definition in inherited:
            if definition in inherited or was_run(definition, events):
                yield from _within(definition.filename, label, node, events)
        elif binder.has_parameters(definition):
            reason = f"{_reason(binder, definition)}; {_WAYS_ON}"
            yield Unjudged(name=label, kind="module", reason=reason, blocks=True)
        elif methods_of(node) or not definition.is_class:
            yield _whole(label, node, _reason(binder, definition), nested_only=True)


def left_out(target: Target, binder: Binder) -> set[Definition]:
    """Those pinned as no component, and the parts that only they use."""
    named = {name for name, pin in binder.pins.items() if pin.component == SKIP}
    pinned = {d for d in target.context if d.name in named}
    parts = {part for definition in pinned for part in definition.uses}
    kept = [d for d in target.context if d not in pinned and d not in parts]
    return pinned | (parts - {part for definition in kept for part in definition.uses})


def unused_pins(
    target: Target, binder: Binder, examined: Collection[Definition]
) -> Iterator[Unjudged]:
    names = {definition.name for definition in target.context}
    for name, pin in binder.pins.items():
        if name not in names:
            reason = "the target has no class or function of this name"
            yield Unjudged(name=name, kind="pin", reason=reason, blocks=not target.adapters)
        elif any(definition.name == name for definition in examined):
            for key in pin.unused():
                reason = "it is pinned, and the code has nothing of this name"
                yield Unjudged(name=f"{name}.{key}", kind="pin", reason=reason, blocks=True)


def _reason(binder: Binder, definition: Definition) -> str:
    entry = binder.entry(definition)
    if isinstance(entry, str):
        return entry
    return str(entry.make) if isinstance(entry.make, Exception) else _NEVER_RUN


def _whole(name: str, node: Defined, reason: str, nested_only: bool = False) -> Unjudged:
    """A module that is defined inside other code cannot be built, and may have parameters."""
    inner = [n for n in ast.walk(node) if is_module(n) and not (nested_only and n is node)]
    kind = "class" if isinstance(node, ast.ClassDef) else "function"
    if inner:
        reason = f"it holds a module that no check ran; {_WAYS_ON}"
    return Unjudged(name=name, kind=kind, reason=reason, blocks=bool(inner))


def _within(
    filename: str, name: str, node: Defined, events: Collection[Event]
) -> Iterator[Unjudged]:
    if isinstance(node, ast.FunctionDef):
        for argument, default in _switches(node):
            others = {"None", "True", "False", ""} - {default}
            if not any(event(filename, node, argument, value) in events for value in others):
                reason = "no check gave it another value than its default"
                yield Unjudged(name=f"{name}({argument})", kind="argument", reason=reason)
    for member in members_of(node):
        if has_run(filename, member, events):
            yield from _within(filename, f"{name}.{member.name}", member, events)
        elif isinstance(member, ast.FunctionDef) or methods_of(member):
            yield _whole(f"{name}.{member.name}", member, _NEVER_RUN)


def _switches(function: ast.FunctionDef) -> Iterator[tuple[str, str]]:
    """The arguments that default to None, True or False, and so may select other code."""
    own = function.args
    positional = zip(reversed([*own.posonlyargs, *own.args]), reversed(own.defaults), strict=False)
    for argument, default in (
        *reversed([*positional]),
        *zip(own.kwonlyargs, own.kw_defaults, strict=True),
    ):
        if isinstance(default, ast.Constant) and isinstance(default.value, bool | None):
            yield argument.arg, repr(default.value)
