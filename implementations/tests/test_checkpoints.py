"""Trained models under the suite: our own runs, and Hugging Face folders."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from transformer_conformance import verify
from transformer_spec import InputError
from transformer_torch import kernels

SIZES = {"vocab_size": 200, "initializer_range": 0.3}
MODELS = {
    "GPT2LMHeadModel": ("GPT2Config", {"n_embd": 16, "n_head": 2, "n_layer": 1}),
    "BertModel": (
        "BertConfig",
        {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 8},
    ),
    "T5ForConditionalGeneration": (
        "T5Config",
        {"d_model": 16, "d_ff": 8, "num_layers": 1, "decoder_start_token_id": 0},
    ),
}


def saved(name, folder):
    torch.manual_seed(0)
    config = getattr(transformers, MODELS[name][0])(**SIZES, **MODELS[name][1])
    getattr(transformers, name)(config).save_pretrained(folder)
    return f"hf:{folder}"


def statuses(report, status):
    return {c.requirement for part in report.components for c in part.checks if c.status == status}


@pytest.mark.parametrize("name", MODELS)
def test_a_folder_passes_until_its_mask_leaks(name, tmp_path, monkeypatch):
    report = verify(saved(name, tmp_path), profile="quick")
    laws = {"GEN-1", "GEN-5", "GEN-6", "MSK-2", "MSK-3"}
    laws -= {"MSK-3"} if name == "GPT2LMHeadModel" else set()
    laws |= set() if name == "BertModel" else {"MSK-4", "MOD-2"}
    assert report.exit_code == 0, str(report)
    assert statuses(report, "passed") >= laws | {"MHA-1", "FFN-1"}

    attend = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def leaky(module, query, key, value, mask, **options):
        return attend(module, query, key, value, None, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", leaky)
    assert "MSK-2" in statuses(verify(f"hf:{tmp_path}", profile="quick"), "broken")


def test_a_repositorys_own_code_is_never_run(tmp_path):
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="never run"):
        verify(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


def test_weights_that_are_absent_or_damaged_are_refused(tmp_path):
    target, file = saved("GPT2LMHeadModel", tmp_path), tmp_path / "model.safetensors"
    save_file({"unrelated": torch.zeros(1)}, file)
    with pytest.raises(InputError, match="lacks"):
        verify(target)
    file.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="cannot load"):
        verify(target)


def test_a_configuration_chooses_neither_the_kernel_nor_the_form_of_the_output(tmp_path):
    target, file = saved("BertModel", tmp_path), tmp_path / "config.json"
    more = {"attn_implementation": "flash_attention_9", "return_dict": False}
    file.write_text(json.dumps(json.loads(file.read_text()) | more))
    assert verify(target, checks=["GEN-1"], profile="quick").exit_code == 0


@pytest.mark.parametrize("stored", ["stored_run_v1", "stored_run_v3"])
def test_our_own_run_is_held_to_the_reference(stored, monkeypatch):
    run = Path(__file__).with_name(stored)
    report = verify(run, profile="quick")
    assert (report.exit_code, "CKP-1" in statuses(report, "passed")) == (0, True), str(report)
    softmax = kernels.softmax
    monkeypatch.setattr(kernels, "softmax", lambda scores, mask: softmax(1.01 * scores, mask))
    assert statuses(verify(run, profile="quick"), "broken") - {"ATT-1"} == {"CKP-1"}
