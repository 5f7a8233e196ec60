"""Mistakes in the norm, the feed-forward network and the wiring of a layer."""

import math
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.faults.fault import Evidence, Fault, Form, each, seen_in
from transformer_conformance.harness.draw import Regime
from transformer_reference.substitution import Function, Reference
from transformer_reference.weights import scope


def _deviation(
    sample: bool, inside: bool, ref: Reference, _: Any, x: Any, eps: float = 1e-6
) -> Any:
    variance = ref.row_sum(x * x) / max(1, x.shape[-1] - sample)
    return np.sqrt(variance + eps) if inside else np.sqrt(variance) + eps


def _skip_from_norm(ref: Reference, _: Any, norm: Any, x: Any, sublayer: Any, drop: Any) -> Any:
    x = ref.layer_norm(norm, x)
    return x + drop(sublayer(x))


def _unit_length(centre: bool, ref: Reference, paper: Function, x: Any) -> Any:
    x = x - ref.mean(x) if centre else x
    return x / ref.deviation(x * math.sqrt(x.shape[-1]))


def _along(axis: int, ref: Reference, paper: Function, x: Any) -> Any:
    return paper(x.swapaxes(axis, -1)).swapaxes(axis, -1)


def _queries_normed(
    ref: Reference, paper: Function, weights: Any, x: Any, mask: Any, heads: int, drop: Any
) -> Any:
    query = ref.layer_norm(scope(weights, "self_attention_norm"), x)
    own = scope(weights, "self_attention")
    return x + drop(ref.multi_head_attention(own, query, x, x, mask, heads=heads))


def _stale_residual(
    ref: Reference,
    paper: Function,
    weights: Any,
    x: Any,
    mask: Any = None,
    *,
    heads: int,
    drop: Any = None,
) -> Any:
    drop = drop or ref.no_dropout
    y = ref.self_attention_sublayer(weights, x, mask, heads, drop)
    hidden = ref.feed_forward(scope(weights, "feed_forward"), y)
    return ref.layer_norm(scope(weights, "feed_forward_norm"), x + drop(hidden))


def _memory_asks(
    ref: Reference,
    paper: Function,
    weights: Any,
    x: Any,
    memory: Any,
    mask: Any,
    heads: int,
    drop: Any,
) -> Any:
    def attend(x: Any) -> Any:
        return ref.multi_head_attention(
            scope(weights, "cross_attention"), memory, memory, x, mask, heads=heads
        )

    return ref.residual(scope(weights, "cross_attention_norm"), x, attend, drop)


def _cross_roles(seen: Evidence) -> bool:
    """It runs only on equally long sequences, and there it is the reference with this mistake."""
    (form,) = each("cross_attention_sublayer", _memory_asks)
    crosses = "source" in seen.picks
    return crosses and seen.matches({"length": [3], "source": [3], "padding": ["none"]}, form)


def _cancels(seen: Evidence) -> bool:
    """It is right on wide rows around zero, and wrong far from zero."""
    far = seen.picks.get("value") != 0 if seen.requirement == "NRM-2" else not seen.holds("NRM-2")
    return far and all(seen.matches(regime, ()) for regime in _AROUND_ZERO)


def _without(sublayer: str, residual: Function) -> Form:
    """One sub-layer alone is wrapped by `residual`."""

    def stand_in(ref: Reference, paper: Function, *args: Any) -> Any:
        others = [r for r in ref.replacements if r[1] is not stand_in]
        return getattr(Reference([*others, ("residual", residual)]), sublayer)(*args)

    return ((sublayer, stand_in),)


def _no_sum(ref: Reference, paper: Function, norm: Any, x: Any, sublayer: Any, drop: Any) -> Any:
    return paper(norm, x, lambda y: sublayer(y) - x, drop)


_AROUND_ZERO: tuple[Regime, ...] = ({"d_model": [64]}, {"d_model": [64], "rows": ["tiny"]})
_SUBLAYERS = ("self_attention_sublayer", "cross_attention_sublayer", "feed_forward_sublayer")


