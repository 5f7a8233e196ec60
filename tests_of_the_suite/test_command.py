"""`tspec verify`, as a user meets it."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from plants import SPECIMENS
from transformer_conformance.faults import FAULTS
from transformer_spec import SPEC_VERSION
from transformer_spec.protocols import PROTOCOLS
from transformer_spec.requirements import requirements
from transformer_spec.variants import VARIANTS

HEADER = """\
import numpy as np
from transformer_spec import Adapter, Block
adapter = Adapter("numpy")
"""
SOFTMAX = """
@adapter.component
def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
"""
RATE = """
@adapter.component
def learning_rate(step, d_model, warmup):
    return {} * d_model**-0.5 * min(step**-0.5, step * warmup**-1.5)
"""
NORM = """
@adapter.component
def layer_norm(d_model):
    own = {{"g": np.ones(d_model), "b": np.zeros(d_model)}}
    return Block(own, lambda x: x, {})
"""


def write(*parts, name="adapter.py"):
    Path(name).write_text(HEADER + "".join(parts))
    return name


def component(name, signature, body):
    return f"\n@adapter.component\ndef {name}({signature}):\n    {body}\n"


def test_a_pass_counts_what_did_not_run_and_writes_only_its_report(tspec):
    status, out, _ = tspec("verify", write(SOFTMAX), "--json", "report.json")
    report = json.loads(Path("report.json").read_text())
    (entry,) = report["components"]
    assert (status, report["spec_version"], report["verdict"]) == (0, SPEC_VERSION, "conforms")
    assert (entry["component"], entry["target"], entry["findings"]) == ("softmax", "adapter.py", [])
    assert entry["conventions"]["call"] == "(scores)"
    assert set(report["absent"]) == PROTOCOLS.keys() - {"softmax"}
    assert ("layer_norm" in out, "lstm_cell" in out) == (True, False)
    assert "SMX-5, MSK-7, MSK-8: takes no mask" in out
    assert sorted(path.name for path in Path().iterdir()) == ["adapter.py", "report.json"]
    assert tspec("verify", "adapter.py", "--check", "SMX-1", "--json", "report.json")[0] == 0


def test_the_replay_command_gives_the_same_finding_in_a_new_process(tspec, tspec_process):
    wrong = SOFTMAX.replace("powers / powers", "powers / (1e-3 + powers)")
    status, out, _ = tspec("verify", write(wrong, name="my model.py"), "--seed", "7")
    first = re.search(r"  SMX-1 .*\n.*smallest .*\n.*replay +(.*)", out)
    again = tspec_process(*shlex.split(first[1])[1:], text=True)
    assert (status, again.returncode) == (1, 1)
    assert first[0] in again.stdout


def test_variants_and_the_exit_status(tspec):
    target = write(RATE.format(2))
    status, out, _ = tspec("verify", target)
    assert (status, "rate_factor=2.0" in out) == (0, True)
    assert tspec("verify", target, "--strict")[0] == 1
    assert tspec("verify", target, "--strict", "--expect", "rate_factor=2")[0] == 0
    Path("pyproject.toml").write_text("[tool.tspec.expect]\nlearning_rate.rate_factor = 3\n")
    assert tspec("verify", target)[0] == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise KeyError('[bold]\\x1b[2J')", "raises KeyError: '[bold]\\x1b[2J'"),
        ("raise SystemExit(0)", "raises SystemExit: 0"),
        ("return scores[0]", "returns the wrong shape"),
        ("return None", "returns NoneType, not an array"),
    ],
)
def test_a_broken_target_is_a_finding_and_the_rest_still_runs(tspec, body, message):
    status, out, _ = tspec("verify", write(component("softmax", "scores", body), RATE.format(1)))
    assert (status, out.count(message)) == (1, 1)
    assert re.search(r"learning_rate +conforms", out)


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        (component("attention", "q, k, v, attn_mask", "return v"), "wrap it in a function of"),
        (component("attention", "q, k, v", "return v, k"), "return the output alone"),
        (component("layer_norm", "width", "return 0"), "takes 'width'"),
        (component("layer_norm", "", "return 0"), "must also take d_model"),
        (component("layer_norm", "d_model", "return 0"), "should return Block"),
        (component("causal_mask", "n", "return np.tri(n) == 0"), "another encoding"),
        (NORM.format("None"), "the spec has no parameter 'g'"),
        (NORM.format("lambda: {'gain': 2 * own['g']}"), "not a rearrangement"),
        (NORM.format("lambda: {'gain': own['g'], 'bias': own['g']}"), "uses g twice"),
        (NORM.format("lambda: own['nothing']"), "weights raises KeyError"),
        ("adapter.components['layer_norm'] = 3", "the suite could not go on: TypeError"),
        ("del adapter", "nothing in it could be checked as a component"),
        ("", "has no components"),
    ],
)
def test_what_cannot_be_called_is_unverified_and_never_a_failure(tspec, source, advice):
    status, out, _ = tspec("verify", write(source))
    assert (status, "adapter.py: unverified" in out) == (2, True)
    assert advice in out


@pytest.mark.parametrize("options", [["--component", "adam"], ["--check", "SMX-5"]])
def test_checking_nothing_is_no_pass(tspec, options):
    assert tspec("verify", write(SOFTMAX), *options)[0] == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nonsense"], "no target 'nonsense'"),
        (["no.such.module:Name"], "no target"),
        (["missing.py"], "missing.py: no such file"),
        (["adapter.py:other"], "defines no 'other'"),
        (["broken.py"], "cannot import broken.py: ZeroDivisionError"),
        (["misnamed.py"], "no component 'soft_max'"),
        (["adapter.py", "--component", "lstm"], "no component 'lstm'"),
        (["adapter.py", "--check", "SMX-99"], "no requirement 'SMX-99'"),
        (["adapter.py", "--dtype", "int8"], "no dtype 'int8'"),
        (["adapter.py", "--profile", "slow"], "no profile 'slow'"),
        (["adapter.py", "--device", "cuda"], "runs on the cpu"),
        (["adapter.py", "--expect", "activation"], "NAME=VALUE"),
        (["adapter.py", "--expect", "activation=tanh"], "activation is one of"),
        (["adapter.py", "--json", "no/folder.json"], "cannot write"),
        (["--json", "adapter.py"], "is not an earlier report"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(tspec, arguments, cause):
    write(SOFTMAX), write("1 / 0", name="broken.py")
    write(SOFTMAX.replace("softmax", "soft_max"), name="misnamed.py")
    status, out, error = tspec("verify", *arguments)
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert cause in error
    assert Path("adapter.py").read_text() == HEADER + SOFTMAX


def test_without_pytorch_numpy_code_is_verified_and_the_rest_names_the_extra(
    tmp_path, tspec_process
):
    def run(*arguments):
        hidden = {**os.environ, "PYTHONPATH": str(tmp_path / "hide")}
        return tspec_process(*arguments, text=True, cwd=tmp_path, env=hidden)

    (tmp_path / "hide").mkdir()
    (tmp_path / "hide/torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    assert run("verify", SPECIMENS / "numpy_styles.py", "--profile", "quick").returncode == 0
    (tmp_path / "adapter.py").write_text(HEADER + RATE.format(1))
    assert run("verify", "adapter.py").returncode == 0
    for arguments in (["verify"], ["translate", "run"]):
        done = run(*arguments)
        assert (done.returncode, "[torch]" in done.stderr) == (2, True)


def test_under_pytest_a_fault_fails_and_the_rest_passes(tmp_path):
    wrong = SOFTMAX.replace("scores - scores.max(-1, keepdims=True)", "scores")
    tests = (
        "from transformer_conformance import conformance_tests\ntest = conformance_tests(adapter)"
    )
    (tmp_path / "test_mine.py").write_text(HEADER + wrong + tests)
    command = [sys.executable, "-m", "pytest", "-v"]
    out = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False).stdout
    for expected in ("SMX-4-float64] FAILED", "GEN-1-float64] PASSED", "SMX-5-float64] SKIPPED"):
        assert f"[softmax-{expected}" in out


def test_explain(tspec):
    status, out, _ = tspec("explain", "att-1")
    assert status == 0
    assert out.startswith("ATT-1 MUST: attention is equation 1 (§3.2.1)")
    assert "softmax(Q Kᵀ / √d_k) V" in out
    assert "x + Sublayer(LayerNorm(x))" in tspec("explain", "norm_placement=pre")[1]
    assert len(tspec("explain")[1].splitlines()) == len(requirements()) + len(VARIANTS) + len(
        FAULTS
    )
    assert "Remedy: fill with -inf." in tspec("explain", "mask-fill-zero")[1]
    status, _, error = tspec("explain", "activations")
    assert (status, error) == (
        2,
        "tspec: no requirement, variant or fault 'activations'; did you mean activation?\n",
    )


def test_output_is_utf_8_whatever_the_locale(tspec_process):
    done = tspec_process("explain", "ATT-1", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, "√" in done.stdout.decode()) == (0, True)
