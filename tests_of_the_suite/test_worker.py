"""Whatever a target does to its process, the command reports it and goes on."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from plants import PLANTS

CODE = """
import ctypes, os, subprocess, sys, time
import numpy as np

def softmax(x):
    if x.shape[-1] == {keys}:
        {action}
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)

def noam_rate(step, d_model, warmup):
    return d_model**-0.5 * min(step**-0.5, step * warmup**-1.5)
"""
ALLOCATION = "rows = [np.ones(100_000) for _ in range(2_000)]; time.sleep(60)"
WHILE_BINDING, WHILE_CHECKING = 6, 1


@pytest.mark.parametrize(
    ("action", "keys", "message"),
    [
        ("ctypes.string_at(0)", WHILE_CHECKING, "crashes the process with SIGSEGV"),
        ("os._exit(0)", WHILE_BINDING, "ends the process with status 0"),
        ("sys.exit(0)", WHILE_BINDING, "raises SystemExit: 0"),
        ("while True: pass", WHILE_CHECKING, "does not return within 3 s (see --timeout)"),
        (ALLOCATION, WHILE_CHECKING, "takes more than 0.5 GB of memory (see --memory)"),
        ("os.kill(os.getpid(), 9)", WHILE_CHECKING, "crashes the process with SIGKILL"),
    ],
)
def test_a_casualty_is_a_finding(tspec, action, keys, message):
    Path("model.py").write_text(CODE.format(action=action, keys=keys))
    limits = "--timeout", "3", "--memory", "0.5", "--jobs", "2"
    status, out, _ = tspec("verify", "model.py", *limits, "--json", "report.json")
    softmax, rate = json.loads(Path("report.json").read_text())["components"]
    assert (status, softmax["verdict"], rate["verdict"]) == (1, "fails", "conforms")
    assert [finding["message"] for finding in softmax["findings"]] == [message]
    assert out.count("model.py:noam_rate") == 1


def test_an_adapter_that_dies_on_import_is_refused(tspec):
    Path("a.py").write_text("import os\nfrom transformer_spec import Adapter\nos._exit(3)")
    status, _, error = tspec("verify", "a.py")
    assert (status, error) == (2, "tspec: cannot load a.py: it ends the process with status 3\n")


def test_a_pin_in_pyproject_reaches_the_worker(tspec):
    Path("model.py").write_text(CODE.format(action="os._exit(1)", keys=WHILE_BINDING))
    Path("pyproject.toml").write_text('[tool.tspec.bind]\nsoftmax.component = "none"\n')
    assert tspec("verify", "model.py")[0] == 0


def test_memory_that_one_component_keeps_is_not_held_against_the_next(tspec):
    Path("a.py").write_text(
        "import time\nimport numpy as np\nfrom transformer_spec import Adapter\n"
        "adapter, kept = Adapter(library='numpy'), {}\n"
        "def keep(name):\n"
        "    if name not in kept:\n"
        "        kept[name] = np.ones(40_000_000)\n"
        "        time.sleep(0.3)\n"
        "@adapter.component\n"
        "def causal_mask(length):\n"
        "    keep('mask')\n"
        "    return np.tri(length, dtype=bool)\n"
        "@adapter.component\n"
        "def learning_rate(step, d_model, warmup):\n"
        "    keep('rate')\n"
        "    return d_model**-0.5 * min(step**-0.5, step * warmup**-1.5)\n"
    )
    status, out, _ = tspec("verify", "a.py", "--memory", "0.6")
    assert (status, "2 conforms" in out) == (0, True)


def test_what_a_target_prints_is_discarded(tspec_process, tmp_path):
    action = "print('noise \\udc80'); os.write(1, b'noise'); os.write(2, b'noise')"
    (tmp_path / "model.py").write_text(CODE.format(action=action, keys=WHILE_CHECKING))
    done = tspec_process("verify", "model.py:softmax", "--profile", "quick", cwd=tmp_path)
    assert (done.returncode, done.stderr, b"noise" in done.stdout) == (0, b"", False)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT])
def test_nothing_is_left_when_the_command_is_ended(tmp_path, ending):
    scratch, started = tmp_path / "scratch", tmp_path / "started"
    scratch.mkdir()
    # It starts a process of its own, and then never lets another thread run.
    action = f"subprocess.Popen(['sleep', '600']); os.mkdir({str(started)!r}); sum(range(10**12))"
    (tmp_path / "model.py").write_text(CODE.format(action=action, keys=WHILE_BINDING))
    # A shell starts its background jobs with SIGINT ignored, and a child would inherit that.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    command = psutil.Popen(
        [Path(sys.executable).with_name("tspec"), "verify", "model.py:softmax"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.DEVNULL,
    )
    signal.signal(signal.SIGINT, handler)
    eventually(started.exists)
    family = command.children(recursive=True)
    assert "sleep" in [process.name() for process in family]
    assert list(scratch.iterdir())
    command.send_signal(ending)
    command.communicate()
    eventually(lambda: all(map(is_gone, family)))
    assert not list(scratch.iterdir())


def test_a_dead_worker_whose_pipe_raises_as_on_windows_is_a_finding(tspec, monkeypatch):
    def recv(connection):
        return waiting.pop(connection)

    def poll(connection):
        if ready := real_poll(connection):
            try:
                waiting[connection] = real_recv(connection)
            except EOFError:
                raise BrokenPipeError from None
        return ready

    kind, waiting = multiprocessing.connection.Connection, {}
    real_poll, real_recv = kind.poll, kind.recv
    monkeypatch.setattr(kind, "poll", poll)
    monkeypatch.setattr(kind, "recv", recv)
    Path("model.py").write_text(CODE.format(action="os._exit(7)", keys=WHILE_BINDING))
    status, out, _ = tspec("verify", "model.py:softmax")
    assert (status, "ends the process with status 7" in out) == (1, True)


def test_a_target_that_only_one_process_can_load_is_still_verified(tspec):
    Path("a.py").write_text(
        "import os, time\nimport numpy as np\nfrom transformer_spec import Adapter\n"
        "import filelock\nlock = filelock.FileLock('lock')\n"
        "try:\n    lock.acquire(blocking=False)\n"
        "except filelock.Timeout:\n    os.mkdir('refused')\n    raise\n"
        "adapter = Adapter(library='numpy')\n"
        "@adapter.component\n"
        "def causal_mask(length):\n"
        "    while not os.path.exists('seen'):\n"
        "        if os.path.exists('refused'):\n"
        "            os.mkdir('seen')\n"
        "            time.sleep(20)\n"
        "    return np.tri(length, dtype=bool)\n"
        "@adapter.component\n"
        "def learning_rate(step, d_model, warmup):\n"
        "    return d_model**-0.5 * min(step**-0.5, step * warmup**-1.5)\n"
    )
    status, out, _ = tspec("verify", "a.py", "--jobs", "2")
    assert (status, "2 conforms" in out) == (0, True)


def test_the_report_is_the_same_with_any_number_of_workers(tspec):
    Path("model.py").write_text(PLANTS["scale-missing"].text())
    parts = ("softmax", "attention", "multi_head_attention", "encoder_layer")
    options = ["--profile=quick", "--dtype=float32", *(f"--component={name}" for name in parts)]
    one, three = (
        tspec("verify", "model.py", *options, "--jobs", jobs, "--json", f"{jobs}.json")
        for jobs in (1, 3)
    )
    assert one == three
    assert "through    attention [scale-missing]" in one[1]
    assert Path("1.json").read_text() == Path("3.json").read_text()
