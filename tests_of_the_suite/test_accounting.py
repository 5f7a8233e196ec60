"""A pass means that it was checked: whatever no check reached is in the report."""

import json
import sys
from pathlib import Path

import pytest

from transformer_conformance import verify
from transformer_spec import Adapter, InputError

pytest_plugins = "pytester"

SOFTMAX = """
import numpy as np
def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)
"""
WRONG = SOFTMAX.replace("e.sum(", "2 / e.sum(")
MODULES = """
import torch
from torch import nn

class Bend(nn.Module):
    def forward(self, x):
        return x.relu()

class FeedForward(nn.Module):
    def __init__(self, d_model, d_ff):
        super().__init__()
        self.up, self.bend, self.down = nn.Linear(d_model, d_ff), Bend(), nn.Linear(d_ff, d_model)
        self.spare = Smoother(d_model).requires_grad_(False)

    def forward(self, x, smooth=False):
        return self.down(self.bend(self.up(self.spare(x) if smooth else x)))

    def describe(self):
        return "two matrices"

class Smoother(nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.filter = nn.Conv1d(d_model, d_model, 3, padding=1)

    def forward(self, x):
        return self.filter(x.mT).mT

def halve(x):
    return x / 2
"""
QUICK = {"profile": "quick", "dtypes": ["float32"]}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def check(text, suffix="", **options):
    Path("m.py").write_text(text)
    return verify(f"m.py{suffix}", **QUICK, **options)


def check_cells(*cells, **options):
    code = [{"cell_type": "code", "source": cell} for cell in cells]
    Path("n.ipynb").write_text(json.dumps({"cells": code, "nbformat": 4}))
    return verify("n.ipynb", **QUICK, **options)


def listed(report):
    return {item.name.removeprefix("m.py:"): (item.kind, item.blocks) for item in report.unjudged}


def test_all_that_no_check_executed_is_listed_and_a_module_with_parameters_is_no_pass():
    report = check(MODULES)
    assert listed(report) == {
        "Smoother": ("module", True),
        "halve": ("function", False),
        "FeedForward.describe": ("function", False),
        "FeedForward.forward(smooth)": ("argument", False),
    }
    assert report.skipped == {"m.py:Bend": "run by the checks of FeedForward"}
    assert (report.verdict, report.exit_code, report.absent) == ("unverified", 2, ())


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (":FeedForward", {}),
        ("", {"components": ["feed_forward"]}),
        ("", {"checks": ["FFN-1"]}),
        ("", {"bind": {"Smoother": {"component": "none"}}}),
    ],
)
def test_what_the_user_left_out_does_not_count(suffix, options):
    assert check(MODULES, suffix, **options).exit_code == 0


def test_under_pytest_a_module_that_nothing_ran_fails_one_test(pytester):
    pytester.makepyfile(
        m=MODULES,
        test_m="from transformer_conformance import conformance_tests\n"
        f"test_mine = conformance_tests('m.py', **{QUICK!r})",
    )
    result = pytester.runpytest_inprocess("-p", "no:xdist", "-k", "unjudged")
    result.stdout.fnmatch_lines(["*unverified: module m.py:Smoother*", "*1 failed*"])


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"components": ["softmax", "attention"]}, "attention"),
        ({"bind": {"sofmax": {"component": "softmax"}}}, "sofmax"),
        ({"bind": {"softmax": {"arguments": {"axis": -1}}}}, "softmax.arguments.axis"),
    ],
)
def test_what_the_user_named_must_be_used(options, name):
    report = check(SOFTMAX, **options)
    assert (report.exit_code, list(listed(report))) == (2, [name])


def test_an_adapters_keyword_that_the_suite_does_not_know_is_no_pass():
    exec(SOFTMAX, names := {})
    adapter = Adapter("numpy")
    adapter.components["softmax"] = lambda scores, keep=None: names["softmax"](scores)
    report = verify(adapter, profile="quick")
    assert (report.exit_code, listed(report)) == (2, {"softmax(keep)": ("keyword", True)})


