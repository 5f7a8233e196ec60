"""A catalogued fault is named, once. Any other gets no cause."""

import pytest

import zoo
from kernel_plants import BY_FAULT
from planted import named_in
from plants import PAPER, PLANTS
from transformer_conformance import verify
from transformer_conformance.checks import COMPONENTS
from transformer_conformance.faults import FAULTS

WRITTEN_AS = {
    "sample-variance": "sample variance",
    "heads-reshaped": "heads by reshape",
    "exponent-doubled": "exponent doubled",
}
ONLY_IN_HALF = {
    "mask-fill-overflows": "float16",
    "eps-vanishes": "float16",
    "half-accumulator": "bfloat16",
    "angles-imprecise": "bfloat16",
    "table-not-cast": "bfloat16",
    "rotary-frequencies-rounded": "bfloat16",
}


def examine(adapter, component):
    """With no other component to lean on."""
    adapter.components = {component: adapter.components[component]}
    checks = [check.requirement for check in COMPONENTS[component].checks if check.telling]
    (report,) = verify(adapter, checks=checks, dtypes=["float32"], profile="quick").components
    return report, report.findings[0].cause


def test_a_fault_that_is_not_planted_here_is_one_of_whole_models_or_scripts():
    assert (
        FAULTS.keys() - PLANTS.keys() - BY_FAULT.keys() - named_in("observing", "watching") == set()
    )


@pytest.mark.parametrize("name", PLANTS)
def test_each_fault_is_named(name, tmp_path):
    target, options = PLANTS[name].target(tmp_path)
    dtypes = [ONLY_IN_HALF.get(name, "float32")]
    (report,) = verify(target, profile="quick", dtypes=dtypes, **options).components
    assert (name,) in {finding.cause.faults for finding in report.findings if finding.cause}


def test_a_fault_of_value_is_named_in_half_precision_too(tmp_path):
    target, _ = PLANTS["scale-d-model"].target(tmp_path)
    report = verify(target, checks=["MHA-1"], dtypes=["bfloat16"])
    assert report.components[0].findings[0].cause.faults == ("scale-d-model",)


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
        ("softmax", "tempered"),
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


@pytest.mark.parametrize(
    ("old", "new", "through"),
    [
        ("-math.inf", "0", "through    attention [mask-fill-zero]: fails"),
        ("query.size(-1))", "query.size(-1) + 1)", "through    attention: differs"),
    ],
)
def test_layers_do_not_repeat_the_blame_for_a_part_named_or_not(tmp_path, old, new, through):
    (path := tmp_path / "model.py").write_text(PAPER.replace(old, new))
    components = ["attention", "multi_head_attention", "encoder_layer"]
    text = str(verify(path, components=components, profile="quick", dtypes=["float32"]))
    assert (
        text.count("differs from the reference"),
        text.count("replay"),
        text.count(through),
    ) == (1, 1, 2)
