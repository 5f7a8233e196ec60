"""Mistakes in one middle layer of a whole model, each made by editing its source."""

import re
from pathlib import Path
from typing import NamedTuple

import torch

MODELS = ("translator", "decoder", "gpt", "latent", "parallel")


class Plant(NamedTuple):
    fault: str
    """Its name in the catalogue, or a few words of the finding if it has none."""
    model: str
    stack: str
    """Whose second layer has it. Without one, the whole model does."""
    old: str
    new: str


def source_of(model):
    return (Path(__file__).parent / "observed" / f"{model}.py").read_text("utf-8")


def loaded(source):
    names = {"__name__": "specimen"}
    exec(compile(source, "specimen.py", "exec"), names)
    return names


def renamed(source):
    """With a meaningless name for each class, attribute and argument that the source makes up."""
    own = set(re.findall(r"(?:class |def |self\.)(\w+)", source))
    own |= {"source", "target", "tokens", "mask", "memory", "scores", "weights"}
    own -= {"__init__", "forward", "register_buffer", "training", "Model", "Layer"}
    own -= {"encoder", "decoder"}
    for number, name in enumerate(sorted(own)):
        source = re.sub(rf"\b{name}\b", f"n{number}", source)
    return source


def build(model, plant=None, rewrite=lambda source: source):
    """The model and its example."""
    source = source_of(model)
    torch.manual_seed(0)
    clean = loaded(rewrite(source))
    if not plant:
        return clean["Model"](), clean["EXAMPLE"]
    assert source.count(plant.old) == 1, plant.old
    edited = loaded(rewrite(source.replace(plant.old, plant.new)))
    built = edited["Model"]() if not plant.stack else clean["Model"]()
    if plant.stack:
        getattr(built, plant.stack)[1] = getattr(edited["Model"](), plant.stack)[1]
    return built, clean["EXAMPLE"]


def _plants(model, stack, *rows):
    return [Plant(fault, model, stack, old, new) for fault, old, new in rows]


_SCALE, _FILL = "/ math.sqrt(WIDTH // HEADS)", "scores.masked_fill(~mask, -math.inf)"
_SOFTMAX = f"scores = {_FILL}\n        weights = scores.softmax(-1)"
_SPREAD = "torch.sqrt(centred.square().mean(-1, keepdim=True) + 1e-6)"
_SPLIT = "x.view(len(x), -1, HEADS, WIDTH // HEADS).transpose(1, 2)"
_OWN, _RELU = "self.own(x, x, mask)", "self.down(torch.relu(self.up(x)))"
_EXPONENT, _GAIN = "(2 * (column // 2) / WIDTH)", "self.table(ids) * math.sqrt(WIDTH)"
_CAP = "(20 * torch.tanh(scores / 20)).masked_fill(hidden, -torch.inf)"
_RMS = "x.square().mean(-1, keepdim=True)"
_ROWS = "q, k, v = self.heads(self.q(x)), self.heads(self.k(memory)), self.heads(self.v(memory))"

