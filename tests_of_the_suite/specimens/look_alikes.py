"""Correct code that resembles a sampler, a schedule, a rotation, clipping or Adam, and is none."""

import math

import torch


def scaled(x, factor):
    return x / factor


def likeliest(logits):
    return logits.argmax(-1)


def best_tenth(logits, share=0.1):
    least = logits.topk(math.ceil(share * logits.shape[-1])).values[..., -1:]
    return logits.masked_fill(logits < least, -math.inf)


def gumbel_softmax(logits, temperature=1.0):
    return ((logits - torch.empty_like(logits).exponential_().log()) / temperature).softmax(-1)


def hold_then_fall(step, warmup_steps, total_steps):
    return min(step / warmup_steps, 1, 5 * (total_steps - step) / total_steps)


def squared_decay(step, warmup_steps, total_steps):
    return min(step / warmup_steps, ((total_steps - step) / (total_steps - warmup_steps)) ** 2)


def slopes(n):
    return 2 ** (-8 * torch.arange(1, n + 1) / n)


def half_turn(x):
    a, b = x.chunk(2, -1)
    return torch.cat([-b, a], -1)


def modulate(x, shift, gain):
    return x * gain + x * shift


def to_length(vectors, length):
    return [length * vector / vector.norm() for vector in vectors]


def clip_values(gradients, bound):
    return [gradient.clamp(-bound, bound) for gradient in gradients]


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99)):
        super().__init__(params, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                m = self.state[p].setdefault("m", torch.zeros_like(p))
                p -= group["lr"] * p.grad.lerp(m, group["betas"][0]).sign()
                m.copy_(p.grad.lerp(m, group["betas"][1]))


def typical(logits, mass=0.9):
    log_p = logits.log_softmax(-1)
    order = (log_p - (log_p.exp() * log_p).sum(-1, True)).abs().argsort(-1)
    p = log_p.exp().gather(-1, order)
    beyond = p.cumsum(-1) - p >= mass
    return logits.masked_fill(beyond.scatter(-1, order, beyond), -math.inf)
