"""Kernels get a true verdict with no options. Triton's run through its interpreter."""

import runpy
import sys

import pytest
import torch

from kernel_plants import BY_FAULT, KernelPlant
from transformer_conformance import verify

ENTRY = "    return _Attention.apply("
HALF_ONLY = "    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[3] in (32, 64)\n"


def check(target, *checks, **options):
    (report,) = verify(target, profile="quick", checks=checks, **options).components
    return report


def statuses(report):
    return {result.requirement: result.status for result in report.checks}


def edited(folder, *edits, component="attention"):
    return KernelPlant(component, edits=edits).write(folder)


def test_a_function_and_its_wrapper_are_one_correct_kernel(tmp_path):
    report = verify(edited(tmp_path), profile="quick", dtypes=["float16"])
    (attention,) = report.components
    assert (report.verdict, attention.name, report.unjudged) == ("conforms", "attention", ())
    laws = ["GEN-4", *(f"KER-{number}" for number in range(9, 14))]
    assert {statuses(attention)[name] for name in laws} == {"passed"}


def test_a_kernel_with_no_backward_pass_is_said_to_have_none(tmp_path):
    report = check(edited(tmp_path, component="softmax"))
    assert (report.verdict, statuses(report)["GEN-4"]) == ("conforms", "not run")
    assert report.conventions["kernel"].endswith("it has no backward pass")


@pytest.mark.parametrize("fault", BY_FAULT)
def test_each_fault_is_named(fault, tmp_path):
    plant = BY_FAULT[fault]
    report = check(plant.write(tmp_path), plant.requirement, dtypes=["float32"])
    assert (report.verdict, report.findings[0].cause.faults) == ("fails", (fault,))


def test_what_it_accepts_is_found_and_reported(tmp_path):
    whole_tiles = "    assert q.shape[2] % 32 == 0 and q.shape == k.shape == v.shape\n"
    report = check(edited(tmp_path, ENTRY, HALF_ONLY + whole_tiles + ENTRY), "ATT-1", "KER-9")
    assert statuses(report) == {"ATT-1": "passed", "KER-9": "passed"}
    accepts = report.conventions["accepts"]
    assert accepts.startswith("float16; widths 32, 64, and not")
    assert "as many queries as keys; a length of 32" in accepts
    assert "bfloat16 was not run" in report.conventions["kernel"]


def test_very_long_sequences_are_judged_on_sampled_rows(tmp_path):

    alone = "    assert q.shape == k.shape and q.shape[2] % 64 == 0\n" + ENTRY
    edits = ENTRY, alone, "(64, 128)", "(512,)"
    assert statuses(check(edited(tmp_path, *edits), "KER-14")) == {"KER-14": "passed"}
    late = "_load(Q, sq, rows, m", "_load(Q, sq, rows % 32768, m"
    (finding,) = check(edited(tmp_path, *edits, *late), "KER-14").findings
    assert finding.message.startswith("with 40,960 keys")


@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        (("x.max())", "x.max()).to(tl.bfloat16)"), "computes wrongly in bfloat16"),
        (("tl.exp(", "tl.extra.libdevice.exp("), "cannot run it"),
        (("    y = ", "    if x.numel():\n        return x.softmax(-1)\n    y = "), "launches its"),
    ],
)
def test_a_kernel_that_the_interpreter_has_not_run_is_unverified(edits, reason, tmp_path):
    report = check(edited(tmp_path, *edits, component="softmax"))
    assert report.verdict == "unverified"
    assert reason in report.reason


def test_the_interpreter_is_still_wrong_in_bfloat16(tmp_path, monkeypatch):
    """When this fails, bfloat16 may be ready to be judged."""
    path = edited(
        tmp_path, ".to(tl.float32)", "", "tl.exp(x - x.max())", "x * x", component="softmax"
    )
    from transformer_conformance.libraries import load_library, triton_interpreter

    monkeypatch.setattr(triton_interpreter, "_require_exact", lambda dtype: None)
    x = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
    with load_library("triton", "cpu").hosting():
        shares = runpy.run_path(str(path))["softmax"]
        half, brain = shares(x.half()).float(), shares(x.bfloat16()).float()
    assert torch.allclose(half, x * x / 30, atol=0.01)
    assert not torch.allclose(brain, x * x / 30, atol=0.01)


BLOCK = "tl.make_block_ptr(X + row * width, (width,), (1,), (0,), (BLOCK,), (0,))"


@pytest.mark.parametrize(("checked", "verdict"), [("(0,)", "conforms"), ("()", "fails")])
def test_block_pointers_are_run_and_guarded(checked, verdict, tmp_path):
    load = 'tl.load(X + row * width + columns, columns < width, float("-inf"))'
    block = f"tl.where(columns < width, tl.load({BLOCK}, boundary_check={checked}), -1e4)"
    path = edited(tmp_path, load, block, component="softmax")
    assert check(path, "SMX-1", dtypes=["float32"]).verdict == verdict


def test_a_live_kernel_is_verified_and_leaves_nothing_changed(tmp_path):
    softmax = runpy.run_path(str(edited(tmp_path, component="softmax")))["softmax"]
    empty = torch.empty
    assert statuses(check(softmax, "KER-9")) == {"KER-9": "passed"}
    assert torch.empty is empty
    assert not torch.zeros(1).is_cuda


def test_without_triton_the_report_names_the_extra(tmp_path, monkeypatch):
    path = edited(tmp_path, component="softmax")
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "[triton]" in check(path).reason


FLEX = """
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

fused = torch.compile(flex_attention)

def attention(q, k, v):
    assert q.is_cuda
    mask = create_block_mask(lambda b, h, i, j: {}, None, None, q.shape[2], k.shape[2], "cuda")
    return fused(q, k, v, block_mask=mask)
"""


@pytest.mark.parametrize(("rule", "passes"), [("j <= i", True), ("j <= i + 1", False)])
def test_flex_attention(rule, passes, tmp_path):
    (path := tmp_path / "flex.py").write_text(FLEX.format(rule))
    report = check(path, "ATT-1", dtypes=["float32"], expect={"causality": "built_in"})
    assert statuses(report) == {"ATT-1": "passed" if passes else "broken"}


FUNCTION = """
import torch

class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.softmax(-1))
        return y

    @staticmethod
    def backward(ctx, up):
        (y,) = ctx.saved_tensors
        {}

def softmax(x):
    return Fused.apply(x)
"""


@pytest.mark.parametrize(
    ("backward", "status"),
    [
        ("return y * (up - (up * y).sum(-1, keepdim=True))", "passed"),
        ("return y * up", "broken"),
        ("raise NotImplementedError", "not run"),
    ],
)
def test_an_autograd_function_in_plain_pytorch(backward, status, tmp_path):
    (path := tmp_path / "fused.py").write_text(FUNCTION.format(backward))
    assert statuses(check(path, "GEN-4", dtypes=["float32"])) == {"GEN-4": status}
