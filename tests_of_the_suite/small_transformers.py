"""The text architectures of the installed Transformers, each built small with random weights."""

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
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers num_experts_per_tok moe_k moe_topk",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads "
    "num_local_experts num_experts n_routed_experts moe_num_experts",
    16: "head_dim d_kv d_head v_head_dim kv_channels global_head_dim",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim",
    24: "kv_lora_rank q_lora_rank",
    1: "n_group topk_group first_k_dense_replace",
    200: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}


def small_settings(config):
    """Only what the configuration has is set, and what it derives is left to it."""
    own = config.to_dict()
    settings = {name: size for name, size in _SMALL.items() if type(own.get(name)) is int}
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
            settings[name] = {"model_type": inner.model_type, **small_settings(inner)}
    return settings


def build(kind, name, **changes):
    """The model and an example call. Raises if it does not build small, or does not run."""
    usual = transformers.AutoConfig.for_model(name)
    settings = small_settings(usual)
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
