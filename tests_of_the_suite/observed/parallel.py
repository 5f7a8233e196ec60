"""An encoder of vectors, with parallel blocks and a learned bias for each distance."""

import torch
from torch import nn

WIDTH, HEADS, REACH = 32, 4, 8


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.offsets = nn.LayerNorm(WIDTH), nn.Embedding(2 * REACH + 1, HEADS)
        self.attend = nn.MultiheadAttention(WIDTH, HEADS)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 64), nn.SiLU(), nn.Linear(64, WIDTH))

    def forward(self, x):
        distance = torch.arange(len(x))[:, None] - torch.arange(len(x))
        bias = self.offsets(distance.clamp(-REACH, REACH) + REACH).permute(2, 0, 1)
        y = self.norm(x)
        attended, _ = self.attend(y, y, y, attn_mask=bias.repeat(x.shape[1], 1, 1))
        return x + attended + self.feed(y)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.entry, self.exit = nn.Linear(6, WIDTH), nn.Linear(WIDTH, 3)
        self.encoder = nn.Sequential(*(Layer() for _ in range(3)))

    def forward(self, series):
        """Positions come first, and then samples."""
        return self.exit(self.encoder(self.entry(series)).mean(0))


EXAMPLE = (torch.arange(120.0).view(10, 2, 6).sin(),)