PLANTS = [
    *_plants(
        "translator",
        "encoder",
        ("scale-missing", _SCALE, ""),
        ("scale-d-k", _SCALE, "/ (WIDTH // HEADS)"),
        ("scale-d-model", _SCALE, "/ math.sqrt(WIDTH)"),
        ("scale-multiplied", _SCALE, "* math.sqrt(WIDTH // HEADS)"),
        ("scale-other-width", _SCALE, "/ math.sqrt(HEADS)"),
        ("scores are multiplied by", _SCALE, _SCALE + " * 1.01"),
        ("heads-reshaped", _SPLIT, "x.view(len(x), HEADS, -1, WIDTH // HEADS)"),
        ("heads-reshaped", "(weights @ v).transpose(1, 2)", "(weights @ v)"),
        ("keys-reshaped", "k.transpose(2, 3)", "k.reshape(k.mT.shape)"),
        ("softmax-axis", "scores.softmax(-1)", "scores.softmax(-2).nan_to_num()"),
        ("softmax-axis", "scores.softmax(-1)", "scores.softmax(1).nan_to_num()"),
        (
            "heads-not-split",
            "WIDTH, HEADS, VOCABULARY = 32, 4,",
            "WIDTH, HEADS, VOCABULARY = 32, 1,",
        ),
        ("projections-rectified", "return x.view(len(x), -1,", "return x.relu().view(len(x), -1,"),
        ("projections-rectified", ".reshape(x.shape))", ".reshape(x.shape)).relu()"),
        (
            "attends-across-batch",
            _OWN,
            "self.own(*[x.transpose(0, 1).contiguous()] * 2, mask.any()).transpose(0, 1)",
        ),
        ("mask-ignored", f"scores = {_FILL}", _FILL),
        ("padding-unmasked", _OWN, "self.own(x, x, mask | True)"),
        ("mask-fill-zero", "-math.inf", "1e-9"),
        ("mask-after-softmax", _SOFTMAX, "weights = scores.softmax(-1) * mask"),
        ("padding-on-query-axis", _FILL, "scores.masked_fill(~mask.mT, -1e9)"),
        ("masks-misaligned", "~mask", "~mask.repeat(HEADS, 1, 1, 1).view(len(x), HEADS, 1, -1)"),
        ("sample-variance", "centred.square().mean(-1, keepdim=True)", "x.var(-1, keepdim=True)"),
        ("sample-variance", _SPREAD, "x.std(-1, keepdim=True) + 1e-6"),
        ("eps-outside-root", _SPREAD, "x.std(-1, keepdim=True, correction=0) + 1e-6"),
        ("variance-not-rooted", "torch.sqrt(centred", "(centred"),
        (
            "variance-one-pass",
            "centred.square().mean(-1, keepdim=True)",
            "(x * x).mean(-1, keepdim=True) - x.mean(-1, keepdim=True) ** 2",
        ),
        ("mean-kept", "x - x.mean(-1, keepdim=True)", "x"),
        ("unit-length", "centred.square().mean(", "centred.square().sum("),
        (
            "norm-axis",
            f"-1, keepdim=True)\n        spread = {_SPREAD}",
            "1, keepdim=True)\n        spread = " + _SPREAD.replace("-1,", "1,"),
        ),
        ("scalar-gain", "torch.ones(WIDTH)", "torch.ones(1)"),
        ("eps is 1e-05", "1e-6", "1e-5"),
        ("residual-missing", "y + self.feed(y)", "self.feed(y)"),
        ("residual-missing", "x + self.drop(", "self.drop("),
        ("residual-stale", "y + self.feed(y)", "x + self.feed(y)"),
        ("norm-missing", "self.last(y + self.feed(y))", "y + self.feed(y)"),
        ("parameters-shared", "self.last(y", "self.first(y"),
        ("activation-missing", _RELU, "self.down(self.up(x))"),
        ("activation-last", _RELU, _RELU + ".relu()"),
        ("activation is gelu", "torch.relu", "nn.functional.gelu"),
        ("none that the spec names", "torch.relu", "nn.functional.softplus"),
        ("dropout-in-evaluation", "self.drop(", "nn.functional.dropout("),
        ("no gradient", "scores.softmax(-1)", "scores.detach().softmax(-1)"),
        (
            "multiplied by 0.5",
            "self.up(x)",
            "nn.functional.linear(x, self.up.weight / 2, self.up.bias)",
        ),
        ("residual multiplier", "y + self.feed(y)", "y + self.feed(y) / 2"),
    ),
    *_plants(
        "translator",
        "decoder",
        ("causality-missing", _OWN, "self.own(x, x, mask | True)"),
        ("causal-off-by-one", _OWN, "self.own(x, x, (mask | True).tril(1))"),
        ("causal-reversed", _OWN, "self.own(x, x, mask.T)"),
        ("mask-inverted", _OWN, "self.own(x, x, ~mask | (mask.sum(1, keepdim=True) == len(mask)))"),
        ("mask-fill-zero", "-math.inf", "0"),
        ("mask-fill-finite", "-math.inf", "-10"),
        ("mask-after-softmax", _SOFTMAX, "weights = scores.softmax(-1) * mask"),
        ("causality-on-one-path", _OWN, "self.own(x, x, mask | self.training)"),
        ("padding-unmasked", "memory, memory_mask))", "memory, memory_mask | True))"),
        ("memory-unread", "self.cross(y, memory, memory_mask)", "self.cross(y, y, mask)"),
        ("cross-roles", "self.cross(y, memory, memory_mask)", "self.cross(memory, y, mask.any())"),
    ),
    *_plants(
        "translator",
        "",
        ("gain-missing", _GAIN, "self.table(ids)"),
        ("gain-twice", _GAIN, "self.table(ids) * WIDTH"),
        ("gain-inverted", _GAIN, "self.table(ids) / math.sqrt(WIDTH)"),
        ("gain-after-positions", "self.waves[", "math.sqrt(WIDTH) * self.waves["),
        ("positions-missing", " + self.waves[: ids.shape[1]]", ""),
        ("positions-by-batch", "self.waves[: ids.shape[1]]", "self.waves[: len(ids), None]"),
        ("exponent-doubled", _EXPONENT, f"(2 * {_EXPONENT})"),
        ("exponent-halved", _EXPONENT, f"({_EXPONENT} / 2)"),
        ("exponent-sign", _EXPONENT, f"-{_EXPONENT}"),
        ("frequencies-unpaired", _EXPONENT, "(column / WIDTH)"),
        ("frequency-base", "10000", "1000"),
        ("cosine-first", "column % 2 == 0", "column % 2 == 1"),
        ("numbered-from-one", "torch.arange(WIDTH)", "torch.arange(1, WIDTH + 1)"),
        ("heads-reshaped", _SPLIT, "x.view(len(x), HEADS, -1, WIDTH // HEADS)"),
        ("mask-fill-zero", "-math.inf", "0"),
        ("causality-missing", ".tril()", ""),
        ("mask-inverted", "source != 0", "source == 0"),
        ("paths-disagree", ".tril()", ".tril(0 if not torch.is_grad_enabled() else 1)"),
    ),
    *_plants(
        "gpt",
        "decoder",
        ("alibi-reversed", "-slopes[", "slopes["),
        ("alibi-reversed", "-slopes[", "-slopes.flip(0)["),
        (
            "residual-after-norm",
            "x + self.attend(self.first(x))",
            "(n := self.first(x)) + self.attend(n)",
        ),
        (
            "residual-after-norm",
            "y + self.feed(self.second(y))",
            "(n := self.second(y)) + self.feed(n)",
        ),
        ("residual-stale", "return y + self.feed", "return x + self.feed"),
        ("norm-missing", "self.second(y)", "y"),
        (
            "queries-normed-only",
            "x + self.attend(self.first(x))",
            "x + self.o(functional.scaled_dot_product_attention(self.qkv(self.first(x))"
            "[..., :WIDTH], *self.qkv(x)[..., WIDTH:].chunk(2, -1), is_causal=True))",
        ),
        ("sublayer-unused", "y + self.feed(self.second(y))", "y"),
        ("activation is gelu_tanh", "self.up(x))", "self.up(x), approximate='tanh')"),
    ),
    *_plants(
        "decoder",
        "decoder",
        (
            "groups-tiled",
            "each.repeat_interleave(HEADS // KEY_HEADS, 1)",
            "each.repeat(1, 2, 1, 1)",
        ),
        ("window-off-by-one", "distance >= 12", "distance > 12"),
        ("cap-after-mask", _CAP, "20 * torch.tanh(scores.masked_fill(hidden, -torch.inf) / 20)"),
        ("rotary-pairs-mixed", ".repeat(1, 2)", ".repeat_interleave(2, 1)"),
        ("rotary-one-sided", "turn(self.k_norm(k))", "self.k_norm(k)"),
        (
            "rotary-one-sided",
            "turn(self.q_norm(q)), turn(self.k_norm(k))",
            "self.q_norm(q), self.k_norm(k)",
        ),
        ("base 10,000", "500_000", "10_000"),
        (
            "no named form",
            "-(torch.arange(0, HEAD, 2) / HEAD)",
            "-(torch.arange(0, HEAD, 2) / HEAD) ** 2",
        ),
        ("rms-centred", _RMS, "x.var(-1, keepdim=True, correction=0)"),
        (
            "rms-centred",
            "return self.gain *",
            "x = x - x.mean(-1, keepdim=True)\n        return self.gain *",
        ),
        ("rms-sum", _RMS, "x.square().sum(-1, keepdim=True)"),
        ("gate-misplaced", "functional.silu(self.gate(x))", "self.gate(x)"),
        ("gate-misplaced", "silu(self.gate(x)) * self.up(x)", "silu(self.gate(x) * self.up(x))"),
        (
            "sinks is never used",
            "torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]",
            "scores.softmax(-1)",
        ),
        ("qk-norm-skipped", "self.k_norm(k)", "k"),
        ("qk-norm-confused", "self.k_norm(k)", "self.q_norm(k)"),
        ("shared-expert-lost", " + self.shared(x)", ""),
        ("experts-unweighted", " * shares[tokens, slots, None]", ""),
        ("experts-overwritten", "index_add_", "index_copy_"),
        ("router-softmax-twice", "shares / shares.sum(-1, keepdim=True)", "shares.softmax(-1)"),
        ("the weighting is", "shares / shares.sum(-1, keepdim=True)", "shares"),
        ("router-picks-lowest", ".topk(2)", ".topk(2, largest=False)"),
        (
            "another expert's score",
            "shares[tokens, slots, None]",
            "shares[tokens, 1 - slots, None]",
        ),
    ),
    *_plants(
        "latent",
        "decoder",
        ("latent-scale-partial", "sqrt(PLAIN + TURNED)", "sqrt(PLAIN)"),
        ("latent-unnormalised", "self.norm(small)", "small"),
        ("rotary-one-sided", "turn(common)", "common"),
        ("rotary-scaling-reversed", "rates / 8", "rates * 8"),
        ("rotary-scaling-reversed", "kept * rates + (1 - kept)", "(1 - kept) * rates + kept"),
        ("output-gate-unsquashed", "self.gate(x).sigmoid()", "self.gate(x)"),
        ("choice-bias-in-weights", "liking.gather", "(liking + self.nudge).gather"),
        (
            "output-norm-after-sum",
            "x + self.norms[1](self.attend(self.norms[0](x)))",
            "self.norms[1](x + self.attend(self.norms[0](x)))",
        ),
    ),
    *_plants(
        "parallel",
        "encoder",
        ("stream-added-twice", "x + attended +", "x + attended + x +"),
        ("bias-mirrored", "distance.clamp", "distance.abs().clamp"),
    ),
    *_plants(
        "gpt",
        "",
        (
            "a copy",
            "self.head.weight = self.table.weight",
            "self.head.weight.data.copy_(self.table.weight)",
        ),
    ),
]


def is_named(plant, report):
    """Whether a finding gives the plant's fault, and at its layer."""
    return any(
        (plant.fault in (x.cause.faults if x.cause else ()) or plant.fault in x.message)
        and (not plant.stack or f"{plant.stack}.1" in x.location)
        for x in report.components[0].findings
    )
