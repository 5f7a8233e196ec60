"""Whatever a target does to its process, the command reports it and goes on."""

import json
from pathlib import Path

import pytest

CODE = """
import ctypes, os, sys
import numpy as np

def softmax(x):
    if x.shape[-1] == {keys}:
        {action}
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)

def noam_rate(step, d_model, warmup):
    return d_model**-0.5 * min(step**-0.5, step * warmup**-1.5)
"""
WHILE_BINDING, WHILE_CHECKING = 6, 1


@pytest.mark.parametrize(
    ("action", "keys", "message"),
    [
        ("ctypes.string_at(0)", WHILE_CHECKING, "crashes the process with SIGSEGV"),
        ("os._exit(0)", WHILE_BINDING, "ends the process with status 0"),
        ("sys.exit(0)", WHILE_BINDING, "raises SystemExit: 0"),
        ("while True: pass", WHILE_CHECKING, "does not return within 3 s (see --timeout)"),
    ],
)
def test_a_casualty_is_a_finding(tspec, action, keys, message):
    Path("model.py").write_text(CODE.format(action=action, keys=keys))
    status, out, _ = tspec("verify", "model.py", "--timeout", "3", "--json", "report.json")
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
