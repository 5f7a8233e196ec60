"""`verify(model, example=...)`: whole models, judged by observing one call."""

import copy
import random

import pytest
import torch
from torch import nn

from observed_plants import MODELS, PLANTS, Plant, build, is_named, renamed
from transformer_conformance import conformance_tests, verify
from transformer_spec import InputError

IDS = torch.arange(24).view(2, 12) * 7 % 45 + 4
MEASURED = {
    "translator": "3 layers, post-norm (layer, eps 1e-06), causal, 4 heads, cross-attention",
    "decoder": "causal within 12, 4 heads over 2, QK-norm, rotary (halves, base 500,000)",
    "gpt": "ALiBi (slopes 0.25 to 0.00391), GELU, tied",
    "latent": "llama3 scaling by 8), output gate, 2 of 4 experts (sigmoid, renormalised)",
    "parallel": "parallel blocks, bidirectional, 4 heads, a learned bias for each distance",
}


def judged(name, plant=None, **settings):
    model, example = build(name, plant)
    return verify(model, example=example, **settings)


def faults(report):
    return {fault for x in report.components[0].findings if x.cause for fault in x.cause.faults}


@pytest.mark.parametrize("name", MODELS)
def test_a_sound_model_passes_and_is_described_whatever_its_names(name):
    model, example = build(name, rewrite=renamed)
    report, size = verify(model, example=example), sum(x.numel() for x in model.parameters())
    assert report.exit_code == 0, str(report)
    assert MEASURED[name] in " ".join(report.measured)
    assert f"{size:,} of {size:,} parameters" in report.measured[-1]


# The report card has all of them.
@pytest.mark.parametrize("plant", PLANTS[::3], ids=lambda plant: plant.fault)
def test_a_fault_in_one_layer_is_named_there(plant):
    model, example = build(plant.model, plant, renamed if " " not in plant.fault else str)
    report = verify(model, example=example)
    assert (report.exit_code, is_named(plant, report)) == (1, True), str(report)


def test_one_fault_does_not_hide_a_second_in_the_same_attention():
    old = " / math.sqrt(WIDTH // HEADS)\n        scores = scores.masked_fill(~mask, -math.inf)"
    new = " / math.sqrt(WIDTH)\n        scores = scores.masked_fill(~mask, 0)"
    report = judged("translator", Plant("", "translator", "decoder", old, new))
    assert faults(report) == {"scale-d-model", "mask-fill-zero"}


def test_what_differs_is_accepted_by_the_line_that_its_finding_gives():
    halved = Plant("", "decoder", "", "HEAD**-0.5", "HEAD**-0.5 * 0.7")
    report = judged("decoder", halved)
    (finding,) = report.components[0].findings
    assert (report.verdict, finding.accept) == ("differs", "--expect score_multiplier=0.7")
    assert judged("decoder", halved, expect={"score_multiplier": 0.7}).exit_code == 0
    assert judged("decoder", expect={"score_multiplier": 0.7}).verdict == "fails"


def test_the_model_and_the_random_state_come_back_untouched():
    model, example = build("gpt")
    layer = model.decoder[1]
    layer.register_buffer("calls", torch.zeros(()))
    layer.register_forward_hook(lambda module, *_: setattr(module, "calls", module.calls.add_(1)))
    nn.init.zeros_(layer.down.weight)
    model(*example).sum().backward()
    layer.eval()
    before = copy.deepcopy(model.state_dict()), [x.grad.clone() for x in model.parameters()]
    modes = [module.training for module in model.modules()]
    states = torch.get_rng_state(), random.getstate()

    assert verify(model, example=example).exit_code == 0
    after = model.state_dict(), [x.grad for x in model.parameters()]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]


@pytest.mark.parametrize(
    ("name", "dtype"), [("decoder", "bfloat16"), ("latent", "bfloat16"), ("gpt", "float64")]
)
def test_another_dtype_is_judged_on_a_copy(name, dtype):
    model, example = build(name)
    report = verify(model, example=example, dtypes=[dtype])
    assert {check.dtype for check in report.components[0].checks} == {dtype}
    assert (report.exit_code, next(model.parameters()).dtype) == (0, torch.float32), str(report)


