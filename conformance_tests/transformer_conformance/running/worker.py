"""What runs inside a worker process. `workers` is the other end of its messages.

Nothing here imports NumPy until the number of threads is set.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformer_conformance.running.tasks import Task

_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def work(connection: Connection, entered: Any, scratch: str, writes_report: bool) -> None:
    """`entered` is a shared number: when the target's code was entered, or 0 outside it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The command ends it.
    tempfile.tempdir = scratch
    # With one thread, workers do not compete for cores, and rounding is the same on any number.
    threads = os.environ.get("OMP_NUM_THREADS", "1")
    os.environ.update({name: os.environ.get(name, threads) for name in _THREAD_COUNTS})
    _discard_output()
    gc.set_threshold(20_000)  # At the usual 700, collecting takes a twentieth of the time.
    from transformer_spec import InputError

    try:
        _Worker(connection, entered).run(writes_report)
    except (InputError, OSError) as error:
        connection.send(("error", error))
    except Exception:
        connection.send(("error", RuntimeError(f"in a worker:\n{traceback.format_exc()}")))


def _discard_output() -> None:
    """At the level of file descriptors, which compiled code and child processes write to."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)
    sys.stdout = sys.stderr = os.fdopen(nowhere, "w", encoding="utf-8", errors="replace")


class _Worker:
    def __init__(self, connection: Connection, entered: Any) -> None:
        self._connection, self._entered = connection, entered
        self._tasks: list[Task] = []
        self._step = ""

    def run(self, writes_report: bool) -> None:
        from transformer_conformance.harness import target_code
        from transformer_conformance.running.targets import load_target

        name, settings, casualties = self._connection.recv()
        target_code.casualties.update(casualties)
        target_code.listeners.append(self._tell)
        target = load_target(name)
        adapted = [name for adapter in target.adapters.values() for name in adapter.components]
        asked = [name for name in adapted if name in (settings.components or adapted)]
        self._connection.send(("loaded", len(asked) + len(target.definitions)))
        from transformer_conformance.running.runner import Run  # The others start meanwhile.

        run = Run(target, settings, self._share)
        self._tasks = run.tasks
        self._connection.send(("bound", [task.label for task in run.tasks]))
        if writes_report:
            report = run.report(lambda part: self._connection.send(("component", part)))
            self._connection.send(("report", report))
        else:
            # Those with the most parts take longest, so they should not be left until last.
            self._share(sorted(run.tasks, key=lambda task: -len(task.component.parts)), ())
        self._connection.recv()  # It waits to be ended, so that any exit is the target's doing.

    def _tell(self, since: float, step: str) -> None:
        if step != self._step:
            self._step = step
            self._connection.send(("step", step))
        self._entered.value = since

    def _share(self, needed: Sequence[Task], spare: Sequence[Task]) -> None:
        """Each of `needed` is done here, unless another worker has taken it already."""
        number = self._tasks.index
        while missing := [number(task) for task in needed if not task.outcome]:
            self._connection.send(("need", (missing, [number(task) for task in spare])))
            index, outcome = self._connection.recv()
            task = self._tasks[index]
            if outcome:
                task.outcome = outcome
            else:
                self._connection.send(("outcome", (index, task.examine())))
