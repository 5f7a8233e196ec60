"""Runs a script under watch, collects what its processes found, and ends them all."""

import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from transformer_conformance.records.settings import Settings
from transformer_conformance.watching.ledger import Ledger
from transformer_spec import InputError

_POLL_SECONDS = 0.05
_FOLDER = "TSPEC_WATCH_FOLDER"


def python_arguments(script: str, is_module: bool) -> list[str]:
    """A script is a file, or a command that is written in Python, such as torchrun."""
    if is_module:
        return ["-m", script]
    if re.fullmatch(r"python[\d.]*", script):
        raise InputError(f"leave out {script}: tspec watch runs the script with its own Python")
    beside_python = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    path = script if Path(script).exists() else shutil.which(script, path=beside_python)
    if not path:
        raise InputError(f"no script {script}")
    if Path(path).suffix == ".ipynb":
        raise InputError(f"{script} is a notebook; call watch(function) in one of its cells")
    return [path]


def run_watched(
    arguments: Sequence[str], settings: Settings, updates: int | None
) -> tuple[list[Ledger], str]:
    """The ledger of each process that ran a model, and the script's error, if it crashed."""
    with tempfile.TemporaryDirectory(prefix="tspec-") as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((settings, updates, os.getpid())))
        paths = [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")]
        environment = {_FOLDER: name, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        # In a session of its own, Ctrl-C reaches this command alone, and none of its handlers.
        script = subprocess.Popen(
            [sys.executable, *arguments], env=os.environ | environment, start_new_session=True
        )
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            status = _wait(script, folder)
        finally:
            kill_tree(_processes(script))
            script.wait()
            signal.signal(signal.SIGTERM, previous)
        ledgers = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.ledger"))]
        return ledgers, _error(status, folder)


def _wait(script: "subprocess.Popen[bytes]", folder: Path) -> int:
    """Until the script ends, or all its processes that train have stopped. Gives its status."""
    while (status := script.poll()) is None:
        active = [int(path.stem) for path in folder.glob("*.active")]
        busy = [pid for pid in active if not (folder / f"{pid}.ledger").exists()]
        if any(folder.glob("*.stopped")) and not any(map(psutil.pid_exists, busy)):
            return 0
        time.sleep(_POLL_SECONDS)
    return status


def _processes(script: "subprocess.Popen[bytes]") -> list[psutil.Process]:
    """Those of the script's session, which holds any that it left behind, and their descendants."""
    found: list[psutil.Process] = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if os.getsid(pid) == script.pid:
                member = psutil.Process(pid)
                found += [member, *member.children(recursive=True)]
    return found


def kill_tree(processes: Iterable[psutil.Process]) -> None:
    """All are frozen first, so that none can react to the end of another."""
    processes = list(processes)
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                end(process)


def _error(status: int, folder: Path) -> str:
    if not status:
        return ""
    if errors := sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime):
        return f"the script raises {errors[0].read_text('utf-8')}"
    if status < 0:
        return f"the script is killed by {signal.Signals(-status).name}"
    return f"the script exits with status {status}"
