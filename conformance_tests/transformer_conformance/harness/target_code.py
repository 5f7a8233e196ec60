"""The boundary around the target's own code."""

import logging
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from transformer_conformance.records.exceptions import (
    Raised,
    Uninformative,
    Unverifiable,
    Violation,
)

listeners: list[Callable[[float, str], None]] = []
"""Each is told when the target's code was last entered, or 0 outside it, and the current step."""
casualties: dict[str, str] = {}
"""For each step in which an earlier process ended, how it ended."""

_steps: list[str] = []
_depth = 0


@contextmanager
def target_code(excuse: str = "") -> Iterator[None]:
    """Whatever the implementation raises is a finding about it, not an error of the suite."""
    global _depth
    _depth += 1
    _tell()
    try:
        yield
    except Raised as error:
        error.excuse = error.excuse or excuse
        raise
    except (Violation, Unverifiable, Uninformative):
        raise
    except (Exception, SystemExit) as error:
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        text = " ".join(str(error).split())[:300]
        code = frame.f_code
        where = f"raised in {Path(code.co_filename).name}, line {line}, in {code.co_qualname}"
        raise Raised(f"raises {type(error).__name__}: {text}", where, excuse=excuse) from error
    finally:
        _depth -= 1
        _tell()


def _tell() -> None:
    for listener in listeners:
        listener(time.monotonic() if _depth else 0.0, _steps[-1] if _steps else "")


@contextmanager
def step(name: str) -> Iterator[None]:
    """Names a piece of work. If an earlier process ended in it, raises that as a violation."""
    if name in casualties:
        raise Violation(casualties[name])
    _steps.append(name)
    _tell()
    try:
        yield
    finally:
        _steps.pop()
        _tell()


@contextmanager
def quiet() -> Iterator[None]:
    """Silences warnings and logs: hard inputs make correct code warn, and that is no failure."""
    before = logging.root.manager.disable
    logging.disable()  # Some libraries log a traceback for each error, beside raising it.
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            yield
    finally:
        logging.disable(before)
