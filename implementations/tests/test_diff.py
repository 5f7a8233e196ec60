"""`tspec diff` on a trained model. With $TSPEC_RUN, on that run in place of the toy one."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional

from transformer_conformance import diff
from transformer_torch import kernels
from transformer_torch.run_folder import RunFolder

SOURCE, TARGET = [14, 9, 21, 30, 17, 3], [2, 25, 11, 33, 19]


def attending(query=lambda q, a: q, mask=lambda m: m, split=None, join=kernels.join_heads):
    def plant(layer, part):
        attention = getattr(layer, part)

        def attend(x, projected, given):
            given = given.unsqueeze(-3) if isinstance(given, torch.Tensor) else given
            q = query((split or kernels.split_heads)(x @ attention.w_q, attention.heads), attention)
            return join(kernels.attention(q, *projected, mask(given))) @ attention.w_o

        attention.attend = attend

    return plant


def normalising(formula):
    def plant(layer, part):
        norm = getattr(layer, f"{part}_norm")
        norm.forward = lambda x: norm.gain * formula(x - x.mean(-1, True)) + norm.bias

    return plant


def transforming(activation=torch.relu, bias=1):
    def plant(layer, part):
        own = layer.feed_forward
        own.forward = lambda x: activation(x @ own.w_1 + own.b_1) @ own.w_2 + bias * own.b_2

    return plant


SAMPLE_VARIANCE = normalising(lambda x: x / (x.var(-1, keepdim=True) + 1e-6).sqrt())
UNSCALED = attending(lambda q, a: q * q.shape[-1] ** 0.5)
BY_D_MODEL = attending(lambda q, a: q / a.heads**0.5)
JOINED_BY_RESHAPE = attending(join=lambda x: x.reshape(len(x), x.shape[2], -1))
FAULTS = [
    ("encoder", "self_attention", UNSCALED, "scale-missing"),
    ("encoder", "self_attention", BY_D_MODEL, "scale-d-model"),
    ("encoder", "self_attention", JOINED_BY_RESHAPE, "heads-reshaped"),
    ("encoder", "self_attention", SAMPLE_VARIANCE, "sample-variance"),
    ("encoder", "self_attention", attending(mask=lambda m: "causal"), None),
    ("encoder", "feed_forward", transforming(lambda x: x), "activation-missing"),
    ("encoder", "feed_forward", transforming(bias=0), None),
    (
        "encoder",
        "feed_forward",
        transforming(partial(functional.leaky_relu, negative_slope=0.01)),
        None,
    ),
    ("encoder", "feed_forward", SAMPLE_VARIANCE, "sample-variance"),
    ("decoder", "self_attention", attending(mask=lambda m: None), "mask-ignored"),
    (
        "decoder",
        "self_attention",
        attending(mask=lambda m: torch.ones(5, 5).tril(1) > 0),
        "causal-off-by-one",
    ),
    ("decoder", "self_attention", attending(lambda q, a: q / q.shape[-1] ** 0.5), "scale-d-k"),
    ("decoder", "self_attention", BY_D_MODEL, "scale-d-model"),
    ("decoder", "cross_attention", UNSCALED, "scale-missing"),
    ("decoder", "cross_attention", JOINED_BY_RESHAPE, "heads-reshaped"),
    ("decoder", "cross_attention", attending(lambda q, a: q.flip(1)), None),
    ("decoder", "cross_attention", attending(lambda q, a: q * 1.01), None),
    ("decoder", "cross_attention", SAMPLE_VARIANCE, "sample-variance"),
    ("decoder", "feed_forward", transforming(functional.gelu), None),
    ("decoder", "feed_forward", normalising(lambda x: x / (x.std(-1, False, True) + 1e-3)), None),
]


@pytest.fixture
def trained(request):
    return Path(os.environ.get("TSPEC_RUN") or request.getfixturevalue("run"))


def dumped(model, path, skip=()):
    """What a port would write."""
    arrays = {"source": torch.tensor([SOURCE, [*SOURCE[:3], 0, 0, 0]])}
    arrays["decoder_input"] = torch.tensor([TARGET, TARGET[::-1]])
    for name, module in model.named_modules():
        if name.endswith("_norm"):
            record = partial(lambda n, _, __, y: arrays.update({n: y}), name.removesuffix("_norm"))
            module.register_forward_hook(record)
    with torch.no_grad():
        arrays["logits"] = model(arrays["source"], arrays["decoder_input"])
    save_file({name: x for name, x in arrays.items() if name not in skip}, path)


@pytest.mark.parametrize(("stack", "part", "plant", "cause"), FAULTS)
def test_a_fault_in_one_layer_is_blamed_on_its_sublayer_alone(
    tspec, trained, stack, part, plant, cause
):
    model, _ = RunFolder(trained).load()
    index = model.config.layers // 2
    plant(getattr(model, stack)[index], part)
    dumped(model, "dump")
    status, out, _ = tspec("diff", trained, "dump")
    (line,) = [line for line in out.splitlines() if "DIVERGES" in line]
    assert (status, f"{stack}.{index}.{part} " in line) == (1, True), out
    assert f"[{cause}]" in out if cause else "cause" not in out, out


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_clean_model_stays_within_the_budget(tspec, trained, dtype):
    model = RunFolder(trained).load()[0].to(dtype).train()
    found = diff(model, SOURCE, TARGET)
    assert (found.first, found.exit_code, model.training) == (None, 0, True), str(found)
    assert len(found.budgets) == 5 * model.config.layers + 3
    dumped(model.eval(), "dump")
    assert tspec("diff", trained, "dump")[0] == 0


def test_a_pass_says_what_it_was_compared_with_and_what_was_assumed(trained):
    model, _ = RunFolder(trained).load()
    found = diff(model, SOURCE, TARGET, expect={"norm_placement": "post"})
    assert found.assumed["declared"] == {"norm_placement": "post"}
    assert found.assumed["observed"] == {"heads": model.config.heads}
    assert found.assumed["default"]["activation"] == "relu"
    for words in ("on the port's own weights", "activation=relu", "ported from was not run"):
        assert words in str(found)
    assert diff(model, SOURCE, TARGET, expect={"activation": "gelu"}).first.endswith("forward")


def test_a_live_model_is_judged_as_it_is_and_not_as_its_class(trained):
    model, _ = RunFolder(trained).load()
    BY_D_MODEL(model.decoder[0], "cross_attention")
    found = diff(model, SOURCE, TARGET)
    assert (found.first, found.faults) == ("decoder.0.cross_attention", ("scale-d-model",))


def test_what_was_not_dumped_is_no_pass_and_bad_input_is_named(tspec, trained):
    dumped(RunFolder(trained).load()[0], "dump", skip=["logits"])
    assert tspec("diff", trained, "dump")[0] == 2
    assert "give --heads" in tspec("diff", trained / "model.safetensors", "dump")[2]
    assert "need source" in tspec("diff", trained, trained / "model.safetensors")[2]
    assert "the spec's names" in tspec("diff", "dump", "dump", "--heads", 2)[2]
