"""The paper's model in plain code, with no adapter. Faults are planted in its text."""

import math

import torch
from torch import nn

PAD = 0


def softmax(scores):
    powers = torch.exp(scores.float() - scores.float().amax(dim=-1, keepdim=True))
    return (powers / powers.sum(dim=-1, keepdim=True)).to(scores.dtype)


def attention(query, key, value, mask=None):
    scores = query @ key.transpose(-2, -1) / math.sqrt(query.size(-1))
    if mask is None:
        return softmax(scores) @ value
    alive = mask.any(dim=-1, keepdim=True)
    scores = scores.masked_fill(~mask & alive, -math.inf)
    weights = softmax(scores) * alive
    return weights @ value


def causal_mask(size):
    return torch.ones(size, size, dtype=torch.bool).tril(0)


class Dropout(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        if not self.training:
            return x
        keep = torch.rand(x.shape) >= self.rate
        return x * keep / (1 - self.rate)


class MultiHeadAttention(nn.Module):
    def __init__(self, d_model, heads):
        super().__init__()
        self.heads = heads
        self.w_q = nn.Linear(d_model, d_model, bias=False)
        self.w_k = nn.Linear(d_model, d_model, bias=False)
        self.w_v = nn.Linear(d_model, d_model, bias=False)
        self.w_o = nn.Linear(d_model, d_model, bias=False)

    def split(self, x):
        return x.reshape(x.size(0), x.size(1), self.heads, -1).transpose(1, 2)

    def forward(self, query, key, value, mask=None):
        q = self.split(self.w_q(query))
        k = self.split(self.w_k(key))
        v = self.split(self.w_v(value))
        if mask is not None:
            mask = mask.unsqueeze(1)
        joined = attention(q, k, v, mask).transpose(1, 2).flatten(2)
        return self.w_o(joined)


class LayerNorm(nn.Module):
    def __init__(self, d_model, eps=1e-6):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(d_model))
        self.bias = nn.Parameter(torch.zeros(d_model))
        self.eps = eps

    def forward(self, x):
        wide = x.float()
        centred = wide - wide.mean(dim=-1, keepdim=True)
        variance = (centred**2).mean(dim=-1, keepdim=True)
        normed = centred / torch.sqrt(variance + self.eps)
        return self.gain * normed.to(x.dtype) + self.bias


class FeedForward(nn.Module):
    def __init__(self, d_model, d_ff):
        super().__init__()
        self.up = nn.Linear(d_model, d_ff)
        self.down = nn.Linear(d_ff, d_model)

    def forward(self, x):
        return self.down(torch.relu(self.up(x)))


class Embedding(nn.Module):
    def __init__(self, vocab_size, d_model):
        super().__init__()
        self.table = nn.Embedding(vocab_size, d_model)
        self.d_model = d_model

    def forward(self, tokens):
        return self.table(tokens) * self.d_model**0.5


class PositionalEncoding(nn.Module):
    def __init__(self, d_model, max_len):
        super().__init__()
        position = torch.arange(max_len).unsqueeze(1)
        column = torch.arange(d_model)
        angle = position / 10000 ** (2 * (column // 2) / d_model)
        self.register_buffer("pe", torch.where(column % 2 == 0, angle.sin(), angle.cos()))

    def forward(self, x):
        return x + self.pe[: x.size(1)]


class EncoderLayer(nn.Module):
    def __init__(self, d_model, heads, d_ff, dropout):
        super().__init__()
        self.attend = MultiHeadAttention(d_model, heads)
        self.transform = FeedForward(d_model, d_ff)
        self.norm_1 = LayerNorm(d_model)
        self.norm_2 = LayerNorm(d_model)
        self.drop = Dropout(dropout)

    def forward(self, x, mask=None):
        y = self.norm_1(x + self.drop(self.attend(x, x, x, mask)))
        return self.norm_2(y + self.drop(self.transform(y)))


class DecoderLayer(nn.Module):
    def __init__(self, d_model, heads, d_ff, dropout):
        super().__init__()
        self.look_back = MultiHeadAttention(d_model, heads)
        self.look_across = MultiHeadAttention(d_model, heads)
        self.think = FeedForward(d_model, d_ff)
        self.norms = nn.ModuleList(LayerNorm(d_model) for _ in range(3))
        self.thin = Dropout(dropout)

    def forward(self, x, memory, tgt_mask=None, src_mask=None):
        x = self.norms[0](x + self.thin(self.look_back(x, x, x, tgt_mask)))
        x = self.norms[1](x + self.thin(self.look_across(x, memory, memory, src_mask)))
        return self.norms[2](x + self.thin(self.think(x)))


class Transformer(nn.Module):
    def __init__(self, vocab_size, d_model, heads, d_ff, layers, dropout, max_len):
        super().__init__()
        sizes = d_model, heads, d_ff, dropout
        self.embedding = Embedding(vocab_size, d_model)
        self.positions = PositionalEncoding(d_model, max_len)
        self.encoder = nn.ModuleList([EncoderLayer(*sizes) for _ in range(layers)])
        self.decoder = nn.ModuleList([DecoderLayer(*sizes) for _ in range(layers)])
        self.dropout = Dropout(dropout)

    def embed(self, tokens):
        return self.dropout(self.positions(self.embedding(tokens)))

    def forward(self, source, target):
        real = (source != PAD).unsqueeze(1)
        past = causal_mask(target.size(1)).unsqueeze(0)
        memory = self.embed(source)
        for layer in self.encoder:
            memory = layer(memory, real)
        x = self.embed(target)
        for layer in self.decoder:
            x = layer(x, memory, past, real)
        return x @ self.embedding.table.weight.T


def label_smoothed_loss(logits, target, smoothing, pad_index):
    log_p = logits.float().log_softmax(dim=-1)
    right = -log_p.gather(-1, target.unsqueeze(-1)).squeeze(-1)
    spread = -log_p.mean(dim=-1)
    real = target != pad_index
    each = (1 - smoothing) * right + smoothing * spread
    return (each * real).sum() / real.sum()


def noam_rate(step, d_model, warmup):
    return d_model**-0.5 * min(step**-0.5, step * warmup**-1.5)
