"""A second PyTorch Transformer that shares no code with the bundled one.

`build(**variants)` is correct under those variants and styles. `build(fault=...)` has one mistake.
Its weights are laid out differently on purpose: a fused, transposed projection, in k, v, q order.
"""

import math
from functools import partial
from types import SimpleNamespace

import torch

import zoo_modern
import zoo_parts
import zoo_recurrent
from transformer_spec import Adapter, Block
from transformer_spec.variants import VARIANTS
from zoo_model import (
    Dropout,
    Embedding,
    FeedForward,
    Layer,
    Model,
    MultiHead,
    Norm,
    Positions,
    attention,
    loss,
    softmax,
    triangle,
)
from zoo_search import beam_search, bleu


def adam(o, parameter, gradients, rates, betas=(0.9, 0.98), eps=1e-9, weight_decay=0.0):
    betas = {"default beta": (0.9, 0.999), "betas swapped": betas[::-1]}.get(o.fault, betas)
    (b1, b2), m, v = torch.tensor(betas).to(parameter), 0, 0
    eps = 1e-8 if o.fault == "default eps" else eps
    weight_decay = 0.0 if o.fault == "no decay" else weight_decay
    for t, (g, rate) in enumerate(zip(gradients, rates, strict=True), 1):
        g = g + weight_decay * parameter if o.weight_decay == "in_gradient" else g
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
        t = math.inf if o.fault == "no correction" else t
        root = v.sqrt() + eps * ((1 - b2**t).sqrt() if o.adam_eps == "corrected" else 1)
        root = (v + eps * (1 - b2**t)).sqrt() if o.fault == "eps inside" else root
        kept = 1 - weight_decay * (1 if o.fault == "decay unscaled" else rate)
        parameter = parameter * kept if o.weight_decay == "decoupled" else parameter
        parameter = parameter - rate * (1 - b2**t).sqrt() / (1 - b1**t) * m / root
        parameter = parameter * kept if o.weight_decay == "after_step" else parameter
    return parameter


def build(fault=None, style=None, **variants):
    choices = {name: variant.default for name, variant in VARIANTS.items()} | variants
    o = SimpleNamespace(fault=fault, style=style, **choices)
    built_in = o.causality == "built_in"

    def block(module, call=None, **options):
        return Block(module, call or module, getattr(module, "named", None), **options)

    def either(mask, float_mask):
        return float_mask if mask is None else mask

    def multi_head_attention(config):
        m = MultiHead(o, config, built_in)
        return block(
            m, lambda q, k, v, mask=None, float_mask=None: m(q, k, v, either(mask, float_mask))
        )

    def encoder_layer(config):
        m = Layer(o, config, causal=built_in)
        return block(m, lambda x, mask=None, float_mask=None: m(x, either(mask, float_mask)))

    def decoder_layer(config):
        m = Layer(o, config, cross=True, causal=built_in)

        def call(x, memory, memory_mask, mask=None, float_mask=None):
            memory_mask = None if memory_mask is None else memory_mask[:, None]
            return m(x, either(mask, float_mask), memory, memory_mask)

        return block(m, call)

    def transformer(config):
        m = Model(o, config)
        if o.stacks != "both":
            return block(m, lambda tokens: m(tokens))
        return block(m, lambda s, t, cached=False: (m.stepwise if cached else m)(s, t), loss=m.loss)

    def learning_rate(step, d_model, warmup):
        step = max(1, step - (fault == "step from zero"))
        return o.rate_factor / math.sqrt(d_model) * min(1 / math.sqrt(step), step / warmup**1.5)

    def checkpoint_average(checkpoints):
        used = checkpoints[-2:] if fault == "last two" else checkpoints
        return {name: torch.stack([c[name] for c in used]).mean(0) for name in used[0]}

    adapter = Adapter("torch")
    adapter.components = {
        "softmax": lambda scores, mask=None: softmax(o, scores, mask),
        "attention": lambda q, k, v, mask=None, float_mask=None, causal=False: attention(
            o, q, k, v, either(mask, float_mask), causal or built_in
        ),
        "multi_head_attention": multi_head_attention,
        "layer_norm": lambda config: block(Norm(o, config)),
        "feed_forward": lambda config: block(FeedForward(o, config)),
        "embedding": lambda config: block(Embedding(o, config)),
        "positional_encoding": lambda config: block(Positions(o, config)),
        "causal_mask": lambda queries, keys: triangle(o, queries, keys),
        "dropout": lambda dropout: block(Dropout(o, dropout)),
        "encoder_layer": encoder_layer,
        "decoder_layer": decoder_layer,
        "transformer": transformer,
        "label_smoothed_loss": lambda logits, target, eps: loss(o, logits, target, eps),
        "learning_rate": learning_rate,
        "adam": partial(adam, o),
        "beam_search": lambda model, lengths, k, alpha: beam_search(o, model, lengths, k, alpha),
        "checkpoint_average": checkpoint_average,
        "bleu": lambda hypotheses, references: bleu(o, hypotheses, references),
        **zoo_recurrent.components(o),
        **zoo_modern.components(o),
        **zoo_parts.components(o),
    }
    return adapter
