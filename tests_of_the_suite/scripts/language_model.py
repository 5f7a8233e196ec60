"""A correct script. The tests edit it into mistakes, and into other legitimate practice."""

import math

import torch
from torch import nn
from torch.nn import functional as F

PAD, START, END, VOCABULARY, WIDTH = 0, 1, 2, 48, 16
UPDATES = 3


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out, self.drop = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1)

    def forward(self, x, visible, cache):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if cache is not None:
            if cache:
                k, v = torch.cat([cache["k"], k], 2), torch.cat([cache["v"], v], 2)
            cache.update(k=k, v=v)
        mixed = F.scaled_dot_product_attention(q, k, v, visible)
        return x + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(64, WIDTH)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        nn.init.normal_(self.tokens.weight, std=0.2)
        self.head.weight = self.tokens.weight

    def forward(self, ids, real=None, positions=None, caches=None):
        real = torch.ones_like(ids, dtype=torch.bool) if real is None else real
        queries, keys = ids.shape[1], real.shape[1]
        positions = torch.arange(queries) if positions is None else positions
        causal = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        visible = causal & real[:, None, None, :]
        x = self.tokens(ids) + self.places(positions)
        for layer, cache in zip(self.layers, caches or [None, None], strict=True):
            x = layer(x, visible, cache)
        return self.head(self.norm(x))


def batch(side="right"):
    lengths = [12, *torch.randint(3, 10, (3,)).tolist()]
    rows = [torch.tensor([START, *torch.randint(3, VOCABULARY, (n,)), END]) for n in lengths]
    ids = nn.utils.rnn.pad_sequence(rows, True, PAD, side)
    real = nn.utils.rnn.pad_sequence([row >= 0 for row in rows], True, False, side)
    return ids, real


def summed_loss(ids, real):
    labels = ids.masked_fill(~real, -100)
    logits = model(ids, real)
    logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return F.cross_entropy(logits, labels, reduction="sum")


def train():
    for _ in range(UPDATES):
        passes = [batch(), batch()]
        count = sum(real[:, 1:].sum() for _, real in passes)
        for ids, real in passes:
            loss = summed_loss(ids, real) / count
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimiser.step()
        scheduler.step()
        optimiser.zero_grad()
        validate()


@torch.no_grad()
def validate():
    model.eval()
    float(summed_loss(*batch()))
    model.train()


def draw(logits):
    ranked, order = (logits / 0.8).softmax(-1).sort(descending=True)
    kept = ranked * (ranked.cumsum(-1) - ranked < 0.9)
    return order.gather(1, torch.multinomial(kept, 1))


@torch.no_grad()
def sample():
    ids, real = batch("left")
    positions, caches = (real.cumsum(1) - 1).clamp(min=0), [{}, {}]
    for _ in range(4):
        ids = draw(model(ids, real, positions, caches)[:, -1])
        real, positions = F.pad(real, (0, 1), value=True), positions[:, -1:] + 1


@torch.no_grad()
def search(beams=3):
    new, caches = torch.tensor([[START, 9, 5, 17]] * beams), [{}, {}]
    places, scores = torch.arange(4), torch.tensor([0, -math.inf, -math.inf])
    for length in range(4, 10):
        logits = model(new, torch.ones(beams, length, dtype=torch.bool), places, caches)
        scores, best = (scores[:, None] + logits[:, -1].log_softmax(-1)).flatten().topk(beams)
        new, parents, places = best[:, None] % VOCABULARY, best // VOCABULARY, places[-1:] + 1
        caches = [{name: x[parents] for name, x in cache.items()} for cache in caches]


def share_of_peak(step):
    if step < 100:
        return (step + 1) / 100
    return (1 + math.cos(math.pi * (step - 100) / 400)) / 2


torch.manual_seed(0)
model = Model()
optimiser = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimiser, share_of_peak)
train()
model.eval()  # For decoding.
sample()
search()
