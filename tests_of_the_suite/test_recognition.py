"""Lone functions and classes are recognised by behaviour, and no verdict follows from a name."""

import ast
from pathlib import Path

import pytest

from plants import PAPER, PLANTS
from transformer_conformance import verify
from transformer_conformance.checks import COMPONENTS

FORMULAS = [c.requirement for part in COMPONENTS.values() for c in part.checks if c.is_formula]
TORCH = "import math\nimport torch\nfrom torch import nn\nfrom torch.nn import functional as F\n"
PARTS = {
    "softmax": "softmax",
    "attention": "attention",
    "causal_mask": "causal_mask",
    "MultiHeadAttention": "multi_head_attention",
    "LayerNorm": "layer_norm",
    "FeedForward": "feed_forward",
    "Embedding": "embedding",
    "PositionalEncoding": "positional_encoding",
    "EncoderLayer": "encoder_layer",
    "DecoderLayer": "decoder_layer",
}


@pytest.fixture
def check(tmp_path):
    def run(text, name="", **options):
        (path := Path(tmp_path, "model.py")).write_text(TORCH + text)
        options = {"profile": "quick", "dtypes": ["float32"], **options}
        return verify(f"{path}:{name}" if name else path, **options)

    return run


def renamed(text, names):
    tree = ast.parse(text)
    for node in ast.walk(tree):
        for field in ("id", "name", "arg"):
            if getattr(node, field, None) in names:
                setattr(node, field, names[getattr(node, field)])
    return ast.unparse(tree)


def faults(report):
    findings = (finding for part in report.components for finding in part.findings)
    return {name for finding in findings if finding.cause for name in finding.cause.faults}


@pytest.mark.parametrize("name", PARTS)
def test_a_part_is_known_without_its_name(check, name):
    text = renamed(PAPER, {own: f"thing{index}" for index, own in enumerate(PARTS)})
    (part,) = check(text, f"thing{list(PARTS).index(name)}", checks=FORMULAS).components
    assert (part.component, part.verdict) == (PARTS[name], "conforms")


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ("sample-variance", "FeedForwardBlock"),
        ("scale-multiplied", "split_and_test"),
        ("heads-reshaped", "RotaryMLP"),
        ("exponent-doubled", "Dropin"),
    ],
)
def test_a_misleading_name_hides_no_fault(check, fault, name):
    report = check(renamed(PLANTS[fault].text(), {PLANTS[fault].name: name}), name, checks=FORMULAS)
    assert (report.verdict, faults(report)) == ("fails", {fault})


UNNAMED = """
import {module} as xp
def mix({arrays}, m=None):
    s = xp.exp(a @ b.swapaxes(-1, -2) / a.shape[-1] ** 0.5)
    s = s if m is None else s * m
    return s / s.sum(-1)[..., None] @ c
"""


@pytest.mark.parametrize(
    ("module", "arrays"), [("numpy", "a, b, c"), ("torch", "c, b, a"), ("jax.numpy", "b, c, a")]
)
def test_the_roles_of_unnamed_arrays_and_of_a_mask_are_probed(check, module, arrays):
    (part,) = check(UNNAMED.format(module=module, arrays=arrays), checks=["GEN-1"]).components
    assert (part.component, part.verdict) == ("attention", "conforms")
    assert all(text in part.conventions["called"] for text in ("a=query", "b=key", "m=mask"))


@pytest.mark.parametrize(
    "text",
    [
        "def unit(x):\n    return F.normalize(x, dim=-1)",
        "def squash(x):\n    return x.sigmoid()",
        "def blend(a, b, c):\n    return a * b + c",
        "def cosines(length, dim):\n"
        "    return torch.outer(torch.arange(length), 0.5 ** torch.arange(dim)).cos()",
    ],
)
def test_other_math_is_no_component(check, text):
    report = check(text)
    assert (report.components, len(report.unjudged)) == ((), 1)


