"""Layers of Hugging Face Transformers, under each attention back end that runs on any device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.bart import modeling_bart
from transformers.models.bert import modeling_bert
from transformers.models.gpt2 import modeling_gpt2
from transformers.models.llama import modeling_llama
from transformers.models.marian import modeling_marian

from transformer_spec import Adapter, Block

Call = Callable[..., Tensor]
Weights = dict[str, Any]


def _in_chunks(model: Any, tokens: Tensor, size: int) -> Any:
    """The logits, with `size` tokens at a time through the cache, or with 0 all at once."""
    if not size:
        return model(tokens, use_cache=False).logits
    cache, logits = None, []
    for chunk in torch.split(tokens, size, 1):
        output = model(chunk, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logits.append(output.logits)
    return torch.cat(logits, 1)


_BACKENDS = ("eager", "sdpa")


def _mask(backend: str, allowed: Tensor | None, x: Tensor) -> Tensor | None:
    """In the form that the library's own models give to this back end."""
    if allowed is None or backend == "sdpa":
        return None if allowed is None else allowed[:, None]
    return torch.zeros_like(allowed, dtype=x.dtype).masked_fill(~allowed, torch.finfo(x.dtype).min)[
        :, None
    ]


def _linear(prefix: str, roles: str, *layers: Any) -> Weights:
    weights: Weights = {}
    for role, layer in zip(roles, layers, strict=True):
        matrix = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight
        weights |= {f"{prefix}w_{role}": matrix, f"{prefix}b_{role}": layer.bias}
    return weights


def _norm(name: str, norm: Any) -> Weights:
    return {f"{name}_norm.gain": norm.weight, f"{name}_norm.bias": getattr(norm, "bias", None)}


def _bart_weights(layer: Any) -> Weights:
    weights = _linear("feed_forward.", "12", layer.fc1, layer.fc2)
    weights |= _norm("feed_forward", layer.final_layer_norm)
    for ours, theirs in (("self_attention", "self_attn"), ("cross_attention", "encoder_attn")):
        if part := getattr(layer, theirs, None):
            weights |= _linear(
                f"{ours}.", "qkvo", part.q_proj, part.k_proj, part.v_proj, part.out_proj
            )
            weights |= _norm(ours, getattr(layer, f"{theirs}_layer_norm"))
    return weights


def _like_bart(settings: Any, encoder: Any, decoder: Any, backend: str) -> Adapter:
    adapter = Adapter("torch")

    def build(kind: Any, d_model: int, heads: int, d_ff: int, dropout: float) -> Any:
        sizes = {"attention_heads": heads, "ffn_dim": d_ff}
        both = {f"{stack}_{n}": v for stack in ("encoder", "decoder") for n, v in sizes.items()}
        return kind(
            settings(d_model=d_model, dropout=dropout, attn_implementation=backend, **both), 0
        )

    @adapter.component
    def encoder_layer(d_model: int, heads: int, d_ff: int, dropout: float) -> Block[Call]:
        layer = build(encoder, d_model, heads, d_ff, dropout)
        return Block(
            layer,
            lambda x, mask=None: layer(x, _mask(backend, mask, x)),
            partial(_bart_weights, layer),
        )

    @adapter.component
    def decoder_layer(d_model: int, heads: int, d_ff: int, dropout: float) -> Block[Call]:
        layer = build(decoder, d_model, heads, d_ff, dropout)

        def call(x: Tensor, memory: Tensor, mask: Tensor, memory_mask: Tensor) -> Any:
            crossing = _mask(backend, memory_mask[:, None].expand(-1, x.shape[1], -1), x)
            return layer(x, _mask(backend, mask, x), memory, encoder_attention_mask=crossing)

        return Block(layer, call, partial(_bart_weights, layer))

    return adapter


def _bert(backend: str) -> Adapter:
    adapter = Adapter("torch")

    @adapter.component
    def encoder_layer(d_model: int, heads: int, d_ff: int, dropout: float) -> Block[Call]:
        layer: Any = modeling_bert.BertLayer(
            transformers.BertConfig(
                hidden_size=d_model,
                num_attention_heads=heads,
                intermediate_size=d_ff,
                hidden_dropout_prob=dropout,
                attention_probs_dropout_prob=dropout,
                attn_implementation=backend,
            )
        )
        inner, outer = layer.attention.self, layer.attention.output

        def weights() -> Weights:
            return {
                **_linear(
                    "self_attention.", "qkvo", inner.query, inner.key, inner.value, outer.dense
                ),
                **_norm("self_attention", outer.LayerNorm),
                **_linear("feed_forward.", "12", layer.intermediate.dense, layer.output.dense),
                **_norm("feed_forward", layer.output.LayerNorm),
            }

        return Block(layer, lambda x, mask=None: layer(x, _mask(backend, mask, x)), weights)

    return adapter


