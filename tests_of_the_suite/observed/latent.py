"""Latent attention with scaled frequencies, sandwich norms, and experts that all run."""

import math

import torch
from torch import nn

WIDTH, HEADS, PLAIN, TURNED, LATENT, VOCABULARY, EXPERTS = 32, 2, 8, 16, 12, 50, 4


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def turn(x):
    rates = 10_000 ** -(torch.arange(0, TURNED, 2) / TURNED)
    kept = ((rates * 512 / math.tau - 1) / 3).clamp(0, 1)
    angle = torch.arange(x.shape[-2])[:, None] * (kept * rates + (1 - kept) * rates / 8)
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.exp(1j * angle)).flatten(-2).to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.down = linear(WIDTH, HEADS * (PLAIN + TURNED)), linear(WIDTH, LATENT + TURNED)
        self.norm, self.up = nn.RMSNorm(LATENT, 1e-6), linear(LATENT, HEADS * 2 * PLAIN)
        self.gate, self.o = linear(WIDTH, HEADS), linear(HEADS * PLAIN, WIDTH)

    def forward(self, x):
        q = self.q(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        small, common = self.down(x).split([LATENT, TURNED], -1)
        k, v = self.up(self.norm(small)).unflatten(-1, (HEADS, -1)).transpose(1, 2).chunk(2, -1)
        scores = q[..., :PLAIN] @ k.mT + turn(q[..., PLAIN:]) @ turn(common)[:, None].mT
        scores = scores / math.sqrt(PLAIN + TURNED)
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        each = (scores.masked_fill(later, -math.inf).softmax(-1) @ v).transpose(1, 2)
        return self.o((each * self.gate(x).sigmoid()[..., None]).flatten(2))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = linear(WIDTH, EXPERTS)
        self.register_buffer("nudge", torch.tensor([0.1, 0.0, -0.1, 0.05]))
        self.experts = nn.ModuleList(
            nn.Sequential(linear(WIDTH, 48), nn.GELU(), linear(48, WIDTH)) for _ in range(EXPERTS)
        )

    def forward(self, x):
        liking = self.router(x).sigmoid()
        chosen = (liking + self.nudge).topk(2).indices
        shares = liking.gather(-1, chosen)
        shares = shares / shares.sum(-1, keepdim=True)
        table = torch.zeros_like(liking).scatter(-1, chosen, shares)
        return sum(table[..., n, None] * expert(x) for n, expert in enumerate(self.experts))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend, self.mix = Attention(), Mixture()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH, 1e-6) for _ in range(4))

    def forward(self, x):
        x = x + self.norms[1](self.attend(self.norms[0](x)))
        return x + self.norms[3](self.mix(self.norms[2](x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.last = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH, 1e-6)
        self.decoder = nn.Sequential(*(Layer() for _ in range(3)))
        self.head = linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.last(self.decoder(self.words(tokens))))


EXAMPLE = (torch.arange(20).view(2, 10) * 7 % 45 + 4,)
