"""The suite: `verify` gives a report, `conformance_tests` pytest tests, `diff` a layer."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformer_conformance.porting.live import diff
    from transformer_conformance.running.pytest_tests import conformance_tests
    from transformer_conformance.running.runner import verify
    from transformer_conformance.watching.function import watch

__all__ = ["conformance_tests", "diff", "verify", "watch"]

_HOMES = {
    "verify": "running.runner",
    "conformance_tests": "running.pytest_tests",
    "diff": "porting.live",
    "watch": "watching.function",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that `tspec --help` does not wait for NumPy and Hypothesis.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
