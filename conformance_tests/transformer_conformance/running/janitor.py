"""A process that outlives the command for a moment, to end its workers and remove their files.

The command cannot do that itself after SIGKILL, and a worker cannot while the target's code holds
the interpreter. The janitor acts when its pipe closes, however the command has ended.
"""

import multiprocessing
import shutil
import signal
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil


class Janitor:
    def __init__(self) -> None:
        self.scratch = tempfile.mkdtemp(prefix="tspec-")
        context = multiprocessing.get_context("spawn")
        receiver, self._sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_clean_up, args=(receiver, self.scratch))
        self._process.start()
        receiver.close()

    def watch(self, process: psutil.Process) -> None:
        self._sender.send((process.pid, process.create_time()))

    def finish(self) -> None:
        self._sender.close()
        self._process.join()


def kill_with_children(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        family = [process]
        with suppress(psutil.Error):
            family += process.children(recursive=True)
        for member in family:
            with suppress(psutil.Error):
                member.kill()


def _clean_up(receiver: Connection, scratch: str) -> None:
    # A terminal or a CI runner sends these to every process of the command.
    for name in signal.Signals.__members__.keys() & {"SIGINT", "SIGTERM", "SIGHUP"}:
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    workers = []
    with suppress(EOFError, OSError):
        while True:
            pid, created = receiver.recv()
            with suppress(psutil.Error):
                if (process := psutil.Process(pid)).create_time() == created:
                    workers.append(process)
    kill_with_children(workers)
    shutil.rmtree(scratch, ignore_errors=True)
