"""The recurrent components of `zoo`. They work one sentence at a time, cut to its own length."""

import math
from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional as F

from transformer_spec import PAD, START, Block
from zoo_model import Dropout, loss, softmax


class Parts(nn.Module):
    """`w` holds the matrices as PyTorch would, by the spec's roles."""

    def __init__(self, o, /, **sizes):
        super().__init__()
        self.o, biased = o, o.attention_bias == "present"
        self.w = nn.ModuleDict({role: nn.Linear(*size, biased) for role, size in sizes.items()})

    def named(self):
        found = {}
        for role, linear in self.w.items():
            found |= {f"w_{role}": linear.weight.T, f"b_{role}": linear.bias}
        for prefix, part in self.named_modules():
            if isinstance(part, Cell | Attention) and part is not self:
                found |= {
                    f"{prefix}.{name}".removeprefix("stack."): x for name, x in part.named().items()
                }
        return found


class Cell(Parts):
    def __init__(self, o, inputs, d):
        super().__init__(o)
        gates = d * (4 if o.cell == "lstm" else 3)
        self.w["x"] = nn.Linear(inputs, gates, o.cell_bias != "absent")
        self.w["h"] = nn.Linear(d, gates, o.cell_bias == "both")

    def forward(self, x, h, c=None):
        o, gates = self.o, self.w.x(x) + self.w.h(h)
        if o.cell == "lstm":
            i, f, _, out = gates.sigmoid().chunk(4, -1)
            g = gates.chunk(4, -1)[2]
            c = f * c + i * (g if o.fault == "candidate unsquashed" else g.tanh())
            return out * c.tanh(), c
        (r, z, _), last = gates.sigmoid().chunk(3, -1), slice(-h.shape[-1], None)
        old = self.w.h(r * h)[..., last] if o.gru_reset == "state" else r * self.w.h(h)[..., last]
        new = (self.w.x(x)[..., last] + old).tanh()
        return torch.lerp(*((new, h) if o.gru_update == "keeps" else (h, new)), z), c


class Encoder(Parts):
    def __init__(self, o, c):
        super().__init__(o)
        self.d = d = c.d_model
        self.stack = nn.ModuleList(
            nn.ModuleDict({way: Cell(o, d * min(n + 1, 2), d) for way in ("onward", "backward")})
            for n in range(c.layers)
        )

    def read(self, cell, rows):
        states = [(rows.new_zeros(self.d),) * 2]
        for row in rows:
            states.append(cell(row, *states[-1]))
        return torch.stack([h for h, _ in states[1:]])

    def forward(self, x, key_mask=None):
        blind = key_mask is None or self.o.fault == "reads padding"
        found = []
        for rows, length in zip(
            x, [x.shape[1]] * len(x) if blind else key_mask.sum(1), strict=True
        ):
            rows = rows[:length]
            for layer in self.stack:
                back = self.read(layer.backward, rows.flip(0))
                back = back if self.o.fault == "left reversed" else back.flip(0)
                rows = torch.cat([self.read(layer.onward, rows), back], -1)
            found.append(F.pad(rows, (0, 0, 0, x.shape[1] - len(rows))))
        both = torch.stack(found)
        return sum(both.chunk(2, -1)) if self.o.directions == "summed" else both


class Attention(Parts):
    def __init__(self, o, c, inside=False):
        d, hidden = c.d_model, (c.d_ff, 1)
        sizes = {
            "dot": {},
            "general": {"k": (c.d_k, d)},
            "concat": {"q": (d, c.d_ff), "k": (c.d_k, c.d_ff), "v": hidden},
        }[c.score]
        sizes |= {"p": (d, c.d_ff), "u": hidden} if c.window == "local-p" else {}
        super().__init__(o, **sizes, **({"c": (c.d_k + d, d)} if inside else {}))
        self.c, self.drop = c, Dropout(o, c.dropout)

    def forward(self, query, memory, key_mask=None, step=0):
        o, c, w = self.o, self.c, self.w
        if c.score == "concat":
            hidden = w.q(query)[:, :, None] + w.k(memory)[:, None]
            scores = w.v(hidden if o.fault == "no tanh" else hidden.tanh())[..., 0]
        else:
            scores = torch.einsum("bqd,bkd->bqk", query, w.k(memory) if "k" in w else memory)
            scores = scores / (math.sqrt(c.d_model) if o.score_scale == "root_d" else 1)
            scores = scores * (1.1 if o.fault == "scores sharpened" else 1)
        real = torch.ones_like(scores, dtype=torch.bool)
        real = real if key_mask is None else real & key_mask[:, None]
        length, places = real.sum(-1, True), torch.arange(memory.shape[1])
        centre = torch.minimum(step + torch.arange(query.shape[1])[:, None], length - 1)
        if c.window == "local-p":
            length = length - (o.centre_range == "S-1").real
            centre = length * w.u(w.p(query).tanh()).sigmoid()
        middle = {"exact": centre, "floor": centre.floor(), "nearest": centre.round()}
        if c.window != "global":
            real = real & ((places - middle[o.window_centre]).abs() <= c.window_radius)
        weights = softmax(o, scores, real)
        if c.window == "local-p":
            sigma = c.window_radius / (1 if o.fault == "wide gaussian" else 2)
            weights = weights * torch.exp(-((places - centre) ** 2) / (2 * sigma**2))
        context = self.drop(weights) @ memory
        return w.c(torch.cat([context, query], -1)).tanh() if "c" in w else context


