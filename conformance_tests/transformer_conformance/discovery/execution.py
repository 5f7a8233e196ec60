"""Which of the target's functions ran, and with which arguments."""

import ast
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import FrameType

from transformer_conformance.harness import target_code

Event = tuple[str, int, str, str]
"""A function's file and first line, an argument's name, and its value if that is None, True or
False. The call itself has the empty name."""


def event(filename: str, function: ast.FunctionDef, argument: str = "", value: str = "") -> Event:
    first = min(node.lineno for node in (function, *function.decorator_list))
    return filename, first, argument, value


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
