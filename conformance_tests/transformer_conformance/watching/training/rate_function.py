"""Many scripts have no scheduler, and set the rate from a function of the step.

That function is known by its values. Only one that can do nothing but arithmetic is ever called.
"""

import dis
import inspect
import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from types import CodeType, FunctionType

from transformer_conformance.watching.recording.calls import frames

RateFunction = Callable[[int], float]
_BUILT_INS = (min, max, abs, float, int, round, pow)
_EFFECTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR", "DELETE", "IMPORT")


def arithmetic_functions() -> list[RateFunction]:
    """Those that the running code refers to."""
    values = [
        scope.get(name)
        for frame in frames()
        for scope in (frame.f_globals, frame.f_locals)
        for name in (*frame.f_code.co_names, *frame.f_code.co_varnames)
    ]
    functions = {value: None for value in values if isinstance(value, FunctionType)}
    return [function for function in functions if _is_arithmetic(function)]


def _is_arithmetic(function: FunctionType) -> bool:
    code = function.__code__
    if not code.co_argcount or any(isinstance(value, CodeType) for value in code.co_consts):
        return False
    operations = [instruction.opname for instruction in dis.get_instructions(code)]
    if any(name.startswith(_EFFECTS) or "BACKWARD" in name for name in operations):
        return False
    with suppress(ValueError):  # A variable of its closure may have no value yet.
        known = inspect.getclosurevars(function)
        used = [*known.nonlocals.values(), *known.globals.values(), *known.builtins.values()]
        used += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return all(map(_is_harmless, used))
    return False


def _is_harmless(value: object) -> bool:
    is_setting = isinstance(value, int | float | Namespace)
    return is_setting or any(value is known for known in (math, *_BUILT_INS))


def rates_from(functions: list[RateFunction], seen: list[float]) -> Iterator[float] | None:
    """From the first update on, if one of the functions gives the rates that were seen."""
    if len(set(seen)) < 3:
        return None
    for function in functions:
        for first in (0, 1):
            with suppress(Exception):
                own = [float(function(first + step)) for step in range(len(seen))]
                scale = max(seen) / max(own)
                if all(math.isclose(a, scale * b) for a, b in zip(seen, own, strict=True)):
                    return (scale * float(function(step)) for step in count(first))
    return None
