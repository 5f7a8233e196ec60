"""A decoder of today: rotary, grouped and capped attention in a window, with sinks and experts."""

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, KEY_HEADS, HEAD, VOCABULARY, EXPERTS = 32, 4, 2, 16, 50, 4


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.gain * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5))


def turn(x):
    rates = 500_000 ** -(torch.arange(0, HEAD, 2) / HEAD)
    angle = (torch.arange(x.shape[2])[:, None] * rates).repeat(1, 2)
    first, second = x.chunk(2, -1)
    return (x * angle.cos() + torch.cat([-second, first], -1) * angle.sin()).to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD, bias=False)
        self.o = nn.Linear(HEADS * HEAD, WIDTH, bias=False)
        self.q_norm, self.k_norm = Norm(HEAD), Norm(HEAD)
        self.sinks = nn.Parameter(torch.randn(HEADS))

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KEY_HEADS, KEY_HEADS], 1)
        q, k = turn(self.q_norm(q)), turn(self.k_norm(k))
        k, v = (each.repeat_interleave(HEADS // KEY_HEADS, 1) for each in (k, v))
        distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        hidden = (distance < 0) | (distance >= 12)
        scores = q @ k.mT * HEAD**-0.5
        scores = (20 * torch.tanh(scores / 20)).masked_fill(hidden, -torch.inf)
        sinks = self.sinks[:, None, None].expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        return self.o((weights @ v).transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, 48, bias=False) for _ in range(2))
        self.down = nn.Linear(48, WIDTH, bias=False)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.shared = nn.Linear(WIDTH, EXPERTS, bias=False), Gated()
        self.experts = nn.ModuleList(Gated() for _ in range(EXPERTS))

    def forward(self, x):
        rows = x.flatten(0, 1)
        shares, chosen = self.router(rows).softmax(-1).topk(2)
        shares = shares / shares.sum(-1, keepdim=True)
        total = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == number)
            total.index_add_(0, tokens, expert(rows[tokens]) * shares[tokens, slots, None])
        return total.view_as(x) + self.shared(x)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend, self.mix = Attention(), Mixture()
        self.first, self.second = Norm(WIDTH), Norm(WIDTH)

    def forward(self, x):
        x = x + self.attend(self.first(x))
        return x + self.mix(self.second(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(VOCABULARY, WIDTH), Norm(WIDTH)
        self.decoder = nn.ModuleList(Layer() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.table(tokens)
        for layer in self.decoder:
            x = layer(x)
        return self.head(self.norm(x))


EXAMPLE = (torch.arange(20).view(2, 10) * 7 % 45 + 4,)
