"""The bundled recurrent models and their parts."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from transformer_adapters.stepping import whole
from transformer_spec import Block, Config
from transformer_torch import recurrent

Call = Callable[..., Tensor]


def lstm_cell(d_model: int) -> Block[Call]:
    module = recurrent.Cell(d_model, d_model)
    return Block(module, lambda x, hidden, cell: torch.cat(module(x, hidden, cell), -1))


def bidirectional_encoder(config: Config) -> Block[Call]:
    module = recurrent.Encoder(config)
    return Block(module, lambda x, key_mask: module(x, key_mask))


def additive_attention(config: Config) -> Block[Call]:
    block = luong_attention(replace(config, score="concat", window="global"))
    return replace(block, call=lambda query, memory, key_mask: block.call(query, memory, key_mask))


def luong_attention(config: Config) -> Block[Call]:
    module = recurrent.Attention(config)

    def call(query: Tensor, memory: Tensor, key_mask: Tensor, step: int = 0) -> Tensor:
        steps = step + torch.arange(query.shape[1], device=query.device)[:, None]
        return module.forward(query, module.prepare(memory, key_mask[:, None]), steps)[0]

    return Block(module, call)


def bahdanau(config: Config) -> Block[Call]:
    return whole(recurrent.Bahdanau(replace(config, architecture="bahdanau")))


def luong(config: Config) -> Block[Call]:
    return whole(recurrent.Luong(replace(config, architecture="luong")))


COMPONENTS = (
    lstm_cell,
    bidirectional_encoder,
    additive_attention,
    luong_attention,
    bahdanau,
    luong,
)
