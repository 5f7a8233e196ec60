"""Which of the target's functions ran, and with which arguments."""

import ast
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import FrameType

from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.discovery.statements import ENTRY_POINTS, Defined, methods_of
from transformer_conformance.harness import target_code

Event = tuple[str, int, str, str]
"""A function's file and first line, an argument's name, and its value if that is None, True or
False. The call itself has the empty name."""


def event(filename: str, function: ast.FunctionDef, argument: str = "", value: str = "") -> Event:
    first = min([function.lineno, *(node.lineno for node in function.decorator_list)])
    return filename, first, argument, value


def was_run(definition: Definition, events: Collection[Event]) -> bool:
    """Building a module does not count, if it has a method by which it is called."""
    if definition.node is None:
        return False
    if definition.is_class and not methods_of(definition.node):
        return any(was_run(base, events) for base in definition.bases)
    return has_run(definition.filename, definition.node, events)


def has_run(filename: str, node: Defined, events: Collection[Event]) -> bool:
    if isinstance(node, ast.FunctionDef):
        return event(filename, node) in events
    entries = [method for method in methods_of(node) if method.name in ENTRY_POINTS]
    return any(event(filename, method) in events for method in entries or methods_of(node))


@contextmanager
def recording(files: Collection[str], events: set[Event]) -> Iterator[None]:
    """Adds the calls into these files. Only the target's own code is slowed by the tracing."""
    outer = sys.gettrace()

    def note(frame: FrameType, *_: object) -> None:
        code = frame.f_code
        if code.co_filename in files:
            place, values = (code.co_filename, code.co_firstlineno), frame.f_locals
            events.add((*place, "", ""))
            for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
                value = values.get(name)
                is_switch = value is None or isinstance(value, bool)
                events.add((*place, name, repr(value) if is_switch else ""))

    def switch(entered: float, step: str) -> None:
        sys.settrace(note if entered and files else outer)

    target_code.listeners.append(switch)
    try:
        yield
    finally:
        target_code.listeners.remove(switch)
        sys.settrace(outer)
