"""A port against its original: the first stage that differs, and how."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from observed_plants import Plant, build
from small_transformers import build as build_small
from transformer_conformance import diff
from transformer_spec import InputError

pytestmark = pytest.mark.filterwarnings("ignore")

MODELS = {"bert": "encoder", "t5": "both", "llama": "decoder", "mixtral": "decoder"}
BERT, LLAMA = "bert.encoder.layer.2.", "model.layers.2."
T5_ENCODER, T5 = "encoder.block.2.layer.", "decoder.block.2.layer."


def trained(name):
    """With no gain of 1 and no bias of 0, as after training."""
    depths = (
        {"num_layers": 3, "num_decoder_layers": 3} if name == "t5" else {"num_hidden_layers": 3}
    )
    model, _ = build_small(MODELS[name], name, **depths)
    for x in model.parameters():
        x.data += (0.3 if x.ndim == 1 else 0.05) * torch.randn_like(x)
    return model


def transposed(path):
    return lambda model: (x := model.get_parameter(path)).data.copy_(x.data.T.clone())


def fresh(path):
    return lambda model: model.get_submodule(path).reset_parameters()


def swapped(path, other):
    def swap(model):
        x, y = model.get_parameter(path), model.get_parameter(other)
        x.data, y.data = y.data, x.data

    return swap


def changed(path, name, value):
    return lambda model: setattr(model.get_submodule(path), name, value)


MISTAKES = [
    (
        "bert",
        transposed(f"{BERT}attention.output.dense.weight"),
        "encoder.2.self_attention",
        "transposed",
    ),
    ("bert", fresh(f"{BERT}output.LayerNorm"), "encoder.2.feed_forward", "never loaded"),
    ("bert", changed(f"{BERT}output.dense", "bias", None), "encoder.2.feed_forward", "is missing"),
    (
        "bert",
        changed(f"{BERT}output.LayerNorm", "eps", 1e-5),
        "encoder.2.feed_forward",
        "eps is 1e-05",
    ),
    (
        "bert",
        changed(f"{BERT}intermediate", "intermediate_act_fn", nn.GELU("tanh")),
        "encoder.2.feed_forward",
        "gelu_tanh",
    ),
    (
        "bert",
        changed(f"{BERT}attention.self", "attention_head_size", 32),
        "encoder.2.self_attention",
        "heads is 2",
    ),
    (
        "bert",
        swapped(f"{BERT}attention.self.query.weight", f"{BERT}attention.self.key.weight"),
        "encoder.2.self_attention",
        "swapped",
    ),
    (
        "t5",
        transposed(f"{T5}1.EncDecAttention.k.weight"),
        "decoder.2.cross_attention",
        "transposed",
    ),
    ("t5", fresh(f"{T5}2.DenseReluDense.wo"), "decoder.2.feed_forward", "never loaded"),
    (
        "t5",
        changed(f"{T5}2.DenseReluDense", "act", nn.GELU()),
        "decoder.2.feed_forward",
        "activation is gelu",
    ),
    (
        "t5",
        changed(f"{T5}0.SelfAttention", "scaling", 0.25),
        "decoder.2.self_attention",
        "factor on the scores",
    ),
    (
        "t5",
        changed(f"{T5_ENCODER}1.layer_norm", "variance_epsilon", 1e-5),
        "encoder.2.feed_forward",
        "eps is",
    ),
    (
        "t5",
        swapped(f"{T5}0.SelfAttention.v.weight", f"{T5}1.EncDecAttention.v.weight"),
        "decoder.2.self_attention",
        "swapped",
    ),
    (
        "t5",
        transposed(f"{T5_ENCODER}0.SelfAttention.q.weight"),
        "encoder.2.self_attention",
        "transposed",
    ),
    (
        "llama",
        swapped(f"{LLAMA}mlp.gate_proj.weight", f"{LLAMA}mlp.up_proj.weight"),
        "decoder.2.feed_forward",
        "swapped",
    ),
    (
        "llama",
        transposed(f"{LLAMA}self_attn.q_proj.weight"),
        "decoder.2.self_attention",
        "transposed",
    ),
    ("llama", fresh(f"{LLAMA}self_attn.v_proj"), "decoder.2.self_attention", "never loaded"),
    (
        "llama",
        changed(f"{LLAMA}self_attn", "scaling", 0.125),
        "decoder.2.self_attention",
        "factor on the scores",
    ),
    ("llama", changed(f"{LLAMA}mlp", "act_fn", nn.GELU()), "decoder.2.feed_forward", "gated gelu"),
    (
        "llama",
        swapped(f"{LLAMA}input_layernorm.weight", f"{LLAMA}post_attention_layernorm.weight"),
        "decoder.2.self_attention",
        "swapped",
    ),
]


@pytest.mark.parametrize(
    ("name", "mistake", "stage", "cause"), MISTAKES, ids=lambda x: x if isinstance(x, str) else ""
)
def test_a_mistake_in_a_late_layer_is_blamed_on_its_sub_layer(name, mistake, stage, cause):
    original = trained(name)
    port = copy.deepcopy(original)
    mistake(port)
    found = diff(port, original=original)
    assert (found.exit_code, found.first) == (1, stage), str(found)
    assert cause in " ".join(found.causes), str(found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_a_clean_port_passes(name, dtype):
    original = trained(name)
    found = diff(copy.deepcopy(original).to(dtype), original=original)
    assert found.exit_code == 0, str(found)


def with_neighbours_paired(original, permutes):
    """The decoder, with features 2i and 2i + 1 rotated together where it rotates halves."""
    old = "    first, second = x.chunk(2, -1)\n"
    new = (
        "    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())\n"
        "    return torch.view_as_real(pairs * torch.exp(1j * angle[:, :8])).flatten(-2)\n" + old
    )
    port, _ = build("decoder", Plant("", "decoder", "", old, new))
    port.load_state_dict(original.state_dict())
    for layer in port.decoder if permutes else ():
        rotated = layer.attend.qkv.weight.data[: 6 * 16]
        rotated.copy_(rotated.unflatten(0, (6, 2, 8)).transpose(1, 2).flatten(0, 2).clone())
    return port


def test_the_other_rotary_pairing_passes_only_with_permuted_weights():
    original, example = build("decoder")
    assert (
        diff(with_neighbours_paired(original, True), original=original, example=example).exit_code
        == 0
    )
    found = diff(with_neighbours_paired(original, False), original=original, example=example)
    assert found.first == "decoder.0.self_attention"
    assert "not permuted for the other rotary pairing" in found.causes[0]


def test_a_layout_that_computes_the_same_is_no_finding():
    original = trained("llama")
    port, order = copy.deepcopy(original), torch.randperm(96)
    layer = port.model.layers[1]
    for product in (layer.mlp.gate_proj, layer.mlp.up_proj):
        product.weight.data = (
            product.weight.data[order] * layer.post_attention_layernorm.weight.data
        )
    layer.mlp.down_proj.weight.data = layer.mlp.down_proj.weight.data[:, order]
    layer.post_attention_layernorm.weight.data.fill_(1)
    layer.self_attn.q_proj.weight.data *= layer.self_attn.scaling
    layer.self_attn.scaling = 1.0
    found = diff(port, original=original)
    assert found.exit_code == 0, str(found)


def test_a_catalogued_fault_and_a_lost_layer_are_named():
    original, example = build("translator")
    joined = Plant("", "translator", "", "(weights @ v).transpose(1, 2)", "(weights @ v)")
    port, _ = build("translator", joined)
    port.load_state_dict(original.state_dict())
    found = diff(port, original=original, example=example)
    assert (found.first, found.faults) == ("encoder.0.self_attention", ("heads-reshaped",))

    port = copy.deepcopy(original)
    del port.decoder[1]
    assert diff(port, original=original, example=example).first == "decoder.1.self_attention"


def test_a_table_of_positions_that_was_not_loaded_is_named():
    original = trained("bert")
    port = copy.deepcopy(original)
    port.bert.embeddings.position_embeddings.reset_parameters()
    found = diff(port, original=original)
    assert found.first == "encoder.input"
    assert "position_embeddings.weight was never loaded" in found.causes[0]


def test_a_dump_under_the_originals_names_is_judged(tspec, tmp_path):
    trained("llama").save_pretrained(tmp_path / "llama")
    assert tspec("diff", "hf:llama", "--write", "own.safetensors")[0] == 0
    assert tspec("diff", "hf:llama", "--write", "own.safetensors")[0] == 2
    assert tspec("diff", "own.safetensors", "hf:llama")[0] == 0

    dump = load_file(tmp_path / "own.safetensors")
    dump[f"{LLAMA}mlp.up_proj"] *= 1.01
    save_file(dump, tmp_path / "port.safetensors")
    status, out, _ = tspec("diff", "port.safetensors", "hf:llama")
    assert (status, f"first to differ: {LLAMA}mlp.up_proj" in out) == (1, True), out


def test_the_command_takes_a_file_and_a_saved_model(tspec, tmp_path):
    trained("llama").save_pretrained(tmp_path / "llama")
    load = (
        "import transformers\nmodel = transformers.AutoModelForCausalLM.from_pretrained('llama')\n"
    )
    (tmp_path / "port.py").write_text(f"{load}model.model.norm.variance_epsilon = 1e-3\n")
    status, out, _ = tspec("diff", "port.py:model", "hf:llama")
    assert (status, "eps is 0.001, and the original's is 1e-06" in out) == (1, True), out


def test_a_port_that_cannot_be_called_says_why():
    with pytest.raises(InputError, match="the port raises"):
        diff(nn.Linear(3, 3), original=build("gpt")[0])
