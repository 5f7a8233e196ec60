"""The registered targets, under the suite."""

import pytest
import torch
from torch import nn

from transformer_adapters import bundled
from transformer_conformance import verify
from transformer_spec.protocols import PROTOCOLS
from transformer_torch import kernels


def test_the_bundled_model_has_every_component_but_the_extensions():
    assert set(bundled.adapter.components) == set(
        list(PROTOCOLS)[: list(PROTOCOLS).index("rotary")]
    )


def test_the_kernel_for_cuda_conforms_on_the_cpu_too(monkeypatch):
    monkeypatch.setattr(kernels, "attention", kernels.fused_attention)
    report = verify(components=["attention", "transformer"], profile="quick")
    assert report.verdict == "conforms", str(report)


@pytest.mark.parametrize("target", ["bundled.onnx", "bundled.int8"])
def test_the_traced_model_conforms(target):
    report = verify(target, expect={"output_form": "log_probabilities"}, profile="quick")
    assert report.verdict == "conforms", str(report)


@pytest.mark.parametrize(
    ("component", "expected"),
    [
        ("attention", set()),
        ("multi_head_attention", {("MSK-7", "float32", "fragile")}),
        ("layer_norm", set()),
        ("encoder_layer", {("GEN-5", "float32", "fails"), ("MSK-7", "float32", "fragile")}),
        ("decoder_layer", {("MSK-7", "float32", "fragile")}),
        ("transformer", set()),
        ("label_smoothed_loss", {("LOSS-1", "float16", "fragile")}),
        ("adam", set()),
        ("lstm_cell", set()),
        ("bidirectional_encoder", set()),
    ],
)
def test_the_findings_in_torch_nn(component, expected):
    (report,) = verify("torch.nn", components=[component]).components
    assert {(f.requirement, f.dtype, f.verdict) for f in report.findings} == expected
    assert not report.reason


def test_those_findings_are_real_without_the_suite():
    x, empty_row = torch.ones(1, 2, 4), torch.tensor([[True, True], [False, False]])
    attention = nn.MultiheadAttention(4, 2, batch_first=True).eval()
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    decoder = nn.TransformerDecoderLayer(4, 2, 8, batch_first=True).eval()

    def nans():
        outputs = [
            attention(x, x, x, attn_mask=empty_row, need_weights=w)[0] for w in (True, False)
        ]
        outputs += [
            encoder(x, torch.full((2, 2), 0.5)),
            encoder(x, empty_row),
            decoder(x, x, empty_row),
        ]
        return [bool(output.isnan().any()) for output in outputs]

    assert nans() == [True, False, False, False, False]
    with torch.no_grad():
        assert nans() == [True] * 5
    logits = torch.zeros(1, 37_000, dtype=torch.float16)
    assert nn.functional.cross_entropy(logits, torch.tensor([1]), label_smoothing=0.1).isinf()