FAULTS = (
    Fault(
        "sample-variance",
        "layer_norm",
        "the variance is divided by d − 1, as `std` and `var` do by default in PyTorch (§3.1)",
        "use √(var(x, unbiased=False) + eps)",
        each("deviation", partial(_deviation, True, False), partial(_deviation, True, True)),
    ),
    Fault(
        "eps-outside-root",
        "layer_norm",
        "eps is added to the deviation, outside the root (§3.1)",
        "use √(variance + eps)",
        each("deviation", partial(_deviation, False, False)),
    ),
    Fault(
        "deviation-missing",
        "layer_norm",
        "rows are centred, and not divided by their deviation (§3.1)",
        "divide by √(variance + eps)",
        each("deviation", lambda ref, paper, *args: 0 * paper(*args) + 1),
    ),
    Fault(
        "variance-not-rooted",
        "layer_norm",
        "rows are divided by their variance, not by its root (§3.1)",
        "use √(variance + eps)",
        each("deviation", lambda ref, paper, *args: paper(*args) ** 2),
    ),
    Fault(
        "mean-kept",
        "layer_norm",
        "the mean is not subtracted: this is an RMS norm (§3.1)",
        "subtract each row's mean first",
        each("standardise", lambda ref, paper, x: x / ref.deviation(x)),
    ),
    Fault(
        "unit-length",
        "layer_norm",
        "each vector is scaled to length 1; layer norm scales it to variance 1 (§3.1)",
        "subtract the mean, and divide by √(variance + eps)",
        each("standardise", partial(_unit_length, False), partial(_unit_length, True)),
    ),
    Fault(
        "norm-axis",
        "layer_norm",
        "the statistics are taken over the positions or the batch, not over each vector (§3.1)",
        "take the mean and the variance over the last axis alone",
        each(
            "standardise",
            partial(_along, -2),
            partial(_along, -3),
            lambda ref, paper, x: paper(x.reshape(*x.shape[:-2], -1)).reshape(*x.shape),
        ),
    ),
    Fault(
        "variance-one-pass",
        "layer_norm",
        "the variance is mean(x²) − mean(x)², which cancels when the mean is large",
        "subtract the mean first, then square",
        signs=seen_in("NRM-1", "NRM-2", when=_cancels),
    ),
    Fault(
        "eps-vanishes",
        "layer_norm",
        "eps is 0, or rounds to 0 in this dtype, so a constant row gives 0 / 0",
        "use an eps of 1e-6 or more, or compute the norm in float32",
        signs=seen_in(
            "NRM-2",
            saying="not finite on constant",
            when=lambda seen: not seen.passes({"value": [0.0]}),
        ),
    ),
    Fault(
        "scalar-gain",
        "layer_norm",
        "one number serves as the gain or the bias of all features (§3.1)",
        "give each d_model elements",
        signs=seen_in("GEN-7", saying=r"(gain|bias) has shape \((1,)?\)"),
    ),
    Fault(
        "residual-after-norm",
        "encoder_layer",
        "the residual path starts after the norm, which is neither pre-norm nor post-norm (§3.1)",
        "use LayerNorm(x + Sublayer(x)), or x + Sublayer(LayerNorm(x))",
        each("residual", _skip_from_norm),
    ),
    Fault(
        "residual-missing",
        "encoder_layer",
        "a sub-layer has no residual connection (§3.1)",
        "use LayerNorm(x + Sublayer(x))",
        [
            *(_without(sublayer, _no_sum) for sublayer in _SUBLAYERS),
            sum((_without(sublayer, _no_sum) for sublayer in _SUBLAYERS), ()),
        ],
    ),
    Fault(
        "residual-stale",
        "encoder_layer",
        "the second residual connection starts at the layer's input, not at the first sub-layer's "
        "output (§3.1)",
        "add each sub-layer's own input",
        each("encoder_layer", _stale_residual),
    ),
    Fault(
        "norm-missing",
        "encoder_layer",
        "a sub-layer has no norm of its own; one at the end of the layer or stack does not "
        "replace it (§3.1)",
        "wrap every sub-layer as LayerNorm(x + Sublayer(x))",
        each(
            "layer_norm", lambda ref, paper, w, x: paper(w, x) if hasattr(w["gain"], "shape") else x
        ),
    ),
    Fault(
        "queries-normed-only",
        "encoder_layer",
        "the norm reaches the queries alone, while keys and values come from the raw input (§3.1)",
        "give self-attention the normed input three times",
        each("self_attention_sublayer", _queries_normed),
    ),
    Fault(
        "cross-roles",
        "decoder_layer",
        "cross-attention takes its queries from the encoder; the decoder gives the queries, and "
        "the encoder the keys and values (§3.2.3)",
        "call it as attention(x, memory, memory)",
        signs=seen_in("GEN-1", "DEC-1", "MOD-1", when=_cross_roles),
    ),
    Fault(
        "memory-unread",
        "decoder_layer",
        "cross-attention reads the decoder's own states, not the encoder's output (§3.2.3)",
        "call it as attention(x, memory, memory)",
        each(
            "cross_attention_sublayer",
            lambda ref, paper, w, x, memory, mask, *rest: paper(w, x, x, None, *rest),
        ),
    ),
    Fault(
        "activation-missing",
        "feed_forward",
        "the feed-forward network has no nonlinearity (§3.3)",
        "apply max(0, ·) between its two matrices",
        each("relu", lambda ref, paper, x: x),
    ),
    Fault(
        "activation-last",
        "feed_forward",
        "a ReLU follows the second matrix; the paper has one between the two, and no other (§3.3)",
        "use max(0, xW₁ + b₁)W₂ + b₂",
        each(
            "feed_forward",
            lambda ref, paper, w, x: ref.relu(paper(w, x)),
            lambda ref, paper, w, x: ref.relu(ref.affine(w, "2", ref.affine(w, "1", x))),
        ),
    ),
)
