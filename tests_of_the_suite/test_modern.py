"""Today's kernels and decoders, and kernels that take only some sizes."""

import pytest
import torch

import zoo
from plants import SPECIMENS
from transformer_conformance import verify
from transformer_spec import Adapter, InputError

MODERN = SPECIMENS / "modern.py"


def passed(report):
    return {check.requirement for check in report.checks if check.status == "passed"}


def test_a_kernel_with_every_feature_conforms_in_every_dtype():
    (report,) = verify(
        zoo.build(style="kernel"), components=["attention"], profile="quick"
    ).components
    assert [f for f in report.findings if f.requirement != "ATT-3"] == []
    assert passed(report) >= {f"KER-{n}" for n in range(1, 8)}


def test_a_feature_that_a_kernel_lacks_is_not_asked_for():
    (report,) = verify(zoo.build(), components=["attention"], checks=["ATT-1", "KER-4"]).components
    assert {check.requirement for check in report.checks} == {"ATT-1"}


@pytest.mark.parametrize(
    ("name", "requirements", "variants"),
    [
        ("flash_attention", {"KER-1", "KER-2", "KER-3", "KER-4", "KER-5", "KER-7"}, {}),
        ("sliding_attention", {"KER-4"}, {}),
        ("RMSNorm", {"RMS-1"}, {}),
        ("SwiGLU", {"GLU-1"}, {}),
        (
            "Llama",
            {"ROT-1", "GEN-8", "MSK-4"},
            {"attention_bias": "present", "rotary_pairs": "halves", "rotary_base": 500_000}
            | {"norm_placement": "pre", "final_norm": "present", "embedding_gain": "absent"}
            | {"stacks": "decoder_only"},
        ),
    ],
)
def test_it_is_verified_with_no_adapter(name, requirements, variants):
    (report,) = verify(f"{MODERN}:{name}", profile="quick", dtypes=["float32"]).components
    assert (report.findings, report.reason, report.variants) == ([], "", variants)
    assert passed(report) >= requirements


def test_a_cache_that_loses_the_rotary_offset_is_named():
    adapter = zoo.build("offset lost")
    adapter.components = {"rotary_decoder": adapter.components["rotary_decoder"]}
    (report,) = verify(adapter, profile="quick", dtypes=["float32"]).components
    named = {(f.requirement, f.cause.faults) for f in report.findings}
    assert named == {(name, ("rotary-offset-lost",)) for name in ("MOD-2", "LLM-2")}


def fussy_attention(q, k, v):
    if q.shape[-1] not in (16, 32) or v.shape[-1] not in (16, 32) or k.shape[-2] != v.shape[-2]:
        raise RuntimeError("no kernel for this size")
    return torch.softmax(q @ k.mT / q.shape[-1] ** 0.5, -1) @ v


def test_an_axis_can_be_held_to_the_sizes_that_a_kernel_has():
    adapter, options = Adapter("torch"), {"dtypes": ["float32"], "profile": "quick"}
    adapter.components["attention"] = fussy_attention
    assert verify(adapter, **options).verdict == "fails"
    for target in (adapter, fussy_attention):
        assert verify(target, shape={"d_k": [16, 32]}, **options).verdict == "conforms"


@pytest.mark.parametrize("shape", [{"width": 8}, {"d_k": 0}, {"d_k": []}, {"d_k": "8"}])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(InputError, match=r"no axis|whole number"):
        verify(shape=shape)
