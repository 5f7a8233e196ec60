"""The text architectures of the installed Transformers, each built small with random weights."""

from contextlib import suppress

import torch
import transformers
from transformers.models.auto import modeling_auto

transformers.logging.set_verbosity_error()

KINDS = {
    "decoder": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "encoder": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "both": (
        transformers.AutoModelForSeq2SeqLM,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ),
}
MOST_PARAMETERS = 30_000_000

_SIZES = {
    64: "hidden_size d_model n_embd dim emb_dim embedding_size embedding_dim word_embed_proj_dim "
    "lru_width attention_hidden_size",
    96: "intermediate_size d_ff ffn_dim n_inner dff hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size intermediate_size_mlp d_inner shared_intermediate_size",
    48: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk swa_num_key_value_heads",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads "
    "num_local_experts num_experts n_routed_experts moe_num_experts swa_num_attention_heads "
    "linear_num_key_heads linear_num_value_heads linear_num_heads",
    16: "head_dim d_kv d_head v_head_dim kv_channels global_head_dim swa_head_dim mamba_d_head "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim "
    "hidden_size_per_layer_input",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim mamba_n_heads mamba_num_heads mamba_d_state "
    "state_size ssm_state_size mamba_chunk_size chunk_size",
    128: "mamba_d_ssm",
    24: "kv_lora_rank q_lora_rank",
    1: "n_group topk_group first_k_dense_replace n_shared_experts num_expert_group",
    200: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input "
    "entity_vocab_size",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = (
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers"),
    *("num_decoder_layers", "num_encoder_layers"),
)
_NEEDED = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 16},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
"""For the architectures whose sizes depend on each other in ways of their own."""


def small_settings(config, layers=2, fills_blanks=False):
    """Only what the configuration has is set, and what it derives is left to it."""
    own = config.to_dict()
    kinds = (int, type(None)) if fills_blanks else (int,)
    sizes = _SMALL | dict.fromkeys(_DEPTHS, layers)
    settings = {name: size for name, size in sizes.items() if type(own.get(name, "")) in kinds}
    if "num_key_value_heads" in own:
        is_grouped = (own["num_key_value_heads"] or 10**6) < own.get("num_attention_heads", 0)
        settings["num_key_value_heads"] = 2 if is_grouped else 4
    if "qk_rope_head_dim" in own:
        settings.pop("head_dim", None)
    for name, value in own.items():
        if name.endswith("token_id") and isinstance(value, int | list):
            too_large = isinstance(value, list) or value > 3
            settings[name] = (
                {"pad_token_id": 0, "bos_token_id": 1}.get(name, 2) if too_large else value
            )
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            settings[name] = {"model_type": inner.model_type, **small_settings(inner, layers)}
    return settings


def build(kind, name, **changes):
    """The model and an example call. Raises if it does not build small, or does not run."""
    # A hybrid may have its first attention only in a later layer.
    for layers, fills_blanks in ((2, False), (2, True), (4, False)):
        with suppress(Exception):
            return _build(kind, name, layers, fills_blanks, changes)
    return _build(kind, name, 6, False, changes)


def _build(kind, name, layers, fills_blanks, changes):
    usual = transformers.AutoConfig.for_model(name)
    settings = small_settings(usual, layers, fills_blanks) | _NEEDED.get(name, {})
    if name == "encoder-decoder":
        settings["decoder"] |= {"is_decoder": True, "add_cross_attention": True}
    if kind == "both" and getattr(usual, "decoder_start_token_id", None) is None:
        settings["decoder_start_token_id"] = 0
    if kind == "decoder" and "is_decoder" in usual.to_dict():
        settings["is_decoder"] = True
    config = transformers.AutoConfig.for_model(name, **settings | changes)
    with torch.device("meta"):
        size = sum(x.numel() for x in KINDS[kind][0].from_config(config).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError(f"it has {size:,} parameters")
    torch.manual_seed(0)
    model = KINDS[kind][0].from_config(config, dtype=torch.float32).eval()
    example = {"input_ids": torch.randint(5, 150, (2, 12))}
    if kind == "both":
        example["decoder_input_ids"] = torch.randint(5, 150, (2, 10))
    with torch.no_grad():
        model(**example)
    return model, example