def _gpt2(backend: str) -> Adapter:
    adapter = Adapter("torch")

    @adapter.component
    def encoder_layer(d_model: int, heads: int, d_ff: int, dropout: float) -> Block[Call]:
        """Its block has no cross-attention, and takes the causal mask from its caller."""
        rates = {"attn_pdrop": dropout, "resid_pdrop": dropout}
        layer: Any = modeling_gpt2.GPT2Block(
            transformers.GPT2Config(
                n_embd=d_model, n_head=heads, n_inner=d_ff, attn_implementation=backend, **rates
            )
        )

        def weights() -> Weights:
            fused = layer.attn.c_attn
            found = _linear("self_attention.", "o", layer.attn.c_proj)
            for role, w, b in zip(
                "qkv", fused.weight.chunk(3, 1), fused.bias.chunk(3), strict=True
            ):
                found |= {f"self_attention.w_{role}": w, f"self_attention.b_{role}": b}
            found |= _linear("feed_forward.", "12", layer.mlp.c_fc, layer.mlp.c_proj)
            return found | _norm("self_attention", layer.ln_1) | _norm("feed_forward", layer.ln_2)

        return Block(
            layer, lambda x, mask: layer(x, attention_mask=_mask(backend, mask, x)), weights
        )

    return adapter


def _llama(backend: str) -> Adapter:
    adapter = Adapter("torch")

    @adapter.component
    def rotary_decoder(
        vocab_size: int, layers: int, d_model: int, heads: int, kv_heads: int | None, d_ff: int
    ) -> Block[Call]:
        model: Any = modeling_llama.LlamaForCausalLM(
            transformers.LlamaConfig(
                vocab_size=vocab_size,
                num_hidden_layers=layers,
                hidden_size=d_model,
                num_attention_heads=heads,
                num_key_value_heads=kv_heads,
                intermediate_size=d_ff,
                attn_implementation=backend,
            )
        )
        # Casting a model would round these too, which loading it in that dtype does not.
        rotary, frequencies = model.model.rotary_emb, model.model.rotary_emb.inv_freq

        def call(tokens: Tensor, cached: bool = False, chunked: bool = False) -> Any:
            rotary.inv_freq = frequencies.to(tokens.device)
            return _in_chunks(model, tokens, 1 if cached else 3 if chunked else 0)

        def weights() -> Weights:
            found = {"embedding.table": model.model.embed_tokens.weight}
            found |= {"output.table": model.lm_head.weight, **_norm("decoder", model.model.norm)}
            for index, layer in enumerate(model.model.layers):
                own, mlp, name = layer.self_attn, layer.mlp, f"decoder.{index}"
                parts = own.q_proj, own.k_proj, own.v_proj, own.o_proj
                found |= _linear(f"{name}.self_attention.", "qkvo", *parts)
                found |= _linear(
                    f"{name}.feed_forward.", "gud", mlp.gate_proj, mlp.up_proj, mlp.down_proj
                )
                found |= _norm(f"{name}.self_attention", layer.input_layernorm)
                found |= _norm(f"{name}.feed_forward", layer.post_attention_layernorm)
            return found

        return Block(model, call, weights)

    return adapter


_FAMILIES: dict[str, Callable[[str], Adapter]] = {
    "marian": partial(
        _like_bart,
        transformers.MarianConfig,
        modeling_marian.MarianEncoderLayer,
        modeling_marian.MarianDecoderLayer,
    ),
    "bart": partial(
        _like_bart,
        transformers.BartConfig,
        modeling_bart.BartEncoderLayer,
        modeling_bart.BartDecoderLayer,
    ),
    "bert": _bert,
    "gpt2": _gpt2,
    "llama": _llama,
}
adapters = {
    f"{family}_{backend}": make(backend)
    for family, make in _FAMILIES.items()
    for backend in _BACKENDS
}
