"""`watch(function)`."""

from collections.abc import Callable
from traceback import format_exception_only
from typing import Any

from transformer_conformance.reporting.report import Report
from transformer_conformance.watching.report import make_report, read_settings
from transformer_conformance.watching.watcher import Watcher
from transformer_spec import InputError


def watch(function: Callable[[], object], **settings: Any) -> Report:
    """Runs `function` to its end, and judges what it does with a PyTorch model.

    `settings` are `expect`, `strict` and `known`, as for `verify`.
    """
    if not callable(function):
        raise InputError(f"watch takes a function of no arguments, not {type(function).__name__}")
    parsed, meant = read_settings(settings)
    watcher, error = Watcher(parsed), ""
    with watcher.watching():
        try:
            function()
        except Exception as raised:
            error = f"it raises {format_exception_only(raised)[-1].strip()}"
    name = getattr(function, "__name__", type(function).__name__)
    return make_report(name, [watcher.finish()], parsed, meant, error)
