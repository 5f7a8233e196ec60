"""Architectures of Transformers, built small. Each real fault is confirmed without the suite."""

import pytest
import torch

from small_transformers import build
from transformer_conformance import verify

pytestmark = pytest.mark.filterwarnings("ignore")


def broken(report):
    return {finding.requirement for finding in report.components[0].findings}


def saved(model, folder):
    model.save_pretrained(folder)
    return f"hf:{folder}"


@pytest.mark.parametrize(
    ("name", "measured"),
    [
        ("mixtral", "2 of 4 experts (softmax, renormalised), SwiGLU"),
        ("gemma3_text", "sandwich norms (RMS, 1 + gain, eps 1e-06)"),
        ("gpt_oss", "yarn_unrounded scaling by 32), sinks"),
        ("deepseek_v3", "latent, rotary"),
    ],
)
def test_every_part_is_compared(name, measured):
    model, example = build("decoder", name)
    report = verify(model, example=example)
    assert (report.exit_code, measured in report.measured[0]) == (0, True), str(report)
    assert {item.kind for item in report.unjudged} == {"argument"}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("openai-gpt", {}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("xlnet", {}),
        ("mamba", {}),
    ],
)
def test_a_model_with_no_cache_or_no_causal_attention_does_not_fail(name, changes, tmp_path):
    target = saved(build("decoder", name, **changes)[0], tmp_path)
    declared = {"other_parts": "present"} if name in ("xlnet", "mamba") else {}
    report = verify(target, expect=declared)
    assert report.exit_code == 0, str(report)


def test_robertas_generate_counts_positions_from_0_and_its_forward_from_2(tmp_path):
    model, example = build("decoder", "roberta")
    assert broken(verify(saved(model, tmp_path))) == {"MOD-2"}

    ids, options = example["input_ids"][:1], {"output_logits": True, "max_new_tokens": 1}
    (step,) = model.generate(ids, return_dict_in_generate=True, **options).logits
    from_0 = model(ids, position_ids=torch.arange(ids.shape[1])[None]).logits[:, -1]
    torch.testing.assert_close(step, from_0)
    assert (step - model(ids).logits[:, -1]).abs().max() > 0.1


def test_the_configuration_is_held_against_what_is_measured():
    model, example = build("decoder", "llama")
    model.config.hidden_act, model.config.rms_norm_eps = "gelu", 1e-3
    messages = " ".join(x.message for x in verify(model, example=example).components[0].findings)
    assert "hidden_act = gelu, and it computes with silu" in messages
    assert "rms_norm_eps = 0.001, and it computes with eps 1e-06" in messages


def test_an_odd_scale_is_a_variant_only_where_the_model_is_the_authority(tmp_path):
    model, example = build("both", "t5")
    assert verify(model, example=example).verdict == "differs"
    assert verify(saved(model, tmp_path)).verdict == "variant"
