"""A run in a process of its own, so that a target which crashes or hangs is only a finding."""

from __future__ import annotations

import multiprocessing
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, Self

from transformer_conformance.harness import target_code
from transformer_conformance.records.settings import Settings
from transformer_spec import InputError

if TYPE_CHECKING:
    from transformer_conformance.reporting.report import Report
    from transformer_conformance.reporting.results import ComponentReport

_POLL_SECONDS = 0.2


class Worker:
    """After each casualty a new process takes over, and is told which step to stay out of."""

    def __init__(self, target: str | None, settings: Settings) -> None:
        self._target, self._settings = target, settings
        self._done: list[ComponentReport] = []
        self._casualties: dict[str, str] = {}
        self._step = ""

    def __enter__(self) -> Self:
        self._scratch = tempfile.TemporaryDirectory(prefix="tspec-", ignore_cleanup_errors=True)
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._scratch.cleanup()

    def report(self, timeout: float, on_component: Callable[[ComponentReport], None]) -> Report:
        while True:
            match self._next(timeout):
                case "step", step:
                    self._step = step
                case "component", component:
                    self._done.append(component)
                    on_component(component)
                case "report", report:
                    return report  # type: ignore[no-any-return]
                case "error", error:
                    raise error
                case _, ending:
                    if not self._step or self._step in self._casualties:
                        raise InputError(f"cannot load {self._target}: it {ending}")
                    self._casualties[self._step] = ending
                    self._stop()
                    self._start()

    def _next(self, timeout: float) -> tuple[str, Any]:
        while not self._receiver.poll(_POLL_SECONDS):
            if (since := self._entered.value) and time.time() - since > timeout:
                return "ending", f"does not return within {timeout:g} s (see --timeout)"
        try:
            message: tuple[str, Any] = self._receiver.recv()
        except EOFError:
            self._process.join(timeout)
            if (status := self._process.exitcode) and status < 0:
                return "ending", f"crashes the process with {signal.Signals(-status).name}"
            return "ending", f"ends the process with status {status}"
        return message

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._receiver, sender = context.Pipe(duplex=False)
        self._entered, self._step = context.RawValue("d", 0.0), ""
        job = self._target, self._settings, self._done, self._casualties
        arguments = sender, self._entered, self._scratch.name, *job
        self._process = context.Process(target=_work, args=arguments)
        self._process.start()
        sender.close()

    def _stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._receiver.close()


def _work(
    sender: Connection,
    entered: Any,
    scratch: str,
    target: str | None,
    settings: Settings,
    done: list[ComponentReport],
    casualties: dict[str, str],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends it.
    from transformer_conformance.running.runner import Run

    tempfile.tempdir, told = scratch, ""

    def send(kind: str, content: object) -> None:
        sys.stdout.flush()
        sender.send((kind, content))

    def listen(since: float) -> None:
        nonlocal told
        entered.value = since
        if told != (step := target_code.steps[-1] if target_code.steps else ""):
            send("step", told := step)

    target_code.listeners.append(listen)
    target_code.casualties.update(casualties)
    try:
        send("report", Run(target, settings).report(lambda part: send("component", part), done))
    except (InputError, OSError) as error:
        send("error", error)
