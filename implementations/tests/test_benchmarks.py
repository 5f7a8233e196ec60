"""The commands work. Nothing here is judged by its speed."""

import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import gpu_check


def test_the_gpu_check_passes_its_rehearsal(real_data, tmp_path):
    options = ["--device", "cpu", "--data", real_data("multi30k").parent, "--out", tmp_path]
    done = subprocess.run([sys.executable, gpu_check.__file__, *options], check=False)
    results = (tmp_path / "all.txt").read_text("utf-8")
    assert done.returncode == 0, results
    assert re.findall(r"^== (.*): ok", results, re.M) == [
        "verify-float32",
        "train",
        "translate",
        "train-tiny",
    ]
    assert re.search(r"^\| careful \| [\d,]+ \| \d", results, re.M)


def test_a_stage_goes_on_past_a_failure_and_a_hang(tmp_path):
    commands = {
        "fails": ["-c", "exit(3)"],
        "works": ["-c", "print(7)"],
        "hangs": ["-c", "import time; time.sleep(99)"],
    }
    outcomes = dict(gpu_check.run_stage((3, commands), tmp_path, {}, time.monotonic() + 99))
    assert outcomes == {"fails": "exit status 3", "works": "ok", "hangs": "out of time"}
    assert Path(tmp_path, "works.txt").read_text() == "7\n"