class Model(Parts):
    def __init__(self, o, c, architecture):
        c, d = replace(c, architecture=architecture), c.d_model
        self.additive = architecture == "bahdanau"
        super().__init__(
            o, s=(d, d), **{"o": (4 * d, 2 * d)} if self.additive else {"c": (2 * d, d)}
        )
        fed = 2 * d if self.additive else d * c.input_feeding
        self.c, self.table = c, nn.Embedding(c.vocab_size, d)
        self.encoder, self.attention = Encoder(o, c), Attention(o, c.of_attention())
        self.decoder = nn.ModuleList(Cell(o, d if n else d + fed, d) for n in range(c.layers))

    def named(self):
        found = {name.replace("stack.", ""): x for name, x in super().named().items()}
        return found | {"embedding.table": self.table.weight}

    def advance(self, x, states):
        new = []
        for cell, state in zip(self.decoder, states, strict=True):
            new.append(cell(new[-1][0] if new else x, *state))
        return new

    def forward(self, source, target, cached=False):
        o, fault, real = self.o, self.o.fault, source != PAD
        gain = math.sqrt(self.c.d_model) if o.embedding_gain == "lookup" else 1
        both = self.encoder(self.table(source) * gain, real)
        memory = both if self.additive else sum(both.chunk(2, -1))
        first = self.w.s(both[:, :1].chunk(2, -1)[1]).tanh()
        states, outputs = [(first, 0 * first)] * self.c.layers, [0 * first]
        embedded = self.table(target) * gain
        if fault == "future seen":
            embedded = embedded + embedded.mean(1, True)
        if fault == "gradient leak":
            embedded = embedded + (embedded - embedded.detach()).mean(1, True)
        for t, y in enumerate(embedded.split(1, 1)):
            if cached and fault == "cache forgets":
                states = [(first, 0 * first)] * self.c.layers
            if self.additive:
                query = states[-1][fault == "queried by the cell"]
                context = self.attention(query, memory, real)
                states = self.advance(torch.cat([y, context], -1), states)
                doubled = self.w.o(torch.cat([states[-1][0], y, context], -1))
                outputs.append(doubled.unflatten(-1, (2, -1)).amax(-2))
                continue
            fed = outputs[-1] * (fault != "nothing fed")
            old = states[-1][0]
            states = self.advance(torch.cat([y, fed], -1) if self.c.input_feeding else y, states)
            query = old if fault == "queried by the past" else states[-1][0]
            context = self.attention(query, memory, real, t)
            outputs.append(self.w.c(torch.cat([context, states[-1][0]], -1)).tanh())
        return torch.cat(outputs[1:], 1) @ self.table.weight.T

    def loss(self, source, target, smoothing):
        shifted = target if self.o.fault == "not shifted" else F.pad(target, (1, -1), value=START)
        return loss(self.o, self(source, shifted), target, smoothing)


def components(o):
    told = o.fault != "takes no mask"

    def lstm_cell(d_model):
        m = Cell(o, d_model, d_model)
        if o.cell == "gru":
            return Block(m, lambda x, hidden: m(x, hidden)[0], m.named)
        return Block(m, lambda x, hidden, cell: torch.cat(m(x, hidden, cell), -1), m.named)

    def bidirectional_encoder(config):
        m = Encoder(o, config)
        return Block(m, m if told else lambda x: m(x), m.named)

    def additive_attention(config):
        m = Attention(o, replace(config, score="concat", window="global"))
        masked = lambda query, memory, key_mask=None: m(query, memory, key_mask)  # noqa: E731
        return Block(m, masked if told else lambda query, memory: m(query, memory), m.named)

    def luong_attention(config):
        m = Attention(o, config, o.attentional_state == "inside")
        return Block(m, m if told else lambda query, memory: m(query, memory), m.named)

    def bahdanau(config):
        m = Model(o, config, "bahdanau")
        return Block(m, m, m.named, m.loss)

    def luong(config):
        m = Model(o, config, "luong")
        return Block(m, m, m.named, m.loss)

    every = lstm_cell, bidirectional_encoder, additive_attention, luong_attention, bahdanau, luong
    return {builder.__name__: builder for builder in every}