def test_a_fault_shows_under_autocast():
    plant = next(plant for plant in PLANTS if plant.fault == "latent-scale-partial")
    with torch.autocast("cpu", torch.bfloat16):
        assert faults(judged("latent", plant)) == {"latent-scale-partial"}


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Parameter(torch.zeros(2, base.out_features))

    def forward(self, x):
        return self.base(x) + 8 * (self.down(x) @ self.up)


def test_a_low_rank_bypass_counts_as_a_part_of_its_matrix():
    model, example = build("gpt")
    for layer in model.decoder:
        layer.qkv, layer.up = LowRank(layer.qkv), LowRank(layer.up)
    report = verify(model, example=example)
    assert (report.exit_code, MEASURED["gpt"] in report.measured[0]) == (0, True), str(report)


def test_a_part_that_the_spec_lacks_is_named_and_the_rest_is_still_judged():
    model, example = build("gpt")
    model.decoder[0].attend = lambda x, o=model.decoder[0].o: o(x.tanh().cumsum(1))
    del model.decoder[0].qkv
    report = verify(model, example=example)
    assert report.exit_code == 2
    assert "a mixing of positions at decoder.0" in report.components[0].reason
    assert verify(model, example=example, expect={"other_parts": "present"}).exit_code == 0
    model.decoder[2].feed = lambda x, layer=model.decoder[2]: layer.down(layer.up(x))
    assert "activation-missing" in faults(verify(model, example=example))


def test_a_module_that_never_ran_is_no_pass():
    model, example = build("gpt")
    model.pictures = nn.Linear(3, 3)
    report = verify(model, example=example)
    assert (report.exit_code, [x.name for x in report.unjudged if x.blocks]) == (2, ["pictures"])


def test_pytorchs_own_layers_pass_with_positions_first_and_a_mask_for_each_head():
    torch.manual_seed(0)
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24), 2, None, False)
    later = torch.ones(6, 9, 9, dtype=torch.bool).triu(1)
    report = verify(layers, example={"src": torch.randn(9, 3, 16), "mask": later})
    assert (report.exit_code, "causal, 2 heads" in report.measured[0]) == (0, True), str(report)


def test_a_result_that_is_scaled_to_length_1_passes():
    model, example = build("gpt")
    model.forward = lambda ids, whole=model.forward: nn.functional.normalize(whole(ids).mean(1))
    report = verify(model, example=example)
    assert report.exit_code == 0, str(report)


def test_a_padding_mask_that_is_ignored_is_found():
    model, (ids,) = build("gpt")
    model.forward = lambda ids, real, whole=model.forward: whole(ids)
    on_the_left = (torch.arange(10) >= 2).expand(2, -1)
    assert faults(verify(model, example=(ids, on_the_left))) == {"mask-ignored"}
    assert verify(model, example=(ids, on_the_left.flip(1))).exit_code == 0


def test_bad_input_names_its_cause():
    model, _ = build("gpt")
    with pytest.raises(InputError, match="build it first"):
        verify(type(model), example=(IDS,))
    with pytest.raises(InputError, match="tuple of arguments"):
        verify(model, example="hello")
    report = verify(model, example=(IDS + 1000,))
    assert (report.exit_code, "IndexError" in report.components[0].reason) == (2, True)


def test_an_example_gives_pytest_tests_that_fail_where_the_report_does():
    plant = next(plant for plant in PLANTS if plant.fault == "alibi-reversed")
    model, example = build(plant.model, plant)
    tests = {
        x.id: x.values[0] for x in conformance_tests(model, example=example).pytestmark[0].args[1]
    }
    tests["Model-transformer-MSK-4-float32"]()
    with pytest.raises(pytest.fail.Exception, match="alibi-reversed"):
        tests["Model-transformer-KER-3-float32"]()
