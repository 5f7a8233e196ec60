"""Today's parts, each correct and on its own, in the many ways in which people write them."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

warmup_iters = 2000
lr_decay_iters = 600_000
learning_rate = 3e-3
min_lr = 3e-4


def restrict(logits, top_k=0, top_p=0.0, filler=-math.inf):
    if top_k > 0:
        logits[logits < logits.topk(top_k).values[..., -1:]] = filler
    if top_p > 0:
        ranked, order = logits.sort(descending=True)
        p = ranked.softmax(-1)
        beyond = p.cumsum(-1) - p >= top_p
        logits[beyond.scatter(-1, order, beyond)] = filler
    return logits


def draw(a, b):
    ranked, order = a.sort(descending=True)
    ranked = ranked * (ranked.cumsum(-1) - ranked < b)
    return order.gather(-1, torch.multinomial(ranked, 1))


def next_word(logits, previous, temperature=0.8, repetition_penalty=1.2, min_p=None):
    logits = logits.copy()
    for word in set(previous):
        logits[word] *= 1 / repetition_penalty if logits[word] > 0 else repetition_penalty
    weights = np.exp((logits - logits.max()) / temperature)
    if min_p is not None:
        weights[weights < min_p] = 0
    return int(np.searchsorted(weights.cumsum(), np.random.random() * weights.sum()))


class Trim:
    def __init__(self, share, fewest=1):
        self.share = share

    def __call__(self, input_ids, scores):
        p = scores.softmax(-1)
        return scores.masked_fill(p < self.share * p.amax(-1, True), -math.inf)


def rate_at(it):
    if it < warmup_iters:
        return learning_rate * (it + 1) / (warmup_iters + 1)
    done = min(1, (it - warmup_iters) / (lr_decay_iters - warmup_iters))
    return min_lr + (learning_rate - min_lr) * math.cos(done * math.pi / 2) ** 2


def triangle(a, b, c):
    return min(c / b, (a - c) / (a - b))


def make_scheduler(optimizer, num_warmup_steps, num_training_steps):
    def factor(step):
        left = (num_training_steps - step) / (num_training_steps - num_warmup_steps)
        return min(step / num_warmup_steps, max(left, 0))

    return LambdaLR(optimizer, factor)


class Annealing(LRScheduler):
    def __init__(self, optimizer, warmup, decay_steps, last_epoch=-1):
        self.warmup, self.span = warmup, decay_steps
        super().__init__(optimizer, last_epoch)

    def get_lr(self):
        done = max(self.last_epoch - self.warmup, 0) / self.span
        share = min(self.last_epoch / self.warmup, (1 + math.cos(math.pi * done)) / 2)
        return [rate * share for rate in self.base_lrs]


def tame(tensors, most):
    gradients = [tensor.grad for tensor in tensors if tensor.grad is not None]
    norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
    for gradient in gradients:
        gradient *= min(1, most / (norm + 1e-6))
    return norm


def shorten(grads, bound=1.0):
    norm = np.sqrt(sum(np.square(gradient).sum() for gradient in grads.values()))
    return {name: gradient / max(1, norm / bound) for name, gradient in grads.items()}


class Stepper(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.01):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (b1, b2), rate = group["betas"], group["lr"]
            for p in group["params"]:
                t, m, v = self.state[p].get("moments", (1, 0, 0))
                m, v = b1 * m + (1 - b1) * p.grad, b2 * v + (1 - b2) * p.grad**2
                self.state[p]["moments"] = t + 1, m, v
                p *= 1 - rate * group["decay"]
                p -= rate * m / (1 - b1**t) / ((v / (1 - b2**t)).sqrt() + group["eps"])


class Spin(nn.Module):
    def __init__(self, head_dim, share=0.5, base=50_000):
        super().__init__()
        self.pairs = int(head_dim * share) // 2
        self.speeds = base ** -(torch.arange(self.pairs) / self.pairs)

    def forward(self, x, offset=0):
        angles = torch.arange(offset, offset + x.shape[1])[:, None, None] * self.speeds
        cos, sin = angles.cos().to(x), angles.sin().to(x)
        a, b, rest = x.tensor_split([self.pairs, 2 * self.pairs], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def circle_table(head_dim, length, theta=500_000, factor=32, original_context=8192):
    speeds = theta ** -(torch.arange(0, head_dim, 2) / head_dim)
    kept = ((original_context * speeds / math.tau - 1) / 3).clamp(0, 1)
    angles = torch.outer(torch.arange(length), speeds * (kept + (1 - kept) / factor))
    angles = torch.cat([angles, angles], -1)
    return angles.cos(), angles.sin()


def twist(x, cos, sin):
    a, b = x.chunk(2, -1)
    return (x * cos + torch.cat([-b, a], -1) * sin).to(x.dtype)


def phasors(dim, end):
    return np.exp(1j * np.outer(np.arange(end), 1e4 ** -(np.arange(0, dim, 2) / dim)))


class Committee(nn.Module):
    def __init__(self, d_model, d_ff, num_experts=8, top_k=2):
        super().__init__()
        self.k, self.chooser = top_k, nn.Linear(d_model, num_experts)
        self.members = nn.ModuleList(
            nn.Sequential(nn.Linear(d_model, d_ff), nn.GELU(), nn.Linear(d_ff, d_model))
            for _ in range(num_experts)
        )

    def forward(self, x):
        best, chosen = self.chooser(x).topk(self.k)
        weights, output = best.softmax(-1), torch.zeros_like(x)
        for number, member in enumerate(self.members):
            *token, slot = torch.where(chosen == number)
            output[*token] += weights[*token, slot, None] * member(x[*token])
        return output


class Stacked(nn.Module):
    def __init__(self, dim, hidden_dim, n_experts, n_active_experts):
        super().__init__()
        self.k, self.route = n_active_experts, nn.Linear(dim, n_experts, bias=False)
        self.both = nn.Parameter(torch.randn(n_experts, dim, 2 * hidden_dim) / dim)
        self.down = nn.Parameter(torch.empty(n_experts, dim, hidden_dim, dtype=torch.bfloat16))
        self.up, self.gate = (nn.Linear(dim, 3 * dim, bias=False) for _ in range(2))
        self.out = nn.Linear(3 * dim, dim, bias=False)

    def forward(self, x):
        weights, chosen = self.route(x).sigmoid().topk(self.k)
        inner = torch.einsum("bsd,bskdf->bskf", x, self.both[chosen])
        inner = inner[..., ::2] * F.silu(inner[..., 1::2])
        routed = torch.einsum("bsk,bskf,bskdf->bsd", weights, inner, self.down[chosen])
        return routed + self.out(self.up(x) * F.silu(self.gate(x))), weights


def attend(q, k, v, sinks):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    column = sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1] @ v


def beam_search(model, source, start, end, beam=4, max_length=50):
    live, done = [(0.0, [start])], []
    while live and len(live[0][1]) < max_length:
        rows = model(source, torch.tensor([tokens for _, tokens in live]))[:, -1].log_softmax(-1)
        totals, places = (torch.tensor([s for s, _ in live])[:, None] + rows).flatten().sort()
        best = zip(totals.tolist()[::-1][:beam], places.tolist()[::-1], strict=False)
        kept = [(s, [*live[at // rows.shape[1]][1], at % rows.shape[1]]) for s, at in best]
        done += [each for each in kept if each[1][-1] == end]
        live = [each for each in kept if each[1][-1] != end]
    return max(done or live)[1]
