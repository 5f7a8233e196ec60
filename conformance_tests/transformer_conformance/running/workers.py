"""A run in processes of its own: on every core, and safe from what the target does to them.

Each worker loads and binds the whole target. They then take its components one at a time, and
hand each outcome to whichever worker needs it. The first worker puts the report together.
A target that crashes, hangs or fills the memory ends a worker. That is its finding, and new
workers go on from there.
"""

from __future__ import annotations

import math
import multiprocessing
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import TYPE_CHECKING, Any, Self

import psutil

from transformer_conformance.records.settings import Settings
from transformer_conformance.running.janitor import Janitor, kill_with_children
from transformer_conformance.running.worker import work
from transformer_spec import InputError

if TYPE_CHECKING:
    from transformer_conformance.reporting.report import Report
    from transformer_conformance.reporting.results import ComponentReport

_POLL_SECONDS = 0.05
_GB = 10**9
_LEAST_GB, _TIMES_LOADED = 2, 10
"""The default limit of memory grows with the loaded target, whose weights the reference copies."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    timeout: float = 30
    """Seconds for one call of the target."""
    memory: float | None = None
    """Gigabytes for one worker."""
    jobs: int | None = None
    """The most workers."""


class _Ended(Exception):
    """A worker cannot go on. The message says what the target did to it."""


class _Crowded(_Ended):
    """It might have gone on if it had been the only worker."""


class _Overfull(_Ended):
    """It is past its limit of memory."""


class _Worker:
    """The command's view of one worker process."""

    def __init__(self, janitor: Janitor, limits: Limits, writes_report: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._entered = context.RawValue("d", 0.0)
        arguments = theirs, self._entered, janitor.scratch, writes_report
        self._process = context.Process(target=work, args=arguments)
        self._process.start()
        theirs.close()
        self._system = psutil.Process(self._process.pid)
        janitor.watch(self._system)
        self._limits = limits
        self.step = ""
        self.memory_when_loaded = 0
        self.has_finished_one = False
        self.components_sent = 0
        self.request: tuple[list[int], list[int]] | None = None
        """The components that it waits for, and others that it could examine meanwhile."""

    def send(self, message: object) -> None:
        with suppress(OSError):  # If it has died, `receive` says how.
            self.connection.send(message)

    def receive(self) -> tuple[str, Any] | None:
        """Its next message, if there is one. Raises `_Ended`."""
        # Judged first, so that any message from before the judgement is read before it counts.
        ending = self._breach() if self._process.is_alive() else self._death()
        try:
            if self.connection.poll():  # On Windows it raises once the worker is gone.
                message: tuple[str, Any] = self.connection.recv()
                return message
        except (EOFError, OSError):
            ending = self._death()
        if ending:
            raise ending
        return None

    def memory(self) -> int:
        try:
            return int(self._system.memory_info().rss)
        except psutil.Error:
            return 0

    def stop(self) -> None:
        kill_with_children([self._system])
        self._process.join()
        self.connection.close()

    def _breach(self) -> _Ended | None:
        """The limits are the target's, so they hold only while its code runs."""
        if not (since := self._entered.value):
            return None
        if time.monotonic() - since > self._limits.timeout:
            return _Ended(f"does not return within {self._limits.timeout:g} s (see --timeout)")
        loaded = self.memory_when_loaded / _GB
        limit = self._limits.memory or max(_LEAST_GB, math.ceil(_TIMES_LOADED * loaded))
        if self.memory() > limit * _GB:
            return _Overfull(f"takes more than {limit:g} GB of memory (see --memory)")
        return None

    def _death(self) -> _Ended:
        self._process.join(self._limits.timeout)
        if (status := self._process.exitcode) and status < 0:
            name = signal.Signals(-status).name
            # The system sends SIGKILL when all the processes together lack memory.
            return (_Crowded if name == "SIGKILL" else _Ended)(f"crashes the process with {name}")
        return _Ended(f"ends the process with status {status}")


class Workers:
    """The workers of one run, and what they have found so far. Entering starts the first."""

    def __init__(self, target: str | None, settings: Settings, limits: Limits) -> None:
        self._target, self._settings, self._limits = target, settings, limits
        # Each worker would hold a CUDA context of its own.
        on_cpu = (settings.device or "cpu") == "cpu"
        self._jobs = limits.jobs or (None if on_cpu else 1)
        self._workers: list[_Worker] = []
        self._casualties: dict[str, str] = {}
        self._labels: list[str] = []
        self._outcomes: dict[int, object] = {}

    def __enter__(self) -> Self:
        self._janitor = Janitor()
        self._restart()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._janitor.finish()

    def report(self, on_component: Callable[[ComponentReport], None] = lambda _: None) -> Report:
        shown = 0
        while True:
            wait([worker.connection for worker in self._workers], _POLL_SECONDS)
            try:
                for worker in list(self._workers):
                    match worker.receive():
                        case "report", report:
                            return report  # type: ignore[no-any-return]
                        case "component", component:
                            worker.components_sent += 1
                            if worker.components_sent > shown:  # A new worker repeats them.
                                shown += 1
                                on_component(component)
                        case kind, content:
                            self._handle(worker, kind, content)
            except _Ended as ending:
                self._account_for(worker, ending)
                self._restart()
            self._answer_requests()

    def _restart(self) -> None:
        self._stop()
        self._taken, self._bound = set(self._outcomes), False
        self._start()

    def _stop(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    def _start(self) -> None:
        self._workers.append(_Worker(self._janitor, self._limits, not self._workers))
        self._workers[-1].send((self._target, self._settings, self._casualties))

    def _start_helpers(self, components: int, memory_each: int) -> None:
        if components < 2:
            return
        from loky import cpu_count  # It heeds a container's quota, and is slow to import.

        room = 1 + psutil.virtual_memory().available // max(_GB, 2 * memory_each)
        for _ in range(min(self._jobs or cpu_count(), components, room) - 1):
            self._start()

    def _handle(self, worker: _Worker, kind: str, content: Any) -> None:
        is_first = worker is self._workers[0]
        match kind:
            case "loaded":
                worker.memory_when_loaded = worker.memory()
                if is_first:
                    self._start_helpers(content, worker.memory_when_loaded)
            case "bound":
                # Outcomes go by their place in this list, so all workers must agree on it.
                if content != self._labels and self._bound:
                    raise _Crowded("has other components in each process")
                if content != self._labels:
                    self._labels, self._outcomes, self._taken = content, {}, set()
                self._bound = True
            case "step":
                worker.step = content
            case "need":
                worker.request = content
            case "outcome":
                index, outcome = content
                self._outcomes[index] = outcome
                worker.has_finished_one = True
            case "error":
                raise content if is_first else _Crowded("cannot be loaded twice at once")

    def _answer_requests(self) -> None:
        """With an outcome that is needed, or else with a component that nobody has taken."""
        for worker in self._workers:
            needed, spare = worker.request or ([], [])
            ready = [index for index in needed if index in self._outcomes]
            free = [index for index in (*needed, *spare) if index not in self._taken]
            for index in (*ready, *free)[:1]:
                self._taken.add(index)
                worker.request = None
                worker.send((index, self._outcomes.get(index)))

    def _account_for(self, worker: _Worker, ending: _Ended) -> None:
        """An ending is the target's finding, unless the company of other work may explain it."""
        helper_failed_to_load = worker is not self._workers[0] and not worker.step
        if len(self._workers) > 1 and (isinstance(ending, _Crowded) or helper_failed_to_load):
            self._jobs = 1
        elif isinstance(ending, _Overfull) and worker.has_finished_one:
            return  # An earlier component may hold the memory, so a new worker tries again.
        elif not worker.step or worker.step in self._casualties:
            raise InputError(f"cannot load {self._target}: it {ending}")
        else:
            self._casualties[worker.step] = str(ending)
