"""`tspec watch` runs a script in its own processes, and stops them all."""

import json
from pathlib import Path

import psutil
import pytest

from script_edits import OPTIMISER, TRAINING_ONLY, edited

GUARDED = """
import atexit, os, signal, subprocess, sys
from pathlib import Path

def save(*_):
    Path("checkpoint").write_text("overwritten")

atexit.register(save)
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, save)
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
loader = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
pids = [os.getpid(), child.pid, *(worker.pid for worker in loader._workers)]
Path("notes").write_text(repr([pids, sys.argv[1:]]))
try:
    train()
finally:
    save()
"""
RANKS = """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
torch.manual_seed(torch.distributed.get_rank())
"""


def is_alive(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def watched(tspec, *arguments):
    status, out, _ = tspec("watch", "--json", "report.json", *arguments)
    report = json.loads(Path("report.json").read_text("utf-8"))
    checks = (check for part in report["components"] for check in part["checks"])
    return status, out, {check["requirement"] for check in checks if check["status"] == "passed"}


def test_stopping_runs_no_handler_and_leaves_no_process(tspec):
    Path("checkpoint").write_text("real")
    Path("train.py").write_text(edited({"UPDATES = 3": "UPDATES = 999", "\ntrain()": GUARDED}))
    status, out, _ = watched(tspec, "--updates", 2, "train.py", "--updates", "own")
    pids, arguments = json.loads(Path("notes").read_text().replace("'", '"'))
    assert (status, arguments) == (0, ["--updates", "own"]), out
    assert "updates: 2," in out
    assert "4,064 of 4,064 parameters" in out
    assert Path("checkpoint").read_text() == "real"
    assert not any(map(is_alive, pids))


def test_torchrun_makes_one_report(tspec):
    Path("train.py").write_text(edited({OPTIMISER: RANKS + OPTIMISER, **TRAINING_ONLY}))
    launch = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    status, out, passed = watched(tspec, *launch, "train.py")
    assert (status, {"BATCH-8", "UPD-8"} <= passed) == (0, True), out
    assert "in the first of 2 processes" in out


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("open('data.txt')", "the script raises FileNotFoundError"),
        ("raise SystemExit(3)", "the script exits with status 3"),
        ("print('done')", "no PyTorch model was seen to run"),
    ],
)
def test_a_crash_or_no_model_is_unverified(tspec, source, reason):
    Path("train.py").write_text(source)
    status, out, _ = watched(tspec, "-m", "train")
    assert (status, reason in out) == (2, True), out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "no script absent.py"),
        (["python", "train.py"], "leave out python"),
        (["--updates", "0", "train.py"], "--updates takes a number"),
    ],
)
def test_bad_arguments_are_named(tspec, arguments, message):
    status, _, error = tspec("watch", *arguments)
    assert (status, message in error) == (2, True), error
