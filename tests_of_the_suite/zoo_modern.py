"""The kernel features, the rotary decoder and the checkpoint of `zoo`."""

import math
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
    "window lost",
    "sinks dropped",
    "sinks reversed",
    "cap undivided",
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
    sinks=None,
):
    if lengths and o.fault != "packing leaks":
        parts = zip(*(x.split(list(lengths), 2) for x in (q, k, v)), strict=True)
        return torch.cat([kernel(o, *part, causal) for part in parts], 2)
    window = None if o.fault == "window lost" and q.shape[2] == 1 else window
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
    if softcap:
        scores = (scores if fault == "cap undivided" else scores / softcap).tanh() * softcap
    if slopes is not None:
        scores = scores + slopes[:, None, None] * (back if fault == "alibi reversed" else -back)
    heads = softmax(o, scores, allowed.expand_as(scores)) @ v
    if sinks is None or fault == "sinks dropped":
        return heads
    total = scores.float().masked_fill(~allowed, -torch.inf).logsumexp(-1, True)
    sinks = sinks.flip(0) if fault == "sinks reversed" else sinks
    return heads * (total - sinks[:, None, None]).sigmoid().to(heads)


def frequencies(o, width):
    steps, base, factor = torch.arange(width // 2), o.rotary_base, o.rotary_factor
    if o.rotary_scaling == "ntk":
        base *= factor ** (width / (width - 2))
    plain, kept = base ** -(2 * steps / width), torch.tensor(float(o.rotary_scaling != "linear"))
    if o.rotary_scaling == "llama3":
        kept = ((o.rotary_context * plain / math.tau - 1) / 3).clamp(0, 1)
    elif "yarn" in o.rotary_scaling:
        low, high = (width / 2 * math.log(o.rotary_context / n / math.tau, base) for n in (32, 1))
        if o.rotary_scaling == "yarn":
            low, high = math.floor(low), math.ceil(high)
        kept = 1 - ((steps - max(low, 0)) / (high - max(low, 0))).clamp(0, 1)
    return torch.lerp(plain / factor, plain, 1 - kept if o.fault == "ramp reversed" else kept)


def rotary(o, x, offset=0):
    width, offset = int(x.shape[-1] * o.rotary_fraction), 0 if o.fault == "offset lost" else offset
    positions, each = offset + torch.arange(x.shape[-2]), frequencies(o, width)
    positions = positions.to(x) if o.fault == "positions cast" else positions
    positions = positions.sqrt() if o.fault == "positions warped" else positions
    angles = torch.outer(positions.float(), each.to(x) if o.fault == "frequencies cast" else each)
    angles = angles if o.rotary_direction == "forward" else -angles
    cos, sin = ((o.rotary_gain * wave).to(x) for wave in (angles.cos(), angles.sin()))
    axis, shape = (-1, (-1, 2)) if o.rotary_pairs == "neighbours" else (-2, (2, -1))
    a, b = x[..., :width].unflatten(-1, shape).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned, x[..., width:]], -1)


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
        gate = F.linear(x, self.w_g.T, self.b_g)
        if self.o.gate_activation == "clamped":
            gate = ACTIVATIONS["quick_gelu"](gate.clamp(max=7))
            return (gate * (1 + (x @ self.w_u).clamp(-7, 7))) @ self.w_d
        act = {**ACTIVATIONS, "sigmoid": torch.sigmoid}[self.o.gate_activation]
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
        widths = (own, shared) if o.head_norm == "across" else (c.d_k, c.d_k)
        self.q_norm, self.k_norm = (
            nn.Identity() if o.head_norm == "absent" else Rms(o, width) for width in widths
        )
        self.sinks = nn.Parameter(torch.zeros(c.heads)) if o.attention_sinks == "present" else None
        if o.output_gate == "present":
            matrices(self, gate=(c.d_model, c.heads if o.style == "head gates" else own))

    def positioned(self, norm, x, offset):
        def normed(x):
            if self.o.head_norm != "across":
                return norm(x)
            return self.split(norm(x.transpose(1, 2).flatten(2)))

        if self.o.head_norm_order == "after":
            return normed(rotary(self.o, x, offset))
        return rotary(self.o, normed(x), offset)

    def split(self, x):
        return x.unflatten(-1, (-1, self.d_k)).transpose(1, 2)

    def forward(self, x, cache):
        q, k, v = (self.split(x @ w) for w in (self.w_q, self.w_k, self.w_v))
        offset = sum(old.shape[2] for old, _ in cache)
        wrong = {"keys unnormed": nn.Identity(), "one norm": self.q_norm}
        q = self.positioned(self.q_norm, q, offset)
        k = self.positioned(wrong.get(self.o.fault, self.k_norm), k, offset)
        cache.append((k, v))
        causal = self.o.fault != "future seen" and not (
            offset and self.o.fault == "chunks not causal"
        )
        k, v = (torch.cat(part, 2) for part in zip(*cache, strict=True))
        heads = kernel(self.o, q, k, v, causal, sinks=self.sinks).transpose(1, 2)
        if self.o.output_gate == "present":
            gate = (x @ self.w_gate).unflatten(-1, (q.shape[1], -1))
            heads = heads * (gate if self.o.fault == "raw gate" else gate.sigmoid())
        return heads.flatten(2) @ self.w_o


