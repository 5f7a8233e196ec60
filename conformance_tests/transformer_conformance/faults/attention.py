"""Mistakes in the scores, the heads and the projections."""

import math
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.faults.fault import Evidence, Fault, each, seen_in
from transformer_conformance.records.exceptions import Raised
from transformer_reference.substitution import Function, Reference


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


def softmax_over(axis: int, ref: Reference, paper: Function, scores: Any, mask: Any = None) -> Any:
    """Like the code that it stands for, this gives NaN along an axis that is all masked."""
    scores = ref.apply_mask(scores, mask).swapaxes(axis, -1)
    return np.exp(scores - ref.log_sum_exp(scores)).swapaxes(axis, -1)


def _softmax_over_one(ref: Reference, paper: Function, scores: Any, mask: Any = None) -> Any:
    """An axis of size 1, such as that of a recurrent decoder's only query."""
    return 1 + 0 * ref.apply_mask(scores, mask)


def _scale_by(
    width: Function, ref: Reference, paper: Function, query: Any, key: Any, *rest: Any
) -> Any:
    return paper(query * math.sqrt(query.shape[-1] / width(key.shape)), key, *rest)


def _rectified(
    roles: str, ref: Reference, paper: Function, weights: Any, *args: Any, heads: int
) -> Any:
    def project(ref: Reference, paper: Function, weights: Any, role: str, x: Any) -> Any:
        y = paper(weights, role, x)
        return np.maximum(y, 0.0) if role in roles else y

    others = [r for r in ref.replacements if getattr(r[1], "func", None) is not _rectified]
    return Reference([*others, ("project", project)]).multi_head_attention(
        weights, *args, heads=heads
    )


def _across_the_batch(ref: Reference, paper: Function, weights: Any, *args: Any, heads: int) -> Any:
    return paper(weights, *(x.swapaxes(0, 1) for x in args[:3]), heads=heads).swapaxes(0, 1)


def _needs_equal_lengths(seen: Evidence) -> bool:
    """In every dtype, it raises unless the two sequences are equally long."""
    equal = {axis: [3] for axis in ("queries", "keys", "length", "source")}
    return (
        isinstance(seen.violation, Raised)
        and seen.is_precise
        and seen.runs({**equal, "use": ["cross"]})
        and seen.runs({axis: [2] for axis in equal})
        and not seen.runs({**equal, "keys": [4], "source": [4], "use": ["cross"]})
    )


def _only_in_partial_tiles(seen: Evidence) -> bool:
    whole = {"keys": [128, 256], "length": [128], "batch": [1], "heads": [1]}
    is_long = seen.picks.get("keys", seen.picks.get("length", 0)) > 8
    is_tiled = seen.candidate.library.runs_kernels and not seen.candidate.held.get("length")
    return ((is_long and seen.is_precise) or (is_tiled and not is_long)) and seen.passes(whole)


def _only_long_or_large_in_half(seen: Evidence) -> bool:
    hard = seen.picks.get("keys", seen.picks.get("length", 0)) > 32 or seen.picks.get("scores") in (
        "sharp",
        "large",
    )
    return (
        not seen.is_precise
        and hard
        and seen.passes({"scores": ["ordinary"]})
        and seen.holds_in_float32()
    )


def _only_for_large_scores(seen: Evidence) -> bool:
    large = seen.picks.get("scores") in ("sharp", "large") and seen.passes({"scores": ["ordinary"]})
    return seen.requirement == "SMX-4" or (large and (seen.is_precise or not seen.holds("SMX-4")))


_FORMULAS = ("SMX-1", "ATT-1", "MHA-1")


