"""A catalogued fault is named, once. Any other gets no cause."""

import pytest

import zoo
from transformer_conformance import verify
from transformer_conformance.checks import COMPONENTS
from transformer_conformance.faults import FAULTS

WRITTEN_AS = {
    "scale-d-model": "scale by d_model",
    "heads-reshaped": "heads by reshape",
    "softmax-axis": "softmax axis",
    "keys-reshaped": "keys by reshape",
    "scale-missing": "no scale",
    "scale-d-k": "scale by d_k",
    "mask-ignored": "mask ignored",
    "masks-misaligned": "masks tiled over heads",
    "mask-fill-zero": "zero fill",
    "mask-after-softmax": "mask after softmax",
    "causal-off-by-one": "sees one ahead",
    "sample-variance": "sample variance",
    "eps-outside-root": "eps outside",
    "variance-not-rooted": "no root",
    "mean-kept": "no centring",
    "residual-after-norm": "residual from the norm",
    "residual-missing": "no residual",
    "activation-missing": "linear",
    "gain-missing": "no gain",
    "exponent-doubled": "exponent doubled",
    "frequencies-unpaired": "unpaired",
    "frequency-base": "base 1000",
    "cosine-first": "cosine first",
    "positions-by-batch": "sequence first",
    "input-not-shifted": "not shifted",
    "padding-counted": "padding counted",
    "padding-trained": "padding trained",
    "step-off-by-one": "step from zero",
    "adam-default-beta": "default beta",
    "adam-default-eps": "default eps",
    "adam-uncorrected": "no correction",
}


def examine(adapter, component):
    """With no other component to lean on."""
    adapter.components = {component: adapter.components[component]}
    checks = [check.requirement for check in COMPONENTS[component].checks if check.telling]
    (report,) = verify(adapter, checks=checks, dtypes=["float32"], profile="quick").components
    return report, report.findings[0].cause


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_named(name):
    component = "attention" if name == "mask-ignored" else FAULTS[name].part
    report, cause = examine(zoo.build(WRITTEN_AS[name]), component)
    assert (cause.faults, report.variants) == ((name,), {})


@pytest.mark.parametrize(
    ("component", "name"),
    [
        ("decoder_layer", "sample-variance"),
        ("encoder_layer", "heads-reshaped"),
        ("transformer", "exponent-doubled"),
    ],
)
def test_a_fault_is_named_deep_inside_and_beside_variants(component, name):
    variants = {"norm_placement": "pre", "activation": "gelu", "norm_eps": 1e-5}
    report, cause = examine(zoo.build(WRITTEN_AS[name], **variants), component)
    assert (cause.faults, report.variants) == ((name,), variants)


@pytest.mark.parametrize(
    ("component", "fault"),
    [
        ("feed_forward", "leaky"),
        ("attention", "last tile"),
        ("softmax", "weak fill"),
        ("encoder_layer", "leaky"),
    ],
)
def test_a_fault_in_no_catalogue_fails_with_no_cause(component, fault):
    report, cause = examine(zoo.build(fault), component)
    assert (report.verdict, cause) == ("fails", None)
    assert "cause" not in report.to_json()["findings"][0]


def test_the_innermost_part_takes_the_blame():
    components = ["layer_norm", "encoder_layer"]
    report = verify(zoo.build("sample variance"), components=components, profile="quick")
    inner, outer = (entry["findings"][0] for entry in report.to_json()["components"])
    assert (inner["through"], outer["through"]) == ([], ["layer_norm"])
    assert inner["cause"] == outer["cause"] == FAULTS["sample-variance"].cause
    assert str(report).count(inner["cause"]) == 1
