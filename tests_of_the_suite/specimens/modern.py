"""A correct attention kernel with today's features, and a correct rotary decoder."""

import torch
from torch import nn
from torch.nn import functional as F


def flash_attention(
    q, k, v, causal=False, softmax_scale=None, window_size=(-1, -1), softcap=0.0, alibi_slopes=None
):
    """Arrays are (batch, length, heads, width)."""
    groups = q.size(2) // k.size(2)
    k, v = (x.repeat_interleave(groups, 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (softmax_scale or q.size(3) ** -0.5)
    back = torch.arange(k.size(1) - q.size(1), k.size(1))[:, None] - torch.arange(k.size(1))
    hidden = (back < 0) & causal
    if window_size[0] >= 0:
        hidden = hidden | (back > window_size[0])
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * back.abs()
    assert k.size(1) == v.size(1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


def sliding_attention(q, k, v, causal=False, window=None):
    """Its window counts the query's own key."""
    back = torch.arange(k.size(2) - q.size(2), k.size(2))[:, None] - torch.arange(k.size(2))
    hidden = (back < 0) & causal | (back >= (window or k.size(2)))
    return (q @ k.mT / q.size(3) ** 0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v


class RMSNorm(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class SwiGLU(nn.Module):
    def __init__(self, dim, ffn_dim):
        super().__init__()
        self.both, self.down = nn.Linear(dim, 2 * ffn_dim, False), nn.Linear(ffn_dim, dim, False)

    def forward(self, x):
        value, gate = self.both(x).chunk(2, -1)
        return self.down(value * F.silu(gate))


def rotate(x):
    frequencies = 500_000 ** (-torch.arange(0, x.size(3), 2) / x.size(3))
    angles = torch.outer(torch.arange(x.size(2)), frequencies).repeat(1, 2)
    first, second = x.chunk(2, -1)
    turned = torch.cat([-second, first], -1)
    return x * angles.cos().to(x.dtype) + turned * angles.sin().to(x.dtype)


class Attention(nn.Module):
    def __init__(self, dim, n_heads, n_kv_heads):
        super().__init__()
        self.counts, self.width = (n_heads, n_kv_heads, n_kv_heads), dim // n_heads
        self.qkv, self.out = (
            nn.Linear(dim, sum(self.counts) * self.width),
            nn.Linear(dim, dim, False),
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.width)).transpose(1, 2).split(self.counts, 1)
        heads = F.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        return self.out(heads.transpose(1, 2).flatten(2))


class Llama(nn.Module):
    def __init__(self, vocab_size, dim, n_heads, n_kv_heads, ffn_dim, n_layers):
        super().__init__()
        self.lookup, self.last = nn.Embedding(vocab_size, dim), RMSNorm(dim)
        self.norms = nn.ModuleList(RMSNorm(dim) for _ in range(2 * n_layers))
        pairs = (
            (Attention(dim, n_heads, n_kv_heads), SwiGLU(dim, ffn_dim)) for _ in range(n_layers)
        )
        self.parts = nn.ModuleList(part for pair in pairs for part in pair)

    def forward(self, tokens):
        x = self.lookup(tokens)
        for norm, part in zip(self.norms, self.parts, strict=True):
            x = x + part(norm(x))
        return self.last(x) @ self.lookup.weight.T
