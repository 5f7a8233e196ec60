"""The paper's model, as tutorials write it."""

import math

import torch
from torch import nn

WIDTH, HEADS, VOCABULARY = 32, 4, 50


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        spread = torch.sqrt(centred.square().mean(-1, keepdim=True) + 1e-6)
        return self.gain * (centred / spread) + self.shift


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def heads(self, x):
        return x.view(len(x), -1, HEADS, WIDTH // HEADS).transpose(1, 2)

    def forward(self, x, memory, mask):
        q, k, v = self.heads(self.q(x)), self.heads(self.k(memory)), self.heads(self.v(memory))
        scores = q @ k.transpose(2, 3) / math.sqrt(WIDTH // HEADS)
        scores = scores.masked_fill(~mask, -math.inf)
        weights = scores.softmax(-1)
        return self.o((weights @ v).transpose(1, 2).reshape(x.shape))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(torch.relu(self.up(x)))


class Layer(nn.Module):
    def __init__(self, crosses):
        super().__init__()
        self.own, self.feed = Attention(), FeedForward()
        self.first, self.last, self.drop = Norm(), Norm(), nn.Dropout(0.1)
        if crosses:
            self.cross, self.second = Attention(), Norm()

    def forward(self, x, mask, memory=None, memory_mask=None):
        y = self.first(x + self.drop(self.own(x, x, mask)))
        if memory is not None:
            y = self.second(y + self.cross(y, memory, memory_mask))
        return self.last(y + self.feed(y))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.table.weight, std=WIDTH**-0.5)
        self.encoder = nn.ModuleList(Layer(False) for _ in range(3))
        self.decoder = nn.ModuleList(Layer(True) for _ in range(3))
        column = torch.arange(WIDTH)
        angle = torch.arange(64)[:, None] / 10000 ** (2 * (column // 2) / WIDTH)
        self.register_buffer("waves", torch.where(column % 2 == 0, angle.sin(), angle.cos()))

    def embed(self, ids):
        return self.table(ids) * math.sqrt(WIDTH) + self.waves[: ids.shape[1]]

    def forward(self, source, target):
        real = (source != 0)[:, None, None]
        earlier = torch.ones(target.shape[1], target.shape[1], dtype=torch.bool).tril()
        memory, x = self.embed(source), self.embed(target)
        for layer in self.encoder:
            memory = layer(memory, real)
        for layer in self.decoder:
            x = layer(x, earlier, memory, real)
        return x @ self.table.weight.T


EXAMPLE = (torch.arange(20).view(2, 10) * 7 % 45 + 4, torch.arange(20).view(2, 10) * 11 % 45 + 4)
