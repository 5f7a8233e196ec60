"""The Transformer of section 3. Its `state_dict` has the spec's parameter names and shapes."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from transformer_spec import PAD, START, Config
from transformer_torch import kernels
from transformer_torch.cache import Cache, KeysValues, LayerCache
from transformer_torch.loss import projected_loss


def causal_mask(queries: int, keys: int, device: torch.device | None = None) -> Tensor:
    """True where a query may attend; the last query is aligned with the last key."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


def glorot(rows: int, columns: int, gain: float = 1.0) -> nn.Parameter:
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(rows, columns), gain))


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        return kernels.dropout(x, self.rate) if self.training and self.rate else x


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

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        return self.attend(query, self.project(key, value), mask)

    def project(self, key: Tensor, value: Tensor) -> KeysValues:
        return self._split(key @ self.w_k), self._split(value @ self.w_v)

    def attend(self, query: Tensor, projected: KeysValues, mask: Tensor | None) -> Tensor:
        mask = None if mask is None else mask.unsqueeze(-3)
        heads = kernels.attention(self._split(query @ self.w_q), *projected, mask)
        return heads.transpose(1, 2).flatten(2) @ self.w_o

    def _split(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:2], self.heads, -1).transpose(1, 2)


class FeedForward(nn.Module):
    """Equation 2."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.w_1 = glorot(config.d_model, config.d_ff)
        self.b_1 = nn.Parameter(torch.zeros(config.d_ff))
        self.w_2 = glorot(config.d_ff, config.d_model)
        self.b_2 = nn.Parameter(torch.zeros(config.d_model))

    def forward(self, x: Tensor) -> Tensor:
        hidden = functional.linear(x, self.w_1.T, self.b_1).relu()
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

    def forward(self, x: Tensor, start: int = 0) -> Tensor:
        end = start + x.shape[1]
        if end > len(self.table):
            raise ValueError(f"{end} positions exceed max_length, {len(self.table)}")
        return x + self.table[start:end]


class EncoderLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(config)
        self.self_attention_norm = LayerNorm(config)
        self.feed_forward = FeedForward(config)
        self.feed_forward_norm = LayerNorm(config)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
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
        self, x: Tensor, cache: LayerCache, mask: Tensor | None, memory_mask: Tensor | None
    ) -> Tensor:
        """`cache` holds the projected encoder output, and gains the keys and values of `x`."""
        own = self.self_attention.attend(x, cache.extend(self.self_attention.project(x, x)), mask)
        x = self.self_attention_norm(x + self.dropout(own))
        cross = self.cross_attention.attend(x, cache.memory, memory_mask)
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

    def forward(self, source: Tensor, decoder_input: Tensor) -> Tensor:
        return self.logits(self.decode(decoder_input, self.encode(source)))

    def encode(self, source: Tensor) -> Cache:
        mask = (source != PAD)[:, None, :]
        x = self.dropout(self.positions(self.embedding(source)))
        for layer in self.encoder:
            x = layer(x, mask)
        attentions = (layer.cross_attention for layer in self.decoder)
        return Cache([attention.project(x, x) for attention in attentions], mask)  # type: ignore[union-attr, operator]

    def decode(self, tokens: Tensor, cache: Cache) -> Tensor:
        """The decoder's output for `tokens`, which follow those already in `cache`."""
        start, count = cache.length, tokens.shape[1]
        mask = causal_mask(count, start + count, tokens.device) if count > 1 else None
        x: Tensor = self.dropout(self.positions(self.embedding(tokens), start))
        for layer, layer_cache in zip(self.decoder, cache.layers, strict=True):
            x = layer(x, layer_cache, mask, cache.memory_mask)
        return x

    def logits(self, states: Tensor) -> Tensor:
        return states @ self.embedding.table.T

    def step(self, cache: Cache, parents: Tensor, tokens: Tensor) -> Tensor:
        """Extend row `parents[i]` of `cache` by `tokens[i]`, and predict what follows."""
        cache.select(parents)
        return self.logits(self.decode(tokens[:, None], cache)[:, 0])

    def loss(self, source: Tensor, target: Tensor, smoothing: float) -> Tensor:
        """The smoothed loss per real token of `target`, each predicted from those before it."""
        shifted = functional.pad(target[:, :-1], (1, 0), value=START)
        states = self.decode(shifted, self.encode(source))
        return projected_loss(states, self.embedding.table, target, smoothing)