@pytest.mark.parametrize(
    "cell",
    [
        f"gpu = !nvidia-smi\n{WRONG}",
        f"{WRONG}softmax??",
        f"{WRONG}t = %timeit -o softmax(np.ones(3))",
        f"%%capture\n{WRONG}",
        WRONG.replace("\n", "\n  "),
    ],
)
def test_a_cell_of_valid_ipython_counts(cell):
    (finding, *_) = check_cells(SOFTMAX, cell, checks=["SMX-2"]).components[0].findings
    assert finding.location == "n.ipynb, cell 2"


@pytest.mark.parametrize(
    ("cell", "status"),
    [(f"%%writefile other.py{WRONG}", 2), (f"{WRONG}def broken(:", 2), ("pip install torch", 0)],
)
def test_a_cell_that_the_kernel_would_not_run_is_listed(cell, status):
    report = check_cells(SOFTMAX, cell, checks=["SMX-2"])
    assert (report.exit_code, list(listed(report))) == (status, ["n.ipynb, cell 2"])


def test_a_notebook_of_version_3():
    cells = [{"cell_type": "code", "input": SOFTMAX.splitlines(True)}]
    Path("n.ipynb").write_text(json.dumps({"nbformat": 3, "worksheets": [{"cells": cells}]}))
    assert verify("n.ipynb", checks=["SMX-1"]).verdict == "conforms"


@pytest.mark.parametrize(
    "guard",
    [
        "try:\n    from long_gone import softmax\nexcept ImportError:",
        "try:\n    from torch import softmax\nexcept ImportError:",
        f"if True:{SOFTMAX.replace(chr(10), chr(10) + '    ')}\nelse:",
    ],
)
def test_a_definition_under_a_condition_is_judged_whichever_branch_runs(guard):
    text = "import numpy as np\n" + guard + WRONG.replace("\n", "\n    ")
    assert check(text, checks=["SMX-2"]).verdict == "fails"


@pytest.mark.parametrize(
    "script",
    [
        "from sqlite3 import register_adapter\nWRITE",
        "# See transformer_spec for an Adapter.\nWRITE",
        "if True:\n    AXIS = -1\n    WRITE",
        "try:\n    WRITE\n    AXIS = -1\nexcept OSError:\n    pass",
        "def finish(x):\n    WRITE\n    return x",
        "def finish(length, dim):\n    WRITE\ndef turn(x, table):\n    return x * np.cos(table)",
        "def fit():\n    WRITE\n    return 2\ngain = fit()\ndef predict(x):\n    return gain * x",
    ],
)
def test_nothing_of_a_script_runs_but_what_a_component_needs(tmp_path, script):
    write = f"open({str(tmp_path / 'results.txt')!r}, 'w').close()"
    text = "AXIS = -1\n" + SOFTMAX.replace("-1", "AXIS") + script.replace("WRITE", write)
    assert check(text, checks=["SMX-1"]).verdict == "conforms"
    assert not Path("results.txt").exists()


def test_deep_nesting_is_no_crash():
    report = check(f"{SOFTMAX}TOTAL = {' + '.join('1' * 600)}", checks=["SMX-1"])
    assert (report.exit_code, listed(report)) == (0, {"6": ("statement", False)})
    Path("n.ipynb").write_text("[" * 100_000)
    with pytest.raises(InputError, match="nested too deeply"):
        verify("n.ipynb")


@pytest.mark.parametrize("text", ["[tool]\ntspec = true", "a = " + "[" * 5000 + "]" * 5000])
def test_an_odd_project_file_gets_one_line(tspec, text):
    Path("pyproject.toml").write_text(text)
    assert tspec("verify", "m.py")[0] == 2


def test_any_seed_will_do():
    assert check(MODULES, ":FeedForward", checks=["FFN-1"], seed=10**23).verdict == "conforms"
