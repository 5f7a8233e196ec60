"""PyTorch's own layers and functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from transformer_spec import PAD, Adapter, Block, Config
from transformer_torch.model import Embedding, PositionalEncoding

Call = Callable[..., Tensor]
Weights = dict[str, Tensor]

adapter = Adapter("torch")


@adapter.component
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    float_mask: Tensor | None = None,
    causal: bool = False,
    grouped: bool = False,
    scale: float | None = None,
) -> Tensor:
    given = float_mask if mask is None else mask
    return functional.scaled_dot_product_attention(
        query, key, value, given, is_causal=causal, scale=scale, enable_gqa=grouped
    )


def _blocked(mask: Tensor | None) -> Tensor | None:
    """In `nn` modules, true means that a key may not be attended to."""
    return None if mask is None else ~mask


def _per_head(mask: Tensor | None, float_mask: Tensor | None, heads: int) -> Tensor | None:
    given = float_mask if mask is None else ~mask
    return None if given is None else given.repeat_interleave(heads, 0)


def _under(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": tensor for name, tensor in weights.items()}


def _attention_weights(module: nn.MultiheadAttention) -> Weights:
    weights = {"w_o": module.out_proj.weight.T, "b_o": module.out_proj.bias}
    parts = zip("qkv", module.in_proj_weight.chunk(3), module.in_proj_bias.chunk(3), strict=True)
    for role, matrix, bias in parts:
        weights |= {f"w_{role}": matrix.T, f"b_{role}": bias}
    return weights


def _norm_weights(norm: Any) -> Weights:
    return {"gain": norm.weight, "bias": norm.bias}


def _layer_weights(layer: Any) -> Weights:
    first, second = layer.linear1, layer.linear2
    sublayers = {"self_attention": _attention_weights(layer.self_attn)}
    if isinstance(layer, nn.TransformerDecoderLayer):
        sublayers["cross_attention"] = _attention_weights(layer.multihead_attn)
    sublayers["feed_forward"] = {
        "w_1": first.weight.T,
        "b_1": first.bias,
        "w_2": second.weight.T,
        "b_2": second.bias,
    }
    weights: Weights = {}
    for number, (name, own) in enumerate(sublayers.items(), 1):
        norm = _norm_weights(getattr(layer, f"norm{number}"))
        weights |= _under(name, own) | _under(f"{name}_norm", norm)
    return weights


@adapter.component
def multi_head_attention(d_model: int, heads: int, dropout: float) -> Block[Call]:
    module = nn.MultiheadAttention(d_model, heads, dropout, batch_first=True)

    def call(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        float_mask: Tensor | None = None,
        need_weights: bool = False,
    ) -> Tensor:
        masks = _per_head(mask, float_mask, heads)
        return module.forward(query, key, value, _blocked(key_mask), need_weights, masks)[0]

    return Block(module, call, lambda: _attention_weights(module))


@adapter.component
def layer_norm(d_model: int) -> Block[Call]:
    norm = nn.LayerNorm(d_model)
    return Block(norm, norm, lambda: _norm_weights(norm))


@adapter.component
def encoder_layer(d_model: int, heads: int, d_ff: int, dropout: float) -> Block[Call]:
    layer = nn.TransformerEncoderLayer(d_model, heads, d_ff, dropout, batch_first=True)

    def call(
        x: Tensor,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        float_mask: Tensor | None = None,
    ) -> Tensor:
        return layer.forward(x, _per_head(mask, float_mask, heads), _blocked(key_mask))

    return Block(layer, call, lambda: _layer_weights(layer))


@adapter.component
def decoder_layer(d_model: int, heads: int, d_ff: int, dropout: float) -> Block[Call]:
    layer = nn.TransformerDecoderLayer(d_model, heads, d_ff, dropout, batch_first=True)

    def call(
        x: Tensor,
        memory: Tensor,
        mask: Tensor | None = None,
        key_mask: Tensor | None = None,
        float_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
    ) -> Tensor:
        return layer.forward(
            x,
            memory,
            tgt_mask=_per_head(mask, float_mask, heads),
            tgt_key_padding_mask=_blocked(key_mask),
            memory_key_padding_mask=_blocked(memory_mask),
        )

    return Block(layer, call, lambda: _layer_weights(layer))


@adapter.component
def transformer(
    vocab_size: int, layers: int, d_model: int, heads: int, d_ff: int, dropout: float
) -> Block[Call]:
    """`nn.Transformer` is the stacks alone; the bundled embeddings and positions complete it."""
    config = Config(vocab_size=vocab_size, d_model=d_model, max_length=64)
    stacks = nn.Transformer(d_model, heads, layers, layers, d_ff, dropout, batch_first=True)
    table = Embedding(config)
    embed = nn.Sequential(table, PositionalEncoding(config), nn.Dropout(dropout))

    def call(source: Tensor, decoder_input: Tensor) -> Tensor:
        target, padding = embed(decoder_input), source == PAD
        future = stacks.generate_square_subsequent_mask(
            target.shape[1], target.device, target.dtype
        )
        states = stacks.forward(
            embed(source),
            target,
            tgt_mask=future,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        return states @ table.table.T

    def weights() -> Weights:
        found: Weights = {"embedding.table": table.table}
        for name in ("encoder", "decoder"):
            stack = getattr(stacks, name)
            found |= _under(f"{name}_norm", _norm_weights(stack.norm))
            for index, layer in enumerate(stack.layers):
                found |= _under(f"{name}.{index}", _layer_weights(layer))
        return found

    return Block(nn.ModuleList([embed, stacks]), call, weights)


@adapter.component
def label_smoothed_loss(logits: Tensor, target: Tensor, smoothing: float) -> Tensor:
    return functional.cross_entropy(
        logits.flatten(0, 1), target.flatten(), ignore_index=PAD, label_smoothing=smoothing
    )


@adapter.component
def adam(parameter: Tensor, gradients: Sequence[Tensor], rates: Sequence[float]) -> Tensor:
    optimiser = torch.optim.Adam([parameter], betas=(0.9, 0.98), eps=1e-9)
    for gradient, rate in zip(gradients, rates, strict=True):
        parameter.grad, optimiser.param_groups[0]["lr"] = gradient, rate
        optimiser.step()
    return parameter


def _cell_weights(module: nn.Module, suffix: str = "") -> Weights:
    names = {"w_x": "weight_ih", "w_h": "weight_hh", "b_x": "bias_ih", "b_h": "bias_hh"}
    return {ours: module.get_parameter(own + suffix).t() for ours, own in names.items()}


@adapter.component
def lstm_cell(d_model: int) -> Block[Call]:
    module = nn.LSTMCell(d_model, d_model)
    return Block(
        module,
        lambda x, hidden, cell: torch.cat(module(x, (hidden, cell)), -1),
        lambda: _cell_weights(module),
    )


@adapter.component
def bidirectional_encoder(d_model: int, layers: int) -> Block[Call]:
    module = nn.LSTM(d_model, d_model, layers, batch_first=True, bidirectional=True)

    def call(x: Tensor, key_mask: Tensor | None = None) -> Tensor:
        if key_mask is None:
            return module.forward(x)[0]
        packed = pack_padded_sequence(x, key_mask.sum(1).cpu(), True, enforce_sorted=False)
        return pad_packed_sequence(module(packed)[0], True, total_length=x.shape[1])[0]

    def weights() -> Weights:
        found: Weights = {}
        for index in range(layers):
            for direction, suffix in (("onward", ""), ("backward", "_reverse")):
                cell = _cell_weights(module, f"_l{index}{suffix}")
                found |= _under(f"{index}.{direction}", cell)
        return found

    return Block(module, call, weights)
