"""Definitions are found in whatever the user names, and loaded without running its script."""

import ast
import json
import sys
from pathlib import Path

import pytest
import torch

from plants import PAPER
from transformer_conformance import verify
from transformer_conformance.discovery.reading import read
from transformer_spec import InputError

SCRIPT = """
import argparse
import long_gone.data
import torch
import torch.nn as nn
from also_gone import tracker, Module
try:
    import fast_kernels
    FAST = True
except ImportError:
    FAST = False

parser = argparse.ArgumentParser()
parser.add_argument("corpus")
args = parser.parse_args()
text = open("corpus.txt").read()
n_embd = len(long_gone.data.load(text))
SPREAD = 1 / n_embd
device = "cuda"

class LayerNorm(Module):
    def __init__(self):
        super().__init__()
        open("log.txt", "w").close()
        print("building")
        self.g = nn.Parameter(torch.ones(n_embd, device=device))
        self.b = nn.Parameter(torch.zeros(args.d_model).cuda())

    def forward(self, x):
        assert not FAST
        tracker.debug("x", x)
        x = x - x.mean(-1, keepdim=True)
        return self.g * x / ((x * x).sum(-1, keepdim=True) * SPREAD + 1e-6).sqrt() + self.b

open("checkpoint.pt", "w").close()
while True:
    LayerNorm()(text)
"""
QUICK = {"profile": "quick", "dtypes": ["float32"]}
FORMULAS = {**QUICK, "checks": ["NRM-1", "FFN-1", "ATT-1", "MHA-1", "ENC-1", "SMX-1"]}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def verdicts(target, **options):
    return {c.target: c.verdict for c in verify(target, **{**FORMULAS, **options}).components}


def notebook(*cells):
    code = [{"cell_type": "code", "source": cell.splitlines(True)} for cell in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "class X"}, *code]})


def test_a_script_is_not_run_and_its_folder_is_left_alone(capsys):
    Path("train.py").write_text(SCRIPT)
    assert verdicts("train.py", checks=[]) == {"train.py:LayerNorm": "conforms"}
    assert [path.name for path in Path().iterdir()] == ["train.py"]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_a_file_as_windows_saves_it(encoding):
    text = f"# coding: {encoding.removesuffix('-sig')}\n# naïve\n{SCRIPT}"
    Path("my model.PY").write_text(text, encoding, newline="\r\n")
    assert verdicts("my model.PY") == {"my model.PY:LayerNorm": "conforms"}


def test_a_notebook_has_its_last_definition_and_survives_magics_and_broken_cells():
    draft = SCRIPT.replace("* SPREAD", "")
    cells = "!pip install torch\n%matplotlib inline", draft, "def broken(:", f"%%time\n{SCRIPT}"
    Path("a.ipynb").write_text(notebook(*cells))
    Path("b.ipynb").write_text(notebook(*reversed(cells)))
    assert verdicts(".") == {"a.ipynb:LayerNorm": "conforms", "b.ipynb:LayerNorm": "fails"}


def test_a_file_brings_the_parts_that_it_imports():
    before, _, rest = PAPER.partition("class EncoderLayer")
    Path("net/blocks").mkdir(parents=True)
    Path("net/__init__.py").write_text("raise SystemExit")
    Path("net/parts.py").write_text(before)
    imports = "from torch import nn\nfrom ..parts import *\nimport net.parts as p\n"
    layer = "class EncoderLayer" + rest.partition("class DecoderLayer")[0]
    Path("net/blocks/layer.py").write_text(imports + layer.replace("= LayerNorm", "= p.LayerNorm"))
    found = verdicts("net/blocks/layer.py")
    assert (
        found["net/blocks/layer.py:EncoderLayer"] == found["net/parts.py:LayerNorm"] == "conforms"
    )
    assert set(found.values()) == {"conforms"}
    assert verdicts("net") == found
    assert verdicts("net:FeedForward") == verdicts("net.parts:FeedForward")
    assert list(verdicts("net:FeedForward")) == ["net/parts.py:FeedForward"]


def test_an_installed_name_and_live_objects():
    assert list(verdicts("torch.nn:MultiheadAttention").values()) == ["variant"]
    assert verify(torch.nn.functional.softmax, **FORMULAS).verdict == "conforms"
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True, norm_first=True)
    before = layer.linear1.weight.clone()
    (report,) = verify(layer, **FORMULAS).components
    assert (report.verdict, report.variants["norm_placement"]) == ("variant", "pre")
    assert torch.equal(layer.linear1.weight, before)


def test_a_live_function_that_is_wrong():
    def attention(q, k, v):
        return torch.softmax(q @ k.mT, -1) @ v

    (finding,) = verify(attention, **FORMULAS).components[0].findings
    assert finding.cause.faults == ("scale-missing",)
    assert finding.replay.startswith("verify(attention, ")


def test_a_package_that_the_math_needs_makes_it_unverified():
    Path("m.py").write_text(
        "import torch\nfrom gone import rearrange\n"
        "def attention(q, k, v):\n    return torch.softmax(q @ rearrange(k), -1) @ v"
    )
    (report,) = verify("m.py").components
    assert (report.verdict, report.reason) == (
        "unverified",
        "it needs gone, which is not installed",
    )


def test_nothing_to_check_is_no_pass():
    Path("m.py").write_text("def helper(x):\n    return x")
    report = verify("m.py")
    assert (report.exit_code, "helper.component" in report.reason) == (2, True)


def test_a_file_that_cannot_be_read_is_refused_alone_and_listed_in_a_folder():
    Path("old.py").write_text("print 'hello'")
    Path("a.ipynb").write_text("[1]")
    Path("new.py").write_text(SCRIPT)
    for name in ("old.py", "a.ipynb"):
        with pytest.raises(InputError, match=f"cannot read .*{name}"):
            verify(name)
    report = verify(".", **FORMULAS)
    assert (report.exit_code, [item.name for item in report.unjudged]) == (2, ["a.ipynb", "old.py"])


def test_only_a_real_adapter_has_its_file_run():
    Path("lora.py").write_text("def adapter(x):\n    return x")
    Path("train.py").write_text(f"from lora import adapter\n{SCRIPT}")
    assert verdicts("train.py") == {"train.py:LayerNorm": "conforms"}
    Path("made.py").write_text("from transformer_spec import Adapter\nmine = Adapter('numpy')")
    Path("passed_on.py").write_text("from made import mine")
    assert verify("passed_on.py:mine").reason.endswith("which has no components")


def test_only_real_magics_are_removed(tmp_path):
    (script := tmp_path / "a.py").write_text("x = (7\n%width)")
    cell = {"cell_type": "code", "source": "! pip install \\\n  torch\nimport math"}
    (notebook := tmp_path / "a.ipynb").write_text(json.dumps({"cells": [cell]}))
    found = [ast.unparse(s) for path in (script, notebook) for s in read(path).statements]
    assert found == [
        "x = 7 % width",
        "get_ipython().system(' pip install    torch')",
        "import math",
    ]