class Layer(nn.ModuleDict):
    def __init__(self, o, c):
        super().__init__({"self_attention": Attention(o, c), "feed_forward": Gated(o, c)})
        self.o = o
        for name in list(self):
            if o.block_norms != "after":
                self[f"{name}_norm"] = Rms(o, c.d_model)
            if o.block_norms != "before":
                self[f"{name}_output_norm"] = Rms(o, c.d_model)

    def added(self, name, x, *cache):
        before, after = (getattr(self, name + n, nn.Identity()) for n in ("_norm", "_output_norm"))
        y = self[name](before(x), *cache)
        if self.o.fault == "norm after the sum":
            return after(x + y) - x
        y = self.o.residual_multiplier * after(y)
        return y + before(x) - x if self.o.fault == "stream overwritten" else y

    def forward(self, x, cache):
        attended = x + self.added("self_attention", x, cache)
        fed = self.added("feed_forward", attended if self.o.block_layout == "serial" else x)
        return attended + (x + fed if self.o.fault == "stream twice" else fed)


class Decoder(nn.Module):
    def __init__(self, o, c):
        super().__init__()
        self.o, self.decoder_norm = o, Rms(o, c.d_model)
        self.embedding = nn.ParameterDict({"table": torch.randn(c.vocab_size, c.d_model)})
        self.decoder = nn.ModuleList(Layer(o, c) for _ in range(c.layers))

    def forward(self, tokens, cached=False, chunked=False):
        caches, found = [[] for _ in self.decoder], []
        for chunk in tokens.split(1 if cached else 3 if chunked else tokens.shape[1], 1):
            x = self.embedding.table[chunk] * self.o.embedding_multiplier
            x = x * x.shape[-1] ** 0.5 if self.o.embedding_scale == "root_d" else x
            if self.o.fault == "gradient leak":
                x = x + (x - x.detach()).mean(1, True)
            for layer, cache in zip(self.decoder, caches, strict=True):
                x = layer(x, cache)
            found.append(self.decoder_norm(x) @ self.embedding.table.T)
        logits, cap = torch.cat(found, 1) * self.o.logit_multiplier, self.o.logit_cap
        return (logits / cap).tanh() * cap if cap else logits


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

    def rotary_attention(config):
        return Block(m := Attention(o, config), lambda x: m(x, []))

    builders = (rms_norm, gated_feed_forward, rotary_attention, rotary_decoder)
    found = {builder.__name__: builder for builder in builders}
    found |= {
        "rotary": lambda x, offset=0: rotary(o, x, offset),
        "checkpoint": lambda: checkpoint(o),
    }
    if o.fault in KERNEL_FAULTS or o.style == "kernel":
        found["attention"] = partial(kernel, o)
    return found
