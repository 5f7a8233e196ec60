"""The relative bias, latent attention, experts, sampler, clipping and schedule of `zoo`."""

import math
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from transformer_spec import Block
from zoo_modern import Gated, Rms, matrices, rotary


class RelativeBias(nn.Module):
    def __init__(self, o, heads):
        super().__init__()
        self.o, self.table = o, nn.Parameter(torch.randn(16, heads))

    def forward(self, queries, keys):
        o, sided = self.o, self.o.bias_buckets == "two_sided"
        first = 0 if o.fault == "bias from zero" else keys - queries
        ahead = torch.arange(keys) - torch.arange(first, first + queries)[:, None]
        ahead = -ahead if o.fault == "bias mirrored" else ahead
        exact = 4 if sided else 8
        wide = [exact * (int(o.bias_reach) / exact) ** (n / exact) - 1e-6 for n in range(exact)]
        edges = torch.tensor([*range(1, exact), *wide], dtype=torch.float64)
        bucket = torch.bucketize((ahead.abs() if sided else -ahead).double(), edges, right=True)
        return self.table[bucket + 8 * (ahead > 0) * sided].permute(2, 0, 1)


class LatentAttention(nn.Module):
    """In the absorbed form."""

    def __init__(self, o, d_model, heads):
        super().__init__()
        self.o, self.heads, self.kv_norm = o, heads, Rms(o, 7)
        narrow = 9 if o.query_latent == "present" else d_model
        matrices(self, uq=(narrow, 5 * heads), qr=(narrow, 4 * heads), o=(3 * heads, d_model))
        matrices(self, dkv=(d_model, 7), kr=(d_model, 4), uk=(7, 5 * heads), uv=(7, 3 * heads))
        if o.query_latent == "present":
            matrices(self, dq=(d_model, narrow))
            self.q_norm = Rms(o, narrow)

    def forward(self, x):
        o, by_head = self.o, lambda y: y.unflatten(-1, (self.heads, -1))
        q = self.q_norm(x @ self.w_dq) if o.query_latent == "present" else x
        latent, key = x @ self.w_dkv, x @ self.w_kr
        latent = latent if o.fault == "raw latent" else self.kv_norm(latent)
        key = key if o.fault == "key unturned" else rotary(o, key)
        asked = torch.einsum("bshd,chd->bhsc", by_head(q @ self.w_uq), by_head(self.w_uk))
        scores = asked @ latent[:, None].mT
        scores = scores + rotary(o, by_head(q @ self.w_qr).transpose(1, 2)) @ key[:, None].mT
        scores = scores * o.score_multiplier / math.sqrt(5 if o.fault == "content scale" else 9)
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        mixed = scores.masked_fill(future, -torch.inf).softmax(-1) @ latent[:, None]
        return torch.einsum("bhsc,chd->bshd", mixed, by_head(self.w_uv)).flatten(2) @ self.w_o


class Experts(nn.Module):
    def __init__(self, o, c):
        super().__init__()
        self.o, self.k = o, int(o.active_experts)
        count = 8 if o.expert_groups > 1 else self.k + 2
        matrices(self, r=(c.d_model, count))
        if o.choice_bias == "present":
            self.choice_bias = nn.Parameter(torch.zeros(count), requires_grad=False)
        if o.shared_expert != "absent":
            self.shared = Gated(o, c)
        if o.shared_expert == "gated":
            matrices(self, s=(c.d_model, 1))
        self.experts = nn.ModuleList(Gated(o, c) for _ in range(count))

    def route(self, tokens):
        o, logits = self.o, tokens @ self.w_r
        scores = logits.softmax(-1) if o.router_scores == "softmax" else logits.sigmoid()
        biased = scores + getattr(self, "choice_bias", 0)
        if o.expert_groups > 1:
            groups = biased.unflatten(-1, (int(o.expert_groups), -1))
            worth = groups.topk(2 if o.router_scores == "sigmoid" else 1).values.sum(-1)
            out = worth < worth.topk(int(o.kept_groups)).values[:, -1:]
            biased = groups.masked_fill(out[..., None], -torch.inf).flatten(1)
        chosen = biased.topk(self.k, largest=o.fault != "worst experts").indices
        weights = (biased if o.fault == "biased weights" else scores).gather(1, chosen)
        if o.expert_weights == "renormalised":
            twice = o.fault == "router softmax twice"
            weights = weights.softmax(-1) if twice else weights / weights.sum(-1, True)
        return chosen, weights**0 if o.fault == "unweighted" else weights * o.routed_multiplier

    def forward(self, x):
        o, tokens = self.o, x.flatten(0, 1)
        (chosen, weights), output = self.route(tokens), torch.zeros_like(tokens)
        is_limited = o.expert_capacity == "limited" or o.fault == "capacity"
        capacity = math.ceil(1.25 * chosen.numel() / len(self.experts)) if is_limited else None
        combine = torch.index_copy if o.fault == "experts overwrite" else torch.index_add
        for number, expert in enumerate(self.experts):
            rows, slots = (index[:capacity] for index in torch.where(chosen == number))
            output = combine(output, 0, rows, weights[rows, slots, None] * expert(tokens[rows]))
        if o.shared_expert != "absent" and o.fault != "shared lost":
            gate = (tokens @ self.w_s).sigmoid() if o.shared_expert == "gated" else 1
            output = output + gate * self.shared(tokens)
        return output.view(x.shape)


