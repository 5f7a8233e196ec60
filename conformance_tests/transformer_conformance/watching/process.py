"""The watcher inside one process of a script. It talks to the command through files in a folder.

`PID.active` says that this process trains, `PID.ledger` holds its results, and `PID.stopped` says
that it waits to be ended.
"""

import atexit
import os
import pickle
import shutil
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from transformer_conformance.watching.launch import kill_tree
from transformer_conformance.watching.recording.passes import Entry
from transformer_conformance.watching.watcher import Watcher

_POLL_SECONDS = 0.5


class ProcessWatcher(Watcher):
    def __init__(self, folder: Path) -> None:
        settings, limit, self._command = pickle.loads((folder / "job").read_bytes())
        super().__init__(settings, limit, self._stop)
        self._own, self._pid = folder / str(os.getpid()), os.getpid()
        self._is_active = False
        self.stack = ExitStack()

    def entered(self, entry: Entry) -> None:
        if not self._is_active:
            self._is_active = True
            self._own.with_suffix(".active").touch()
            threading.Thread(target=self._end_with_command, daemon=True).start()
        super().entered(entry)

    def hand_over(self) -> None:
        if self._is_active and os.getpid() == self._pid:
            self._own.with_suffix(".partial").write_bytes(pickle.dumps(self.finish()))
            self._own.with_suffix(".partial").rename(self._own.with_suffix(".ledger"))

    def pause(self) -> None:
        self.tracer.is_paused = True

    def _stop(self) -> None:
        """No exception is raised, so no `finally`, handler or `atexit` of the script runs."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        self.hand_over()
        self._own.with_suffix(".stopped").touch()
        threading.Event().wait()

    def _end_with_command(self) -> None:
        """If the command is killed outright, it cannot end the script."""
        with suppress(psutil.NoSuchProcess):
            command = psutil.Process(self._command)
            while command.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_SECONDS)
        shutil.rmtree(self._own.parent, ignore_errors=True)
        kill_tree(psutil.Process().children(recursive=True))
        psutil.Process().kill()


def start(folder: Path) -> None:
    watcher = ProcessWatcher(folder)
    watcher.stack.enter_context(watcher.watching())
    os.register_at_fork(after_in_child=watcher.pause)  # A data loader's workers.
    atexit.register(watcher.hand_over)
