"""Correct models that are built and called in many ways. All share one kind of layer."""

from dataclasses import dataclass

import torch
from torch import nn

SMALL = {"vocab_size": 50257, "context_length": 1024, "emb_dim": 192, "n_heads": 12, "n_layers": 2}


class Layer(nn.Module):
    def __init__(self, dim, heads, dropout=0.0):
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(dropout)
        self.first, self.second = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.mlp = nn.Sequential(nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))

    def forward(self, x, mask=None):
        q, k, v = self.qkv(self.first(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / q.size(-1) ** 0.5
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf)
        x = x + self.drop(self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2)))
        return x + self.drop(self.mlp(self.second(x)))


class Stack(nn.Module):
    def __init__(self, dim, heads, depth, dropout=0.0):
        super().__init__()
        self.layers = nn.ModuleList(Layer(dim, heads, dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(dim)

    def forward(self, x, mask=None):
        for layer in self.layers:
            x = layer(x, mask)
        return self.norm(x)


class Tokens(nn.Module):
    def __init__(self, vocab_size, max_len, dim):
        super().__init__()
        self.words, self.places = nn.Embedding(vocab_size, dim), nn.Embedding(max_len, dim)

    def forward(self, ids):
        return self.words(ids) + self.places(torch.arange(ids.size(1)))


class MaskedModel(nn.Module):
    def __init__(self, vocab_size=30522, dim=48, heads=4, depth=2, max_len=16, dropout=0.0):
        super().__init__()
        self.tokens = Tokens(vocab_size, max_len, dim)
        self.stack, self.head = Stack(dim, heads, depth, dropout), nn.Linear(dim, vocab_size)

    def forward(self, input_ids, attention_mask):
        real = attention_mask[:, None, None] == 1
        return self.head(self.stack(self.tokens(input_ids), real))


class FromADictionary(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.tokens = Tokens(cfg["vocab_size"], cfg["context_length"], cfg["emb_dim"])
        self.stack = Stack(cfg["emb_dim"], cfg["n_heads"], cfg["n_layers"])
        self.head = nn.Linear(cfg["emb_dim"], cfg["vocab_size"])

    def forward(self, ids):
        past = torch.ones(ids.size(1), ids.size(1), dtype=torch.bool).tril()
        return self.head(self.stack(self.tokens(ids), past))


@dataclass
class Settings:
    vocab_size: int = -1
    dim: int = 32
    n_head: int = 2
    n_layer: int = 3
    max_seq_len: int = 64


class Served(nn.Module):
    """It has to be set up before its first call, and is told its positions."""

    def __init__(self, settings: Settings):
        super().__init__()
        self.tokens = Tokens(settings.vocab_size, settings.max_seq_len, settings.dim)
        self.stack, self.past = Stack(settings.dim, settings.n_head, settings.n_layer), None

    def prepare(self, max_seq_len):
        self.past = torch.ones(max_seq_len, max_seq_len, dtype=torch.bool).tril()

    def forward(self, ids, input_pos):
        return self.stack(self.tokens(ids), self.past[input_pos][:, input_pos])


class Classifier(nn.Module):
    def __init__(self, n_features, n_classes, d_model=32, heads=2, depth=3):
        super().__init__()
        self.lift, self.head = nn.Linear(n_features + 1, d_model), nn.Linear(d_model, n_classes)
        self.stack = Stack(d_model, heads, depth)

    def forward(self, series):
        return self.head(self.stack(self.lift(series)).mean(1))


class Pictures(nn.Module):
    def __init__(self, image_size=28, patch_size=4, dim=32, heads=2, depth=3):
        super().__init__()
        self.patches = nn.Conv2d(1, dim, patch_size, patch_size)
        self.places = nn.Parameter(torch.randn((image_size // patch_size) ** 2, dim))
        self.stack, self.head = Stack(dim, heads, depth), nn.Linear(dim, 10)

    def forward(self, x):
        return self.head(self.stack(self.patches(x).flatten(2).mT + self.places)[:, 0])


class Translator(nn.Module):
    """It has no forward, takes its parts ready-made, and leaves its head to the caller."""

    def __init__(self, body, embed, generator):
        super().__init__()
        self.body, self.embed, self.generator = body, embed, generator

    def encode(self, src, src_padding):
        return self.body.encoder(self.embed(src), src_key_padding_mask=src_padding)

    def decode(self, tgt, memory, tgt_mask, src_padding):
        return self.body.decoder(self.embed(tgt), memory, tgt_mask, None, None, src_padding)


def make_translator(vocab_size, d_model=32, heads=2, layers=3):
    body = nn.Transformer(d_model, heads, layers, layers, 48, 0.0, batch_first=True)
    return Translator(body, Tokens(vocab_size, 64, d_model), nn.Linear(d_model, vocab_size))