def balancing_loss(o, logits, k):
    p, k = logits.softmax(-1), 1 if o.expert_load == "first_choices" else k
    counts = F.one_hot(p.topk(k).indices, p.shape[1]).sum((0, 1))
    load = counts / (len(p) if o.expert_load == "tokens" else len(p) * k)
    loss = (p.mean(0) * (counts if o.fault == "load counted" else load)).sum()
    return loss if o.fault == "balance unscaled" else loss * p.shape[1]


def sampler(
    o, logits, temperature=1, top_k=None, top_p=None, min_p=None, history=None, repetition_penalty=1
):
    fault, penalty = o.fault, repetition_penalty
    for seen in history.split(1 if fault == "penalty compounds" else 99, 1):
        old = logits.gather(1, seen)
        divided = (old > 0) | (fault == "penalty divides")
        logits = logits.scatter(1, seen, torch.where(divided, old / penalty, old * penalty))
    heat = 1 / temperature if fault == "temperature multiplies" else temperature
    first, last = (heat, 1) if o.temperature_order == "first" else (1, heat)
    last = last * heat if fault == "temperature twice with a filter" and top_k else last
    ranked, order = (logits.float() / first).sort(descending=True)
    keep = torch.arange(ranked.shape[1]) < (top_k or 99) - (fault == "one too few" and top_k != 1)
    p = (ranked if o.filter_input == "whole" else ranked.masked_fill(~keep, -torch.inf)).softmax(1)
    if top_p:
        keep = keep & (p.cumsum(1) - (0 if fault == "crossing dropped" else p) < top_p)
    if min_p:
        keep = keep & (p >= min_p * (1 if fault == "min-p absolute" else p[:, :1]))
    keep = keep.expand_as(p).clone()
    keep[:, 0] = True
    keep = keep.scatter(1, order, keep)
    p = (logits.float() / first / last).masked_fill(~keep, -torch.inf).softmax(1)
    return p.softmax(1) if fault == "sampler softmax twice" else p


def gradient_clipping(o, gradients, limit):
    norms = torch.stack([gradient.norm() for gradient in gradients])
    total = {"clipped apart": norms, "norms summed": norms.sum()}.get(o.fault, norms.norm())
    factors = limit / (total + 1e-6)
    factors = factors if o.fault == "always scaled" else factors.clamp(max=1)
    return [g.mul_(f) for g, f in zip(gradients, factors.expand(len(norms)), strict=True)]


def rate_schedule(o, step, warmup, total, peak):
    if step < warmup:
        return peak * (o.initial_rate + (1 - o.initial_rate) * (step + 1) / warmup)
    done = step / total if o.fault == "early clock" else (step - warmup) / (total - warmup)
    turn = math.pi if o.fault == "whole cosine" else math.pi / 2
    left = math.cos(turn * done) ** 2 if o.rate_decay == "cosine" else 1 - done
    return peak * (o.final_rate + left * (1 if o.fault == "floor on top" else 1 - o.final_rate))


def components(o):
    def drawing(logits, history, temperature=1, top_k=None, top_p=None, draws=0):
        p = sampler(o, logits, temperature, top_k, top_p, history=history)
        return torch.multinomial(p, draws, replacement=True)

    return {
        "relative_bias": lambda heads: Block(m := RelativeBias(o, heads), m),
        "latent_attention": lambda d_model, heads: Block(
            m := LatentAttention(o, d_model, heads), m
        ),
        "mixture_of_experts": lambda config: Block(m := Experts(o, config), m),
        "balancing_loss": partial(balancing_loss, o),
        "sampler": drawing if o.style == "draws" else partial(sampler, o),
        "gradient_clipping": partial(gradient_clipping, o),
        "rate_schedule": partial(rate_schedule, o),
    }
