"""The kernel features, the rotary decoder and the checkpoint of `zoo`."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from transformer_spec import PAD, Block, Config
from zoo_model import ACTIVATIONS, Dropout, Model, softmax

KERNEL_FAULTS = (
    "groups tiled",
    "scale twice",
    "alibi reversed",
    "window wide",
    "cap last",
    "packing leaks",
)


def kernel(
    o,
    q,
    k,
    v,
    causal=False,
    grouped=False,
    scale=None,
    slopes=None,
    window=None,
    softcap=None,
    lengths=None,
):
    if lengths and o.fault != "packing leaks":
        parts = zip(*(x.split(list(lengths), 2) for x in (q, k, v)), strict=True)
        return torch.cat([kernel(o, *part, causal) for part in parts], 2)
    times, fault = q.shape[1] // k.shape[1], o.fault
    k, v = (
        x.repeat(1, times, 1, 1) if fault == "groups tiled" else x.repeat_interleave(times, 1)
        for x in (k, v)
    )
    usual = q.shape[-1] ** -0.5
    scores = q @ k.mT * (usual if not scale else scale * (usual if fault == "scale twice" else 1))
    back = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])
    allowed = ((back >= 0) | (not causal)) & (back < (window or 10**6) + (fault == "window wide"))
    if fault == "cap last" and softcap:
        return ((scores.masked_fill(~allowed, -torch.inf) / softcap).tanh() * softcap).softmax(
            -1
        ) @ v
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    if slopes is not None:
        scores = scores + slopes[:, None, None] * (back if fault == "alibi reversed" else -back)
    return softmax(o, scores, allowed.expand_as(scores)) @ v


def rotary(o, x, offset=0):
    width, offset = x.shape[-1], 0 if o.fault == "offset lost" else offset
    angles = torch.outer(
        offset + torch.arange(x.shape[-2]), o.rotary_base ** -(torch.arange(0, width, 2) / width)
    )
    axis, shape = (-1, (-1, 2)) if o.rotary_pairs == "neighbours" else (-2, (2, -1))
    (a, b), cos, sin = x.unflatten(-1, shape).unbind(axis), angles.cos().to(x), angles.sin().to(x)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)


class Rms(nn.Module):
    def __init__(self, o, width):
        super().__init__()
        self.o, self.gain = o, nn.Parameter(torch.ones(width))

    def forward(self, x):
        x = x - x.mean(-1, True) if self.o.fault == "rms centred" else x
        gain = self.gain + (self.o.rms_gain == "one_plus")
        return F.rms_norm(x, x.shape[-1:], eps=self.o.norm_eps) * gain


def matrices(module, **shapes):
    for role, shape in shapes.items():
        module.register_parameter(f"w_{role}", nn.Parameter(torch.randn(shape)))


class Gated(nn.Module):
    def __init__(self, o, c):
        super().__init__()
        matrices(self, g=(c.d_model, c.d_ff), u=(c.d_model, c.d_ff), d=(c.d_ff, c.d_model))
        self.b_g = nn.Parameter(torch.zeros(c.d_ff)) if o.gate_bias == "present" else None
        self.o, self.drop = o, Dropout(o, c.dropout)

    def forward(self, x):
        act = {**ACTIVATIONS, "sigmoid": torch.sigmoid}[self.o.gate_activation]
        gate = F.linear(x, self.w_g.T, self.b_g)
        return (
            self.drop((gate if self.o.fault == "no gate" else act(gate)) * (x @ self.w_u))
            @ self.w_d
        )


class Attention(nn.Module):
    def __init__(self, o, c):
        super().__init__()
        own, shared = c.heads * c.d_k, (c.kv_heads or c.heads) * c.d_k
        matrices(
            self,
            q=(c.d_model, own),
            k=(c.d_model, shared),
            v=(c.d_model, shared),
            o=(own, c.d_model),
        )
        self.o, self.d_k = o, c.d_k
        self.q_norm, self.k_norm = (
            Rms(o, c.d_k) if o.head_norm == "present" else nn.Identity() for _ in "qk"
        )

    def forward(self, x, cache):
        q, k, v = (
            (x @ w).unflatten(-1, (-1, self.d_k)).transpose(1, 2)
            for w in (self.w_q, self.w_k, self.w_v)
        )
        offset = sum(old.shape[2] for old, _ in cache)
        q, k = rotary(self.o, self.q_norm(q), offset), rotary(self.o, self.k_norm(k), offset)
        cache.append((k, v))
        causal = self.o.fault != "future seen" and not (
            offset and self.o.fault == "chunks not causal"
        )
        heads = kernel(
            self.o, q, *(torch.cat(part, 2) for part in zip(*cache, strict=True)), causal
        )
        return heads.transpose(1, 2).flatten(2) @ self.w_o


class Decoder(nn.Module):
    def __init__(self, o, c):
        super().__init__()
        self.o, self.decoder_norm = o, Rms(o, c.d_model)
        self.embedding = nn.ParameterDict({"table": torch.randn(c.vocab_size, c.d_model)})
        self.decoder = nn.ModuleList(
            nn.ModuleDict(
                {
                    "self_attention": Attention(o, c),
                    "self_attention_norm": Rms(o, c.d_model),
                    "feed_forward": Gated(o, c),
                    "feed_forward_norm": Rms(o, c.d_model),
                }
            )
            for _ in range(c.layers)
        )

    def forward(self, tokens, cached=False, chunked=False):
        caches, found = [[] for _ in self.decoder], []
        for chunk in tokens.split(1 if cached else 3 if chunked else tokens.shape[1], 1):
            x = self.embedding.table[chunk]
            if self.o.fault == "gradient leak":
                x = x + (x - x.detach()).mean(1, True)
            for layer, cache in zip(self.decoder, caches, strict=True):
                x = x + layer.self_attention(layer.self_attention_norm(x), cache)
                x = x + layer.feed_forward(layer.feed_forward_norm(x))
            found.append(self.decoder_norm(x) @ self.embedding.table.T)
        return torch.cat(found, 1)


def checkpoint(o):
    config = Config(
        layers=1, d_model=8, d_ff=9, heads=2, d_k=4, d_v=4, vocab_size=20, max_length=32
    )
    torch.manual_seed(0)
    model = Model(o, config).eval()
    weights = {
        name: x.detach().double().numpy() for name, x in model.named().items() if x is not None
    }

    def call(source, target, key_mask=None, cached=False, chunked=False, other_backend=False):
        if key_mask is not None and o.fault != "reads padding":
            source = source.masked_fill(~key_mask, PAD)
        logits = (model.stepwise if cached else model)(source, target)
        return logits * (1.01 if chunked and o.fault == "chunks not causal" else 1)

    return Block(None, call, trained=(config, weights))


def components(o):
    def rms_norm(d_model):
        return Block(m := Rms(o, d_model), m)

    def gated_feed_forward(config):
        return Block(m := Gated(o, config), m)

    def rotary_decoder(config):
        return Block(m := Decoder(o, config), m)

    found = {
        builder.__name__: builder for builder in (rms_norm, gated_feed_forward, rotary_decoder)
    }
    found |= {
        "rotary": lambda x, offset=0: rotary(o, x, offset),
        "checkpoint": lambda: checkpoint(o),
    }
    if o.fault in KERNEL_FAULTS or o.style == "kernel":
        found["attention"] = partial(kernel, o)
    return found
