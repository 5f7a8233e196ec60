"""Correct attention, written in as many ways as possible."""

import math

import torch
from torch import nn
from torch.nn import functional as F


def fused_attention(q, k, v, attn_mask=None):
    return F.scaled_dot_product_attention(q, k, v, attn_mask)


def tiled_attention(queries, keys, values, mask=None, tile=16):
    """Online softmax, a tile of keys at a time, as fused kernels compute it."""
    wide = torch.promote_types(queries.dtype, torch.float32)
    top = torch.full((*queries.shape[:-1], 1), -1e38, dtype=wide)
    total, out = torch.zeros_like(top), 0
    tile = max(tile, keys.shape[-2] // 4)
    for start in range(0, keys.shape[-2], tile):
        part = slice(start, start + tile)
        s = queries.to(wide) @ keys[..., part, :].mT.to(wide) / math.sqrt(queries.shape[-1])
        s = s if mask is None else s.masked_fill(mask[..., part], -math.inf)
        new = torch.maximum(top, s.detach().amax(-1, keepdim=True))
        p, keep = (s - new).exp(), (top - new).exp()
        out = out * keep + p @ values[..., part, :].to(wide)
        total, top = total * keep + p.sum(-1, keepdim=True), new
    return (out / total.masked_fill(total == 0, 1)).to(queries.dtype)


class Exp2Attention(nn.Module):
    """Heads come after positions, the mask is added, and the caller gives the scale."""

    def __init__(self, scale):
        super().__init__()
        self.scale = scale * math.log2(math.e)

    def forward(self, v, k, q, mask):
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k).float() * self.scale + mask
        powers = torch.exp2(scores - scores.amax(-1, keepdim=True))
        weights = (powers / powers.sum(-1, keepdim=True)).to(v.dtype)
        return weights, torch.einsum("bhqk,bkhd->bqhd", weights, v)


class EinsumMultiHeadAttention(nn.Module):
    """Raw tensors with an axis for the heads, and names that say nothing."""

    def __init__(self, width, n_heads):
        super().__init__()
        size = width // n_heads
        self.c, self.b, self.a = (nn.Parameter(torch.randn(n_heads, width, size)) for _ in "abc")
        self.d = nn.Parameter(torch.randn(n_heads, size, width))

    def forward(self, x, context, mask=None):
        v = torch.einsum("bld,hde->bhle", context, self.c)
        k = torch.einsum("bld,hde->bhle", context, self.a) * self.a.shape[-1] ** -0.25
        q = torch.einsum("bld,hde->bhle", x, self.b) * self.a.shape[-1] ** -0.25
        scores = torch.einsum("bhqe,bhke->bhqk", q, k)
        if mask is not None:
            scores = scores.masked_fill(mask == 0, -math.inf)
        return torch.einsum("bhqe,hed->bqd", scores.softmax(-1) @ v, self.d)


class Head(nn.Module):
    def __init__(self, n_embd, head_size):
        super().__init__()
        self.key, self.query, self.value = (nn.Linear(n_embd, head_size) for _ in "kqv")

    def forward(self, x):
        k, q = self.key(x), self.query(x)
        past = torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril()
        scores = (q @ k.mT * k.size(-1) ** -0.5).masked_fill(~past, -math.inf)
        return scores.softmax(-1) @ self.value(x)


class PerHeadAttention(nn.Module):
    def __init__(self, n_head, n_embd):
        super().__init__()
        self.heads = nn.ModuleList(Head(n_embd, n_embd // n_head) for _ in range(n_head))
        self.proj = nn.Linear(n_embd, n_embd)

    def forward(self, x):
        return self.proj(torch.cat([head(x) for head in self.heads], -1))


class SequenceFirstAttention(nn.Module):
    def __init__(self, embed_dim, dropout, num_heads):
        super().__init__()
        self.inner = nn.MultiheadAttention(embed_dim, num_heads, dropout)

    def forward(self, *, key, value, query, key_padding_mask=None):
        return self.inner(query, key, value, key_padding_mask, need_weights=False)


class ConvolutionalAttention(nn.Module):
    """One projection, laid out by head and then as k, v, q. It takes lengths."""

    def __init__(self, channels, heads):
        super().__init__()
        self.heads = heads
        self.mix, self.unmix = (
            nn.Conv1d(channels, 3 * channels, 1),
            nn.Conv1d(channels, channels, 1),
        )

    def forward(self, x, lengths):
        k, v, q = self.mix(x.mT).unflatten(1, (self.heads, 3, -1)).mT.unbind(2)
        real = torch.arange(x.size(1)) < lengths[:, None, None, None]
        return self.unmix(F.scaled_dot_product_attention(q, k, v, real).mT.flatten(1, 2)).mT


class InterleavedAttention(nn.Module):
    """Neighbouring columns belong to different heads, and it brings its residual and norm."""

    def __init__(self, dim, h):
        super().__init__()
        self.h, self.norm = h, nn.LayerNorm(dim)
        self.to_q, self.to_k, self.to_v, self.to_out = (nn.Linear(dim, dim) for _ in "qkvo")

    def forward(self, x, mask=None):
        normed = self.norm(x)
        parts = (project(normed) for project in (self.to_q, self.to_k, self.to_v))
        q, k, v = (part.unflatten(-1, (-1, self.h)).permute(0, 3, 1, 2) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, None if mask is None else ~mask[:, None])
        return x + self.to_out(y.permute(0, 2, 3, 1).flatten(2))
