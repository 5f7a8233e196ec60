"""A pre-norm decoder with ALiBi, on PyTorch's fused attention."""

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, VOCABULARY = 32, 4, 50


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.o = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def attend(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        slopes = 2 ** (-8 * torch.arange(1, HEADS + 1) / HEADS)
        bias = (-slopes[:, None, None] * distance).masked_fill(distance < 0, -torch.inf)
        each = functional.scaled_dot_product_attention(q, k, v, bias.to(x.dtype))
        return self.o(each.transpose(1, 2).flatten(2))

    def feed(self, x):
        return self.down(functional.gelu(self.up(x)))

    def forward(self, x):
        y = x + self.attend(self.first(x))
        return y + self.feed(self.second(y))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        self.decoder = nn.ModuleList(Layer() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        x = self.table(tokens)
        for layer in self.decoder:
            x = layer(x)
        return self.head(self.norm(x))


EXAMPLE = (torch.arange(20).view(2, 10) * 7 % 45 + 4,)
