"""Our weights in Hugging Face's Marian model, which has the same architecture."""

import torch
from transformers import MarianConfig, MarianMTModel

from transformer_spec import END, PAD, START
from transformer_torch.model import Transformer

_PARTS = {
    "self_attention_norm": "self_attn_layer_norm",
    "cross_attention_norm": "encoder_attn_layer_norm",
    "feed_forward_norm": "final_layer_norm",
    "self_attention": "self_attn",
    "cross_attention": "encoder_attn",
}
_NAMES = {
    **{f"w_{x}": f"{x}_proj.weight" for x in "qkv"},
    **{f"{x}_{n}": f"fc{n}.{kind}" for x, kind in (("w", "weight"), ("b", "bias")) for n in "12"},
    "w_o": "out_proj.weight",
    "gain": "weight",
    "bias": "bias",
}


@torch.no_grad()
def as_marian(model: Transformer) -> torch.nn.Module:
    config = model.config
    sizes = {"layers": config.layers, "attention_heads": config.heads, "ffn_dim": config.d_ff}
    marian: torch.nn.Module = MarianMTModel(
        MarianConfig(
            vocab_size=config.vocab_size,
            d_model=config.d_model,
            max_position_embeddings=config.max_length,
            activation_function="relu",
            scale_embedding=True,
            pad_token_id=PAD,
            eos_token_id=END,
            decoder_start_token_id=START,
            forced_eos_token_id=None,
            **{f"{s}_{name}": n for s in ("encoder", "decoder") for name, n in sizes.items()},
        )
    )
    theirs = marian.state_dict()
    theirs["model.shared.weight"].copy_(model.embedding.table)
    for stack in ("encoder", "decoder"):
        theirs[f"model.{stack}.embed_positions.weight"].copy_(model.positions.table)
        for name, tensor in getattr(model, stack).state_dict().items():
            layer, part, leaf = name.split(".")
            path = ".".join(filter(None, [layer, _PARTS.get(part), _NAMES[leaf]]))
            theirs[f"model.{stack}.layers.{path}"].copy_(tensor.t())
    for module in marian.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.eps = 1e-6
    return marian.eval()
