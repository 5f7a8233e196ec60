"""The math of the variants of today's parts. Stand-ins are called as in `variants`."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from transformer_reference.substitution import Function, Reference, Replacement
from transformer_reference.weights import Array, Ids, Weights, scope
from transformer_spec.variants import VARIANTS, Choice, Choices

FREQUENCY_VARIANTS = (
    "rotary_base",
    "rotary_fraction",
    "rotary_scaling",
    "rotary_factor",
    "rotary_context",
)
"""Together they give the rotary frequencies."""

_DEFAULTS = {name: variant.default for name, variant in VARIANTS.items()}


def modern_replacements(departures: Choices) -> Iterator[Replacement]:
    choices = {**_DEFAULTS, **departures}
    if departures.keys() & FREQUENCY_VARIANTS:
        yield "head_frequencies", lambda ref, paper, d_k: named_frequencies(ref, choices, d_k)
    for name, value in departures.items():
        yield from _replacements(name, value, choices)


def named_frequencies(ref: Reference, choices: Choices, d_k: int) -> Any:
    """The frequencies of a head of `d_k` features, under the variants in `choices`."""
    base, fraction, scaling, factor, context = (
        choices.get(name, _DEFAULTS[name]) for name in FREQUENCY_VARIANTS
    )
    width, base = 2 * int(float(fraction) * d_k / 2 + 1e-9), base or 1.0
    match scaling:
        case "linear":
            return ref.linear_frequencies(width, base, factor)
        case "ntk":
            return ref.ntk_frequencies(width, base, factor)
        case "llama3":
            return ref.llama3_frequencies(width, base, factor, context)
        case "yarn" | "yarn_unrounded":
            return ref.yarn_frequencies(width, base, factor, context, whole_pairs=scaling == "yarn")
    return ref.rotary_frequencies(width, base)


def _replacements(name: str, value: Choice, choices: Choices) -> list[Replacement]:
    match name, value:
        case "rotary_pairs", _:
            return [("pairing", lambda ref, paper, d_k: tuple(np.arange(d_k).reshape(2, -1)))]
        case "rotary_direction", _:
            return [("rotary_angles", lambda ref, paper, at, each: paper(-at, each))]
        case "rotary_gain", gain:
            return [("rotate", partial(_amplified, gain))]
        case "bias_buckets", _:
            return [("two_sided_buckets", _other("causal_buckets"))]
        case "bias_reach", reach:
            return [("relative_bias", lambda ref, paper, *args: paper(*args, int(reach)))]
        case "head_norm", kind:
            normed = _norm_after if choices["head_norm_order"] == "after" else _norm_before
            across = [("norm_each_head", _other("norm_across_heads"))] if kind == "across" else []
            return [("positioned", normed), *across]
        case "output_gate", _:
            return [("join_heads", _gated_heads)]
        case "score_multiplier", factor:
            return [("latent_scale", _times(factor))]
        case "rms_gain", _:
            return [("rms_norm", lambda ref, paper, w, x: paper({"gain": 1 + w["gain"]}, x))]
        case "gate_activation", "clamped":
            return [("gated", _other("clamped_swiglu"))]
        case "gate_activation", str(function):
            return [("gate", _other(function))]
        case "block_layout", _:
            return [("serial_block", _other("parallel_block"))]
        case "block_norms", placement:
            return [("branch", partial(_output_normed, placement == "sandwich"))]
        case "embedding_scale", _:
            return [("look_up", _times_root_of_width)]
        case "embedding_multiplier", factor:
            return [("look_up", _times(factor))]
        case "residual_multiplier", factor:
            return [("add_to_stream", lambda ref, paper, x, branch: paper(x, branch, factor))]
        case "logit_multiplier", factor:
            return [("to_logits", _times(factor))]
        case "logit_cap", cap:
            return [("predict", lambda ref, paper, *args: ref.soft_cap(paper(*args), cap))]
        case "expert_network", _:
            return [("expert", _other("feed_forward"))]
        case "router_scores", _:
            return [("affinities", _other("sigmoid"))]
        case "expert_weights", _:
            return [("renormalised", lambda ref, paper, gates: gates)]
        case "routed_multiplier", factor:
            return [("route", _times(factor))]
        case "expert_groups", groups:
            counted = 2 if choices["router_scores"] == "sigmoid" else 1
            return [("route", partial(_grouped, int(groups), int(choices["kept_groups"]), counted))]
        case "expert_load", "tokens":
            return [("expert_load", lambda ref, paper, chosen: paper(chosen) * chosen[0].sum())]
        case "expert_load", "first_choices":
            return [("balancing_loss", lambda ref, paper, logits, k: paper(logits, 1))]
        case "temperature_order", _:
            return [("sampling_logits", _temperature_last)]
        case "filter_input", _:
            return [("truncate", _top_k_last)]
        case "weight_decay", form:
            return [("adamw_step", _l2_penalty if form == "in_gradient" else _decay_after_step)]
        case "rate_decay", _:
            return [("cosine_decay", _other("linear_decay"))]
    return []  # The rest are arguments of a formula, or show in its parameters.


def _other(function: str) -> Function:
    """A stand-in that calls another function of the reference."""
    return lambda ref, paper, *args: getattr(ref, function)(*args)


def _times(factor: Choice) -> Function:
    return lambda ref, paper, *args: paper(*args) * factor


def _times_root_of_width(ref: Reference, paper: Function, weights: Weights, tokens: Ids) -> Any:
    x = paper(weights, tokens)
    return x * math.sqrt(x.shape[-1])


def _amplified(
    gain: Choice, ref: Reference, paper: Function, x: Array, at: Ids, each: Array
) -> Any:
    """`rotate` calls itself on the part of a head that turns, which alone has the gain."""
    turned = paper(x, at, each)
    return turned * gain if x.shape[-1] == 2 * len(each) else turned


def _norm_before(ref: Reference, paper: Function, weights: Weights, role: str, x: Array) -> Any:
    return paper(weights, role, ref.qk_norm(weights, role, x))


def _norm_after(ref: Reference, paper: Function, weights: Weights, role: str, x: Array) -> Any:
    return ref.qk_norm(weights, role, paper(weights, role, x))


def _gated_heads(ref: Reference, paper: Function, weights: Weights, x: Array, each: Array) -> Any:
    logits = ref.split_heads(ref.project(weights, "gate", x), each.shape[-3])
    return paper(weights, x, ref.gate_output(each, logits))


def _output_normed(
    sandwich: bool, ref: Reference, paper: Function, weights: Weights, name: str, sublayer: Function
) -> Any:
    inner = paper(weights, name, sublayer) if sandwich else partial(sublayer, scope(weights, name))
    return ref.output_normed(inner, partial(ref.rms_norm, scope(weights, f"{name}_output_norm")))


def _grouped(
    groups: int, kept: int, counted: int, ref: Reference, paper: Function, *args: Any
) -> Any:
    logits, k, prefer = args
    return paper(logits, k, lambda s: ref.within_best_groups(prefer(s), groups, kept, counted))


def _temperature_last(
    ref: Reference, paper: Function, logits: Array, temperature: float, *filters: Any
) -> Any:
    return ref.with_temperature(ref.truncate(logits, *filters), temperature)


def _top_k_last(ref: Reference, paper: Function, logits: Array, k: int | None, *rest: Any) -> Any:
    return paper(paper(logits, None, *rest), k, None, None)


def _l2_penalty(
    ref: Reference, paper: Function, parameter: Array, gradient: Array, *args: Any
) -> Any:
    *settings, weight_decay = args
    return paper(parameter, gradient + weight_decay * parameter, *settings, 0.0)


def _decay_after_step(ref: Reference, paper: Function, *args: Any) -> Any:
    *first, rate, betas, eps, weight_decay = args
    parameter, moments = paper(*first, rate, betas, eps, 0.0)
    return ref.decayed(parameter, rate, weight_decay), moments