def test_what_could_be_meant_differs_until_it_is_accepted(check):
    text, options = PLANTS["scale-missing"].text(), {"checks": ["ATT-1"]}
    report = check(text, "attention", **options)
    assert (report.verdict, report.exit_code, faults(report)) == ("differs", 1, {"scale-missing"})
    key = report.components[0].findings[0].accept.split('"')[1]
    assert check(text, "attention", known={key: "as in T5"}, **options).exit_code == 0


def test_one_fault_does_not_hide_a_second(check):
    text = PLANTS["scale-multiplied"].text().replace("~mask & alive", "~mask")
    assert faults(check(text, "attention")) == {"scale-multiplied", "empty-rows"}


RESHAPED = """
class Mixer(nn.Module):
    def __init__(self, d_model, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(d_model)
        self.q, self.k, self.v, self.o = (nn.Linear(d_model, d_model) for _ in range(4))

    def forward(self, x):
        shape = len(x), self.heads, x.shape[1], -1
        y = F.scaled_dot_product_attention(*(f(x).reshape(shape) for f in (self.q, self.k, self.v)))
        return self.norm(x + self.o(y.reshape(x.shape)))
"""


def test_the_smallest_input_shows_the_fault_and_not_a_variant(check):
    (finding,) = check(RESHAPED, checks=["MHA-1"]).components[0].findings
    assert finding.cause.faults == ("heads-reshaped",)
    assert "length=1," not in finding.smallest


def test_tables_of_angles_are_not_taken_for_keys_and_values(check):
    text = RESHAPED.replace("(self, x)", "(self, x, cos, sin)").replace("f(x)", "f(x * cos + sin)")
    assert check(text).verdict == "unverified"


def test_a_default_that_is_no_length_is_left_alone(check):
    text = """
def waves(length, d_model, max_wait=10000):
    angles = torch.arange(length)[:, None] / max_wait ** (torch.arange(0, d_model, 2) / d_model)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
"""
    assert check(text, checks=["POS-1"]).verdict == "conforms"


def test_weights_that_wait_for_a_checkpoint_are_no_fault(check):
    text = """
class Lookup(nn.Module):
    def __init__(self, vocab_size, d_model):
        super().__init__()
        self.rows = nn.Parameter(torch.empty(vocab_size, d_model), requires_grad=False)

    def forward(self, tokens):
        return self.rows[tokens] * self.rows.shape[1] ** 0.5
"""
    assert check(text).verdict == "conforms"
    assert "uninitialised" in faults(check(text.replace(", requires_grad=False", "")))


def test_a_schedule_may_be_advanced_by_a_second_method(check):
    text = """
class Scheduled:
    def __init__(self, optimizer, d_model, warmup):
        self.inner, self.d_model, self.warmup, self.n = optimizer, d_model, warmup, 0

    def step(self):
        self.inner.step()

    def update(self):
        self.n += 1
        rate = self.d_model**-0.5 * min(self.n**-0.5, self.n * self.warmup**-1.5)
        self.inner.param_groups[0]["lr"] = rate
"""
    assert check(text).verdict == "conforms"


def test_an_rms_norm_may_have_no_gain(check):
    report = check("def norm(x):\n    return x * (x.square().mean(-1, True) + 1e-6).rsqrt()")
    assert (report.verdict, report.components[0].variants) == ("variant", {"norm_gain": "absent"})


def test_a_norm_uses_the_parameters_that_it_has(check):
    report = check(PAPER.replace(" + self.bias", ""), "LayerNorm")
    assert [finding.message for finding in report.components[0].findings] == ["bias is never used"]


def test_a_softmax_that_is_not_normalised_fails(tmp_path):
    text = "import numpy as np\ndef softmax(x):\n    return np.exp(x - x.max(-1, keepdims=True))\n"
    (path := tmp_path / "model.py").write_text(text)
    (report,) = verify(path, profile="quick").components
    assert (report.verdict, "SMX-2" in {x.requirement for x in report.findings}) == ("fails", True)