FAULTS = (
    Fault(
        "scale-d-model",
        "multi_head_attention",
        "scores are divided by √d_model; the paper divides by √d_k (§3.2.1)",
        "take the scale from the width of one head",
        each("multi_head_attention", _scale_by_d_model),
    ),
    Fault(
        "heads-reshaped",
        "multi_head_attention",
        "heads are split or joined by reshaping alone, which mixes up the positions (§3.2.2)",
        "reshape to (length, heads, width) and then swap the two axes; undo both to join the heads",
        [
            *each("split_heads", _split_by_reshape),
            *each("concatenate_heads", _merge_by_reshape),
            (("split_heads", _split_by_reshape), ("concatenate_heads", _merge_by_reshape)),
        ],
    ),
    Fault(
        "softmax-axis",
        "softmax",
        "softmax runs over another axis than that of the keys (§3.2.1)",
        "name the last axis in the call",
        each("softmax", *(partial(softmax_over, axis) for axis in (-2, -3, 0)), _softmax_over_one),
    ),
    Fault(
        "keys-reshaped",
        "attention",
        "the keys are reshaped where they should be transposed (§3.2.1)",
        "swap their last two axes",
        each("attention_weights", _keys_by_reshape),
    ),
    Fault(
        "scale-missing",
        "attention",
        "scores are not divided by √d_k: this is plain dot-product attention (§3.2.1)",
        "divide QKᵀ by √d_k",
        each("attention_weights", partial(_scores_times, 0.5)),
    ),
    Fault(
        "scale-d-k",
        "attention",
        "scores are divided by d_k; the paper divides by its root (§3.2.1)",
        "divide QKᵀ by √d_k",
        each("attention_weights", partial(_scores_times, -0.5)),
    ),
    Fault(
        "scale-multiplied",
        "attention",
        "scores are multiplied by √d_k; the paper divides by it (§3.2.1)",
        "divide QKᵀ by √d_k",
        each("attention_weights", partial(_scores_times, 1.0)),
    ),
    Fault(
        "scale-other-width",
        "attention",
        "scores are divided by the root of another size than d_k: a padded or fixed width, the "
        "number of heads or of keys (§3.2.1)",
        "take the scale from the last axis of one head's keys",
        each(
            "attention_weights",
            *(
                partial(_scale_by, width)
                for width in (
                    lambda shape: 2 ** math.ceil(math.log2(shape[-1])),
                    lambda shape: 8 * math.ceil(shape[-1] / 8),
                    lambda shape: max(16, 2 ** math.ceil(math.log2(shape[-1]))),
                    lambda shape: 64,
                    lambda shape: shape[-2],
                    lambda shape: shape[-3],
                )
            ),
        ),
    ),
    Fault(
        "heads-not-split",
        "multi_head_attention",
        "one softmax spans all the heads, so there is only one (§3.2.2)",
        "split q, k and v into heads before the scores are taken",
        each("multi_head_attention", lambda ref, paper, *args, heads: paper(*args, heads=1)),
    ),
    Fault(
        "projections-rectified",
        "multi_head_attention",
        "a ReLU follows the projections; the paper's are linear (§3.2.2)",
        "remove the activation",
        each(
            "multi_head_attention",
            *(partial(_rectified, roles) for roles in ("qkvo", "qkv", "o", "v")),
        ),
    ),
    Fault(
        "attends-across-batch",
        "multi_head_attention",
        "it attends across the batch and not along the sentence: the two axes are confused "
        "(§3.2.2)",
        "give every part the same layout; PyTorch's own modules need batch_first=True",
        each("multi_head_attention", _across_the_batch),
    ),
    Fault(
        "output-projection-missing",
        "multi_head_attention",
        "the heads are joined with no output projection (§3.2.2)",
        "multiply the joined heads by W^O",
        signs=seen_in("GEN-7", saying=r"has no \S*w_o\b"),
    ),
    Fault(
        "projection-shared-by-heads",
        "multi_head_attention",
        "all heads share one small projection, and each sees only its own slice of the input "
        "(§3.2.2)",
        "project the whole d_model to heads · d_k, and split after that",
        signs=seen_in("GEN-7", saying=r"w_[qkv] has shape \((\d+), \1\), not"),
    ),
    Fault(
        "keys-as-long-as-queries",
        "multi_head_attention",
        "keys are assumed to be as long as the queries, which cross-attention does not give "
        "(§3.2.3)",
        "take each array's length from its own shape",
        signs=seen_in("GEN-1", "ATT-1", "MHA-1", "DEC-1", "MOD-1", when=_needs_equal_lengths),
    ),
    Fault(
        "last-tile",
        "attention",
        "the last, partial tile of keys is mishandled: lengths that are powers of two are right",
        "mask the keys past the end of the last tile",
        signs=seen_in(*_FORMULAS, when=_only_in_partial_tiles),
    ),
    Fault(
        "half-accumulator",
        "attention",
        "scores or sums are kept in half precision, which long or large inputs outgrow",
        "accumulate in float32",
        signs=seen_in(*_FORMULAS, when=_only_long_or_large_in_half),
    ),
    Fault(
        "shapes-unchecked",
        "attention",
        "keys and values of different lengths are accepted",
        "compare the shapes before the kernel runs",
        signs=seen_in("ATT-3"),
    ),
    Fault(
        "softmax-overflows",
        "softmax",
        "exp is taken before the row's largest score is subtracted",
        "subtract each row's maximum first",
        signs=seen_in(
            "SMX-4",
            "SMX-1",
            "SMX-2",
            "ATT-2",
            "ATT-1",
            "MHA-1",
            saying="not finite|NaN",
            when=_only_for_large_scores,
        ),
    ),
)
