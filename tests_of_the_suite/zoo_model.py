"""The layers, model and loss of `zoo`. `o` holds the fault, the style and the variants."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from transformer_spec import PAD, START

ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda x: F.silu(1.702 * x) / 1.702,
    "squared_relu": lambda x: F.relu(x).square(),
}


def softmax(o, scores, mask=None):
    if o.fault == "mask after softmax":
        return scores.softmax(-1) * (1 if mask is None else mask)
    if mask is None:
        mask = torch.ones_like(scores, dtype=torch.bool)
    if mask.is_floating_point():
        bias = mask.masked_fill(mask.isfinite(), 0) if o.fault == "bias ignored" else mask
        scores, mask = scores + bias, mask > -math.inf
    if o.fault == "masking detaches" and not mask.all():
        scores = scores.detach()
    if o.fault == "padding on the query axis":
        return scores.masked_fill(~mask, -1e9).softmax(-1)
    fill = {"weak fill": -10, "finite fill": -1e4, "zero fill": 0}.get(o.fault, -math.inf)
    empty = ~mask.any(-1, keepdim=True) & (o.fault != "empty rows")
    x = scores.masked_fill(~mask, fill).masked_fill(empty, 0)
    if o.fault == "no max":
        weights = x.exp() / x.exp().sum(-1, keepdim=True)
    elif o.fault == "tempered":
        weights = (x / 1.1).softmax(-1)
    elif o.fault == "clamped":
        weights = x.clamp(max=20).softmax(-1)
    elif o.style == "exp2":
        wide = x.to(torch.promote_types(x.dtype, torch.float32)) * math.log2(math.e)
        powers = torch.exp2(wide - wide.amax(-1, keepdim=True))
        weights = (powers / powers.sum(-1, keepdim=True)).to(x.dtype)
    elif o.style == "by hand":
        powers = (x - x.amax(-1, keepdim=True)).exp()
        weights = powers / powers.sum(-1, keepdim=True)
    else:
        weights = x.softmax(-2 if o.fault == "softmax axis" else -1)
    return weights.masked_fill(empty, 0)


def triangle(o, queries, keys):
    shift = 0 if o.causal_alignment == "top_left" else keys - queries
    return torch.ones(queries, keys, dtype=torch.bool).tril(shift + (o.fault == "sees one ahead"))


def tiled(q, k, v, mask, tile=2):
    """Online softmax, a tile of keys at a time, as fused kernels compute it."""
    assert k.shape[-2] == v.shape[-2]
    wide = torch.promote_types(q.dtype, torch.float32)
    top = torch.full((*q.shape[:-1], 1), -1e38, dtype=wide)
    total, out = torch.zeros_like(top), 0
    tile = max(tile, k.shape[-2] // 8)
    for start in range(0, k.shape[-2], tile):
        part = slice(start, start + tile)
        s = q.to(wide) @ k[..., part, :].mT.to(wide) / math.sqrt(q.shape[-1])
        if mask is not None:
            m = mask[..., part]
            s = s + m if m.is_floating_point() else s.masked_fill(~m, -math.inf)
        new = torch.maximum(top, s.detach().amax(-1, keepdim=True))
        p, keep = (s - new).exp(), (top - new).exp()
        out = out * keep + p.to(q.dtype).to(wide) @ v[..., part, :].to(wide)
        total, top = total * keep + p.sum(-1, keepdim=True), new
    return (out / total.masked_fill(total == 0, 1)).to(q.dtype)


def attention(o, q, k, v, mask=None, causal=False, drop=None, width=None):
    if causal:
        past = triangle(o, q.shape[-2], k.shape[-2])
        if mask is None or mask.dtype == torch.bool:
            mask = past if mask is None else mask & past
        else:
            mask = mask.masked_fill(~past, -math.inf)
    if o.fault == "mask ignored":
        mask = None
    if o.fault == "stray values":
        v = v[..., : k.shape[-2], :]
    if o.fault == "gradient leak":
        v = v + (v - v.detach()).mean(-2, keepdim=True)
    if o.fault == "last tile" and k.shape[-2] > 64 and k.shape[-2] % 64:
        v = torch.cat([v[..., :-1, :], 0 * v[..., -1:, :]], -2)
    if o.style == "tiled":
        return tiled(q, k, v, mask)
    if o.style == "fused":
        return F.scaled_dot_product_attention(q, k, v, mask)
    d_k = q.shape[-1]
    scale = {"scale by d_model": width or d_k, "scale by d_k": d_k**2, "no scale": 1}.get(
        o.fault, d_k
    ) ** -0.5
    if o.style == "by hand":
        scores = torch.einsum("...qd,...kd->...qk", q * scale**0.5, k * scale**0.5)
    else:
        scores = q @ (k.reshape(k.mT.shape) if o.fault == "keys by reshape" else k.mT) * scale
    weights = softmax(o, scores, mask)
    return (drop(weights) if drop else weights) @ v


class Dropout(nn.Module):
    def __init__(self, o, rate):
        super().__init__()
        self.o, self.rate = o, rate

    def forward(self, x):
        fault = self.o.fault
        if fault == "evaluation sticks" and not self.training:
            self.rate = 0
        if fault == "mask shared by positions" and self.training:
            return x * F.dropout(torch.ones_like(x[:, :1]), self.rate)
        rate = self.rate / 2 if fault == "half the rate" else self.rate
        y = F.dropout(x, rate, self.training or fault == "drops in evaluation")
        return y * (1 - rate) if fault == "dropout unscaled" and self.training else y


class Norm(nn.Module):
    def __init__(self, o, c):
        super().__init__()
        self.o = o
        self.scale = nn.Parameter(torch.ones(1 if o.fault == "scalar gain" else c.d_model))
        self.shift = nn.Parameter(torch.zeros(c.d_model)) if o.norm_bias == "present" else None

    def forward(self, x):
        o, mean = self.o, x.mean(-1, keepdim=True)
        variance = ((x - mean) ** 2).mean(-1, keepdim=True)
        if o.fault == "one-pass variance":
            variance = (x * x).mean(-1, keepdim=True) - mean * mean
        if o.fault == "sample variance":
            variance = variance * x.shape[-1] / max(1, x.shape[-1] - 1)
        if o.fault == "no root":
            y = (x - mean) / (variance + o.norm_eps)
        elif o.fault == "no centring":
            y = F.rms_norm(x, x.shape[-1:], eps=o.norm_eps)
        elif o.fault == "eps outside":
            y = (x - mean) / (variance.sqrt() + o.norm_eps)
        elif o.style == "by hand" or o.fault:
            y = (x - mean) / (variance + o.norm_eps).sqrt()
        else:
            y = F.layer_norm(x, x.shape[-1:], eps=o.norm_eps)
        return y * self.scale + (0 if self.shift is None else self.shift)

    def named(self):
        return {"gain": self.scale, "bias": self.shift}


class MultiHead(nn.Module):
    def __init__(self, o, c, causal=False):
        super().__init__()
        bias = o.attention_bias == "present"
        self.o, self.c, self.causal = o, c, causal
        self.widths = [c.heads * c.d_k, c.heads * c.d_v, c.heads * c.d_k]
        self.out = nn.Linear(c.heads * c.d_v, c.d_model, bias)
        self.kvq = nn.Linear(c.d_model, sum(self.widths), bias)
        self.drop = Dropout(o, c.dropout) if o.inner_dropout == "present" else None

    def forward(self, query, key, value, mask=None):
        if self.o.fault == "across the batch":
            return self.attend(*(x.transpose(0, 1) for x in (query, key, value))).transpose(0, 1)
        return self.attend(query, key, value, mask)

    def attend(self, query, key, value, mask=None):
        o, heads = self.o, self.c.heads
        k, v, q = (self.kvq(x).split(self.widths, -1)[i] for i, x in enumerate((key, value, query)))
        if o.fault == "heads by reshape":
            q, k, v = (x.reshape(len(x), heads, x.shape[1], -1) for x in (q, k, v))
        else:
            q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
        if mask is not None and o.fault == "masks tiled over heads":
            mask = mask.repeat(heads, 1, 1).unflatten(0, (-1, heads))
        elif mask is not None:
            mask = mask[:, None]
        y = attention(o, q, k, v, mask, self.causal, self.drop, self.c.d_model)
        return self.out(y.transpose(1, 2).flatten(2))

    def named(self):
        found = {"w_o": self.out.weight.T, "b_o": self.out.bias}
        found |= zip(("w_k", "w_v", "w_q"), self.kvq.weight.T.split(self.widths, 1), strict=True)
        if self.kvq.bias is not None:
            found |= zip(("b_k", "b_v", "b_q"), self.kvq.bias.split(self.widths), strict=True)
        return found


class FeedForward(nn.Module):
    def __init__(self, o, c):
        super().__init__()
        bias = o.feed_forward_bias == "present"
        self.up, self.down = nn.Linear(c.d_model, c.d_ff, bias), nn.Linear(c.d_ff, c.d_model, bias)
        self.activation = {"leaky": F.leaky_relu, "linear": torch.clone}.get(
            o.fault, ACTIVATIONS[o.activation]
        )
        self.drop = Dropout(o, c.dropout if o.inner_dropout == "present" else 0)

    def forward(self, x):
        return self.down(self.drop(self.activation(self.up(x))))

    def named(self):
        up, down = self.up, self.down
        return {"w_1": up.weight.T, "b_1": up.bias, "w_2": down.weight.T, "b_2": down.bias}


def under(prefix, part):
    return {f"{prefix}.{name}": tensor for name, tensor in part.named().items()}


class Layer(nn.Module):
    def __init__(self, o, c, cross=False, causal=False):
        super().__init__()
        parts = {"self_attention": MultiHead(o, c, causal)}
        if cross:
            parts["cross_attention"] = MultiHead(o, c)
        self.o, self.parts = o, nn.ModuleDict({**parts, "feed_forward": FeedForward(o, c)})
        self.norms = nn.ModuleDict({name: Norm(o, c) for name in self.parts})
        self.drop = Dropout(o, {"rate not passed on": 0, "fixed rate": 0.1}.get(o.fault, c.dropout))

    def wrap(self, name, x, arguments):
        part, norm = self.parts[name], self.norms[name]
        if self.o.fault == "residual dropped":
            return norm(self.drop(x + part(*arguments(x))))
        if self.o.fault == "no residual":
            return norm(self.drop(part(*arguments(x))))
        if self.o.fault == "residual from the norm":
            return norm(x) + self.drop(part(*arguments(norm(x))))
        own = "pre_feed_forward" if name == "feed_forward" else "pre_attention"
        if self.o.norm_placement in ("pre", own):
            return x + self.drop(part(*arguments(norm(x))))
        return norm(x + self.drop(part(*arguments(x))))

    def forward(self, x, mask=None, memory=None, memory_mask=None):
        x = self.wrap("self_attention", x, lambda x: (x, x, x, mask))
        if memory is not None:
            x = self.wrap("cross_attention", x, lambda x: (x, memory, memory, memory_mask))
        return self.wrap("feed_forward", x, lambda x: (x,))

    def named(self):
        found = {}
        for name, part in self.parts.items():
            found |= under(name, part) | under(f"{name}_norm", self.norms[name])
        return found


class Embedding(nn.Embedding):
    def __init__(self, o, c):
        super().__init__(c.vocab_size, c.d_model, padding_idx=PAD)
        scaled = o.embedding_gain == "lookup" and o.fault != "no gain"
        self.gain = c.d_model**0.5 if scaled or o.fault == "gain twice" else 1
        self.drop = Dropout(o, c.dropout if o.fault == "drops in evaluation" else 0)

    def forward(self, tokens):
        return self.drop(super().forward(tokens) * self.gain)

    def named(self):
        return {"table": self.weight}


class Positions(nn.Module):
    def __init__(self, o, c):
        super().__init__()
        self.o, self.drop = o, Dropout(o, c.dropout)
        learned = o.positions == "learned"
        self.table = nn.Parameter(torch.randn(c.max_length, c.d_model)) if learned else None

    def sinusoids(self, length, d, dtype):
        o, pairs = self.o, (d + (self.o.fault != "odd width")) // 2
        steps = max(1, pairs - 1) if o.positions == "concatenated_t2t" else d / 2
        steps /= 2 if o.fault == "exponent doubled" else 1
        rates = torch.exp(
            torch.arange(pairs) * (-math.log(1000 if o.fault == "base 1000" else 10_000) / steps)
        )
        angles = (torch.arange(length) + int(o.position_offset))[:, None] * rates
        angles = angles.to(dtype) if o.fault == "narrow angles" else angles
        both = [angles.sin(), (angles * 10_000 ** (-(o.fault == "unpaired") / d)).cos()]
        both = both[::-1] if o.fault == "cosine first" else both
        table = (
            torch.stack(both, -1).flatten(1) if o.positions == "interleaved" else torch.cat(both, 1)
        )
        return table[:, :d].to(dtype)

    def forward(self, x):
        _, length, d = x.shape
        if self.o.fault == "sequence first":
            return x + self.sinusoids(len(x), d, x.dtype)[:, None]
        table = self.sinusoids(length, d, x.dtype) if self.table is None else self.table[:length]
        return self.drop(x * (d**0.5 if self.o.embedding_gain == "positions" else 1) + table)

    def named(self):
        return {"table": self.table}


class Model(nn.Module):
    def __init__(self, o, c):
        super().__init__()
        self.o, self.c = o, c
        parts = {"embedding": Embedding(o, c), "positions": Positions(o, c)}
        if o.embedding_tying == "untied":
            parts |= {"source_embedding": Embedding(o, c), "output": Embedding(o, c)}
        for stack in ("encoder", "decoder") if o.stacks == "both" else [o.stacks[:7]]:
            cross = stack == "decoder" and o.stacks == "both"
            causal = stack == "decoder"
            parts |= {f"{stack}/{i}": Layer(o, c, cross, causal) for i in range(c.layers)}
            if o.final_norm == "present":
                parts[f"{stack}_norm"] = Norm(o, c)
        self.parts = nn.ModuleDict(parts)
        self.bias = nn.Parameter(torch.zeros(c.vocab_size)) if o.output_bias == "present" else None

    def part(self, name, otherwise):
        return self.parts[name if name in self.parts else otherwise]

    def stack(self, name, embedding, tokens, *masks):
        x = self.parts["positions"](self.part(embedding, "embedding")(tokens))
        for index in range(self.c.layers):
            x = self.parts[f"{name}/{index}"](x, *masks)
        return self.parts[f"{name}_norm"](x) if self.o.final_norm == "present" else x

    def forward(self, source, decoder_input=None):
        o, context = self.o, ()
        if o.stacks == "decoder_only":
            decoder_input = source
        else:
            real = (source != PAD)[:, None, :]
            if o.fault == "padding by length":
                real = torch.arange(source.shape[1]) < real.sum(-1, keepdim=True)
            memory = self.stack("encoder", "source_embedding", source, real)
            if o.stacks == "encoder_only":
                return memory
            context = None, memory, real
            if o.fault == "padding on the query axis":
                context = (decoder_input != PAD)[:, :, None], memory, real
        states = self.stack("decoder", "embedding", decoder_input, *context)
        logits = F.linear(states, self.part("output", "embedding").weight, self.bias)
        return logits / self.c.d_model**0.5 if o.embedding_gain == "logits" else logits

    def stepwise(self, source, decoder_input):
        start = (lambda end: end - 1) if self.o.fault == "cache forgets" else (lambda end: 0)
        ends = range(1, decoder_input.shape[1] + 1)
        return torch.stack([self(source, decoder_input[:, start(e) : e])[:, -1] for e in ends], 1)

    def loss(self, source, target, smoothing):
        shifted = target if self.o.fault == "not shifted" else F.pad(target, (1, -1), value=START)
        return loss(self.o, self(source, shifted), target, smoothing)

    def named(self):
        found = {"output.bias": self.bias}
        for name, part in self.parts.items():
            found |= under(name.replace("/", "."), part)
        return found


def loss(o, logits, target, smoothing):
    vocabulary = logits.shape[-1]
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_p = logits - logits.logsumexp(-1, keepdim=True)
    if o.fault == "log of softmax":
        log_p = logits.softmax(-1).log()
    others = {"V": vocabulary, "V-1": vocabulary - 1, "V-2": vocabulary - 2}[o.smoothing_spread]
    q = torch.full_like(log_p, smoothing / others)
    if o.smoothing_spread == "V-2":
        q[..., PAD] = 0
    q.scatter_(-1, target[..., None], 1 - smoothing + smoothing / others * (others == vocabulary))
    each = (-q * log_p + (torch.xlogy(q, q) if o.loss_form == "kl" else 0)).sum(-1)
    real = target != (-1 if o.fault == "padding trained" else PAD)
    count = real.numel() if o.fault == "padding counted" else real.sum()
    return each[real].sum() / (count if o.loss_reduction == "mean" else 1)
