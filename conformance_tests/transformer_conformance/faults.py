"""The catalogue of mistakes that change a value, each as replacements in the reference.

A stand-in is called as in `transformer_reference.variants`. Variants are applied on top of these.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from transformer_reference.substitution import Function, Reference, Replacement
from transformer_spec import PAD

Form = tuple[Replacement, ...]


@dataclass(frozen=True)
class Fault:
    """`part` is the innermost component that can hold it. `forms` are the ways it is written."""

    id: str
    part: str
    cause: str
    remedy: str
    forms: Sequence[Form]


def _each(function: str, *stand_ins: Function) -> list[Form]:
    return [((function, stand_in),) for stand_in in stand_ins]


def _scores_times(power: float, ref: Reference, paper: Function, query: Any, *rest: Any) -> Any:
    return paper(query * query.shape[-1] ** power, *rest)


def _scale_by_d_model(ref: Reference, paper: Function, weights: Any, *args: Any, heads: int) -> Any:
    d_model, width = weights["w_q"].shape
    factor = math.sqrt(width / heads / d_model)
    scaled = {name: w * factor if name.endswith("_q") else w for name, w in weights.items()}
    return paper(scaled, *args, heads=heads)


def _split_by_reshape(ref: Reference, paper: Function, x: Any, heads: int) -> Any:
    return x.reshape(*x.shape[:-2], heads, x.shape[-2], -1)


def _merge_by_reshape(ref: Reference, paper: Function, x: Any) -> Any:
    return x.reshape(*x.shape[:-3], x.shape[-2], -1)


def _keys_by_reshape(ref: Reference, paper: Function, query: Any, key: Any, *rest: Any) -> Any:
    return paper(query, key.reshape(*key.mT.shape).mT, *rest)


def _softmax_over(axis: int, ref: Reference, paper: Function, scores: Any, mask: Any = None) -> Any:
    """Like the code that it stands for, this gives NaN along an axis that is all masked."""
    scores = ref.apply_mask(scores, mask).swapaxes(axis, -1)
    return np.exp(scores - ref.log_sum_exp(scores)).swapaxes(axis, -1)


def _masks_tiled(heads_first: bool, ref: Reference, paper: Function, *args: Any) -> Any:
    *arrays, mask = args
    batch, heads = arrays[0].shape[:2]
    flat = np.arange(batch * heads)
    owner = (flat // heads).reshape(heads, batch).T if heads_first else flat % batch
    return paper(*arrays, mask[owner.reshape(batch, heads), 0] if mask.ndim == 4 else mask)


def _mask_after_softmax(ref: Reference, paper: Function, scores: Any, mask: Any = None) -> Any:
    return paper(scores) if mask is None else paper(scores) * (mask != 0)


def _deviation(
    sample: bool, inside: bool, ref: Reference, _: Any, x: Any, eps: float = 1e-6
) -> Any:
    variance = ref.row_sum(x * x) / max(1, x.shape[-1] - sample)
    return np.sqrt(variance + eps) if inside else np.sqrt(variance) + eps


def _unpaired(ref: Reference, paper: Function, positions: Any, d_model: int, step: int = 1) -> Any:
    column = np.arange(d_model)
    angle = ref.angles(positions, (column + (step - 1) * (column % 2)) / d_model)
    return np.where(column % 2 == 0, np.sin(angle), np.cos(angle))


def _cosine_first(ref: Reference, paper: Function, positions: Any, d_model: int) -> Any:
    return paper(positions, d_model + d_model % 2)[:, np.arange(d_model) ^ 1]


def _other_base(base: float, ref: Reference, paper: Function, positions: Any, powers: Any) -> Any:
    return paper(positions, powers * math.log(base, 10_000))


def _by_batch_index(ref: Reference, paper: Function, weights: Any, x: Any) -> Any:
    return paper(weights, x.swapaxes(0, 1)).swapaxes(0, 1)


def _gain_times(power: float, ref: Reference, paper: Function, weights: Any, tokens: Any) -> Any:
    return paper(weights, tokens) * weights["table"].shape[1] ** power


def _skip_from_norm(ref: Reference, _: Any, norm: Any, x: Any, sublayer: Any, drop: Any) -> Any:
    x = ref.layer_norm(norm, x)
    return x + drop(sublayer(x))


def _share_of_real(target: Any) -> float:
    return float(np.mean(target != PAD))


_ALL = (
    Fault(
        "scale-d-model",
        "multi_head_attention",
        "scores are divided by √d_model; the paper divides by √d_k (§3.2.1)",
        "take the scale from the width of one head",
        _each("multi_head_attention", _scale_by_d_model),
    ),
    Fault(
        "heads-reshaped",
        "multi_head_attention",
        "heads are split or joined by reshaping alone, which mixes up the positions (§3.2.2)",
        "reshape to (length, heads, width) and then swap the two axes; undo both to join the heads",
        [
            *_each("split_heads", _split_by_reshape),
            *_each("concatenate_heads", _merge_by_reshape),
            (("split_heads", _split_by_reshape), ("concatenate_heads", _merge_by_reshape)),
        ],
    ),
    Fault(
        "softmax-axis",
        "softmax",
        "softmax runs over another axis than that of the keys (§3.2.1)",
        "name the last axis in the call",
        _each("softmax", *(partial(_softmax_over, axis) for axis in (-2, -3, 0))),
    ),
    Fault(
        "keys-reshaped",
        "attention",
        "the keys are reshaped where they should be transposed (§3.2.1)",
        "swap their last two axes",
        _each("attention_weights", _keys_by_reshape),
    ),
    Fault(
        "scale-missing",
        "attention",
        "scores are not divided by √d_k: this is plain dot-product attention (§3.2.1)",
        "divide QKᵀ by √d_k",
        _each("attention_weights", partial(_scores_times, 0.5)),
    ),
    Fault(
        "scale-d-k",
        "attention",
        "scores are divided by d_k; the paper divides by its root (§3.2.1)",
        "divide QKᵀ by √d_k",
        _each("attention_weights", partial(_scores_times, -0.5)),
    ),
    Fault(
        "mask-ignored",
        "softmax",
        "the mask has no effect (§3.2.3)",
        "keep the result of the fill, and apply it before the softmax",
        _each("apply_mask", lambda ref, paper, scores, mask: scores),
    ),
    Fault(
        "masks-misaligned",
        "multi_head_attention",
        "masks are repeated over the heads in the wrong order, which mixes samples (§3.2.2)",
        "give the mask an axis of size 1 for the heads, and let it broadcast",
        _each("attention", partial(_masks_tiled, False), partial(_masks_tiled, True)),
    ),
    Fault(
        "mask-fill-zero",
        "softmax",
        "masked scores are set to about 0; the paper sets them to −∞ (§3.2.3)",
        "fill with -inf",
        _each(
            "apply_mask", lambda ref, paper, x, mask: x if mask is None else np.where(mask, x, 0)
        ),
    ),
    Fault(
        "mask-after-softmax",
        "softmax",
        "the mask is applied after the softmax, so masked keys still take their share (§3.2.3)",
        "fill the scores with -inf before the softmax",
        _each("softmax", _mask_after_softmax),
    ),
    Fault(
        "causal-off-by-one",
        "causal_mask",
        "the causal triangle is off by one (§3.2.3)",
        "let a query see its own position and none after it",
        _each(
            "causal_mask",
            lambda ref, paper, queries, keys: paper(queries, keys + 1)[:, :-1],
            lambda ref, paper, n, keys: paper(n, keys) & ~np.eye(n, keys, keys - n, dtype=bool),
        ),
    ),
    Fault(
        "sample-variance",
        "layer_norm",
        "the variance is divided by d − 1, as `std` and `var` do by default in PyTorch (§3.1)",
        "use √(var(x, unbiased=False) + eps)",
        _each("deviation", partial(_deviation, True, False), partial(_deviation, True, True)),
    ),
    Fault(
        "eps-outside-root",
        "layer_norm",
        "eps is added to the deviation, outside the root (§3.1)",
        "use √(variance + eps)",
        _each("deviation", partial(_deviation, False, False)),
    ),
    Fault(
        "variance-not-rooted",
        "layer_norm",
        "rows are divided by their variance, not by its root (§3.1)",
        "use √(variance + eps)",
        _each("deviation", lambda ref, paper, *args: paper(*args) ** 2),
    ),
    Fault(
        "mean-kept",
        "layer_norm",
        "the mean is not subtracted: this is an RMS norm (§3.1)",
        "subtract each row's mean first",
        _each("standardise", lambda ref, paper, x: x / ref.deviation(x)),
    ),
    Fault(
        "residual-after-norm",
        "encoder_layer",
        "the residual path starts after the norm, which is neither pre-norm nor post-norm (§3.1)",
        "use LayerNorm(x + Sublayer(x)), or x + Sublayer(LayerNorm(x))",
        _each("residual", _skip_from_norm),
    ),
    Fault(
        "residual-missing",
        "encoder_layer",
        "the sub-layers have no residual connection (§3.1)",
        "use LayerNorm(x + Sublayer(x))",
        _each("residual", lambda ref, _, norm, x, f, drop: ref.layer_norm(norm, drop(f(x)))),
    ),
    Fault(
        "activation-missing",
        "feed_forward",
        "the feed-forward network has no nonlinearity (§3.3)",
        "apply max(0, ·) between its two matrices",
        _each("relu", lambda ref, paper, x: x),
    ),
    Fault(
        "gain-missing",
        "embedding",
        "embeddings are not multiplied by √d_model (§3.4)",
        "multiply them before the positions are added",
        _each("embed", partial(_gain_times, -0.5)),
    ),
    Fault(
        "exponent-doubled",
        "positional_encoding",
        "the exponent is doubled: the column's number is already 2i (§3.5)",
        "use 10000^(column / d_model) for the even columns",
        _each("angles", lambda ref, paper, positions, powers: paper(positions, 2 * powers)),
    ),
    Fault(
        "frequencies-unpaired",
        "positional_encoding",
        "the sine and the cosine of a pair have different frequencies (§3.5)",
        "give columns 2i and 2i + 1 the same angle",
        _each("sinusoids", _unpaired, partial(_unpaired, step=2)),
    ),
    Fault(
        "frequency-base",
        "positional_encoding",
        "the frequencies have a base other than 10,000, or are all the same (§3.5)",
        "use 10000^(2i / d_model), in floating point",
        _each("angles", *(partial(_other_base, base) for base in (1, 100, 1000, 100_000))),
    ),
    Fault(
        "cosine-first",
        "positional_encoding",
        "sines and cosines have changed places (§3.5)",
        "put the sines in the even columns, counting from 0",
        _each("sinusoids", _cosine_first),
    ),
    Fault(
        "positions-by-batch",
        "positional_encoding",
        "the table is indexed by the place in the batch, not in the sentence (§3.5)",
        "index it by the length axis; the code may expect (length, batch, d_model)",
        _each("positional_encoding", _by_batch_index),
    ),
    Fault(
        "input-not-shifted",
        "transformer",
        "the decoder's input is not shifted, so it reads the token that it must predict (§3.1)",
        "feed START and all but the last target token",
        _each("shift_right", lambda ref, paper, target: target),
    ),
    Fault(
        "padding-counted",
        "label_smoothed_loss",
        "the loss is divided by a count that includes padding (§5.4)",
        "divide by the number of real tokens",
        _each("token_mean", lambda ref, paper, x, ids: paper(x, ids) * _share_of_real(ids)),
    ),
    Fault(
        "padding-trained",
        "label_smoothed_loss",
        "padding is trained on like any other token (§5.4)",
        "leave PAD targets out of the sum and of the count",
        _each("token_mean", lambda ref, paper, x, ids: paper(x, np.full_like(ids, PAD + 1))),
    ),
    Fault(
        "step-off-by-one",
        "learning_rate",
        "the schedule is off by one step (§5.3)",
        "give the first update the rate of step 1",
        _each(
            "learning_rate",
            lambda ref, paper, step, *rest: paper(step + 1, *rest),
            lambda ref, paper, step, *rest: paper(max(1, step - 1), *rest),
            lambda ref, paper, step, *rest: paper(step - 1, *rest) if step > 1 else 0.0,
        ),
    ),
    Fault(
        "adam-default-beta",
        "adam",
        "β₂ is 0.999, the usual default; the paper uses 0.98 (§5.3)",
        "pass betas=(0.9, 0.98)",
        [(("BETA_2", 0.999),)],
    ),
    Fault(
        "adam-default-eps",
        "adam",
        "ε is 1e-8, the usual default; the paper uses 1e-9 (§5.3)",
        "pass eps=1e-9",
        [(("EPSILON", 1e-8),)],
    ),
    Fault(
        "adam-uncorrected",
        "adam",
        "the moments are not corrected for their start from zero (§5.3)",
        "divide m by 1 − β₁^t and v by 1 − β₂^t",
        _each("adam_direction", lambda ref, paper, m, v, step: paper(m, v, math.inf)),
    ),
)

FAULTS = {fault.id: fault for fault in _ALL}
