"""The Transformer of section 3. Its `state_dict` has the spec's parameter names and shapes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from transformer_spec import PAD, START, Config
from transformer_torch import kernels
from transformer_torch.kernels import Mask
from transformer_torch.loss import CrossEntropy, projected_loss

KeysValues = tuple[Tensor, Tensor]
"""Projected keys and values, each (batch, heads, length, width)."""


class Memory(NamedTuple):
    """The encoder's output as each decoder layer projects it, and what of it may be attended to."""

    layers: list[KeysValues]
    mask: Mask

    def flat(self) -> list[Any]:
        return [*(x for pair in self.layers for x in pair), self.mask]

    @classmethod
    def of(cls, flat: Sequence[Tensor]) -> "Memory":
        return cls(list(zip(flat[:-1:2], flat[1::2], strict=True)), flat[-1])


class Past(Protocol):
    """The tokens decoded so far."""

    def extend(self, layer: int, new: KeysValues) -> KeysValues:
        """Store a layer's new keys and values, and return all that it has."""


def glorot(rows: int, columns: int, gain: float = 1.0) -> nn.Parameter:
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(rows, columns), gain))


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate: float | Tensor = rate

    def forward(self, x: Tensor) -> Tensor:
        return kernels.dropout(x, self.rate) if self.training else x


class LayerNorm(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(config.d_model))
        self.bias = nn.Parameter(torch.zeros(config.d_model))

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.gain.shape, self.gain, self.bias, eps=1e-6)


class MultiHeadAttention(nn.Module):
    """Section 3.2.2. A mask broadcasts to (batch, queries, keys)."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        # This gain gives the Glorot bound of the three projections taken as one matrix.
        self.w_q = glorot(config.d_model, config.heads * config.d_k, gain=0.5**0.5)
        self.w_k = glorot(config.d_model, config.heads * config.d_k, gain=0.5**0.5)
        self.w_v = glorot(config.d_model, config.heads * config.d_v, gain=0.5**0.5)
        self.w_o = glorot(config.heads * config.d_v, config.d_model)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask = None) -> Tensor:
        return self.attend(query, self.project(key, value), mask)

    def project(self, key: Tensor, value: Tensor) -> KeysValues:
        return self._split(key @ self.w_k), self._split(value @ self.w_v)

    def attend(self, query: Tensor, projected: KeysValues, mask: Mask) -> Tensor:
        mask = mask.unsqueeze(-3) if isinstance(mask, Tensor) else mask
        heads = kernels.attention(self._split(query @ self.w_q), *projected, mask)
        return kernels.join_heads(heads) @ self.w_o

    def _split(self, x: Tensor) -> Tensor:
        return kernels.split_heads(x, self.heads)


class FeedForward(nn.Module):
    """Equation 2."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.w_1 = glorot(config.d_model, config.d_ff)
        self.b_1 = nn.Parameter(torch.zeros(config.d_ff))
        self.w_2 = glorot(config.d_ff, config.d_model)
        self.b_2 = nn.Parameter(torch.zeros(config.d_model))

    def forward(self, x: Tensor) -> Tensor:
        hidden = functional.linear(x, self.w_1.T, self.b_1).relu_()
        return functional.linear(hidden, self.w_2.T, self.b_2)


class Embedding(nn.Module):
    """Section 3.4."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.table = nn.Parameter(
            torch.randn(config.vocab_size, config.d_model) / math.sqrt(config.d_model)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.table) * math.sqrt(self.table.shape[1])


class PositionalEncoding(nn.Module):
    """Section 3.5, or the learned table of row E of Table 3."""

    table: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.learned_positions:
            self.table = nn.Parameter(torch.randn(config.max_length, config.d_model) * 0.5**0.5)
            return
        exponents = torch.arange(0, config.d_model, 2, dtype=torch.float64) / config.d_model
        angles = torch.arange(config.max_length)[:, None] / 10_000**exponents
        table = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, : config.d_model]
        self.register_buffer("table", table.float(), persistent=False)

    def forward(self, x: Tensor, places: Tensor | None = None) -> Tensor:
        if places is not None:
            return x + functional.embedding(places, self.table)
        if x.shape[1] > len(self.table):
            raise ValueError(f"{x.shape[1]} positions exceed max_length, {len(self.table)}")
        return x + self.table[: x.shape[1]]


class EncoderLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(config)
        self.self_attention_norm = LayerNorm(config)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = LayerNorm(config)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Mask = None) -> Tensor:
        x = self.self_attention_norm(x + self.dropout(self.self_attention(x, x, x, mask)))
        output: Tensor = self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))
        return output


class DecoderLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(config)
        self.self_attention_norm = LayerNorm(config)
        self.cross_attention = MultiHeadAttention(config)
        self.cross_attention_norm = LayerNorm(config)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = LayerNorm(config)
        self.dropout = Dropout(config.dropout)

    def forward(
        self,
        x: Tensor,
        memory: KeysValues,
        mask: Mask,
        memory_mask: Mask,
        extend: Callable[[KeysValues], KeysValues] | None = None,
    ) -> Tensor:
        """`extend` puts the keys and values of earlier tokens before those of `x`."""
        seen = self.self_attention.project(x, x)
        own = self.self_attention.attend(x, extend(seen) if extend else seen, mask)
        x = self.self_attention_norm(x + self.dropout(own))
        cross = self.cross_attention.attend(x, memory, memory_mask)
        x = self.cross_attention_norm(x + self.dropout(cross))
        output: Tensor = self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))
        return output


class Transformer(nn.Module):
    """Figure 1. Training and incremental decoding run the same `encode` and `decode`."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = Embedding(config)
        self.positions = PositionalEncoding(config)
        self.dropout = Dropout(config.dropout)
        self.encoder = nn.ModuleList(EncoderLayer(config) for _ in range(config.layers))
        self.decoder = nn.ModuleList(DecoderLayer(config) for _ in range(config.layers))
        self.criterion = CrossEntropy()

    def forward(self, source: Tensor, decoder_input: Tensor) -> Tensor:
        return self.logits(self.decode(decoder_input, self.encode(source)))

    def encode(self, source: Tensor, places: Tensor | None = None, mask: Mask = None) -> Memory:
        mask = source.ne(PAD).unsqueeze(1) if mask is None else mask
        x = self.dropout(self.positions(self.embedding(source), places))
        for layer in self.encoder:
            x = layer(x, mask)
        attentions = (layer.cross_attention for layer in self.decoder)
        return Memory([attention.project(x, x) for attention in attentions], mask)  # type: ignore[union-attr, operator]

    def decode(
        self,
        tokens: Tensor,
        memory: Memory,
        places: Tensor | None = None,
        mask: Mask = "causal",
        past: Past | None = None,
    ) -> Tensor:
        """The decoder's output for a whole target, or for tokens at `places` that follow `past`."""
        x: Tensor = self.dropout(self.positions(self.embedding(tokens), places))
        for index, layer in enumerate(self.decoder):
            extend = partial(past.extend, index) if past else None
            x = layer(x, memory.layers[index], mask, memory.mask, extend)
        return x

    def logits(self, states: Tensor) -> Tensor:
        return states @ self.embedding.table.T

    def loss(self, source: Tensor, target: Tensor, smoothing: float) -> Tensor:
        """The smoothed loss per real token of `target`, each predicted from those before it."""
        shifted = functional.pad(target[:, :-1], (1, 0), value=START)
        states = self.decode(shifted, self.encode(source))
        return projected_loss(states, self.embedding.table, target, smoothing, self.criterion)
