"""Mistakes in masks and causality."""

import re
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.faults.fault import Evidence, Fault, each, seen_in
from transformer_reference.substitution import Function, Reference


def _masks_tiled(heads_first: bool, ref: Reference, paper: Function, *args: Any) -> Any:
    *arrays, mask = args
    batch, heads = arrays[0].shape[:2]
    flat = np.arange(batch * heads)
    owner = (flat // heads).reshape(heads, batch).T if heads_first else flat % batch
    return paper(*arrays, mask[owner.reshape(batch, heads), 0] if mask.ndim == 4 else mask)


def _mask_after_softmax(ref: Reference, paper: Function, scores: Any, mask: Any = None) -> Any:
    return paper(scores) if mask is None else paper(scores) * (mask != 0)


def _filled_with(fill: float, ref: Reference, paper: Function, scores: Any, mask: Any) -> Any:
    return scores if mask is None else np.where(mask, scores, fill)


def _on_the_query_axis(ref: Reference, paper: Function, scores: Any, mask: Any) -> Any:
    """A row that is filled throughout attends to every key alike."""
    return scores if mask is None else np.where(np.any(mask, axis=-2)[..., None], scores, 0.0)


_UNMASKED = {"pattern": ["full"], "padding": ["none"]}
_MASKED = (
    "softmax",
    "attention",
    "multi_head_attention",
    "encoder_layer",
    "decoder_layer",
    "transformer",
    "additive_attention",
    "luong_attention",
)
_FORMULAS = ("SMX-1", "ATT-1", "MHA-1", "ENC-1", "DEC-1", "MOD-1", "BAH-1", "LUO-1")


def _fill_overflows(seen: Evidence) -> bool:
    if (
        seen.is_precise
        or seen.candidate.component.name not in _MASKED
        or not re.search("overflow|NaN|infinity", seen.violation.message)
    ):
        return False
    return "overflow" in seen.violation.message or (seen.runs(_UNMASKED) and seen.passes(_UNMASKED))


def _on_one_path_only(seen: Evidence) -> bool:
    by_flag = (
        seen.picks.get("form") == "flags"
        and seen.candidate.takes("mask")
        and seen.passes({"form": ["mask"]})
    )
    return by_flag or not re.search(r"in evaluation mode( by|:|,|$)", seen.violation.message)


FAULTS = (
    Fault(
        "mask-ignored",
        "softmax",
        "the mask has no effect (§3.2.3)",
        "keep the result of the fill, and apply it before the softmax",
        each("apply_mask", lambda ref, paper, scores, mask: scores),
    ),
    Fault(
        "masks-misaligned",
        "multi_head_attention",
        "masks are repeated over the heads in the wrong order, which mixes samples (§3.2.2)",
        "give the mask an axis of size 1 for the heads, and let it broadcast",
        each("attention", partial(_masks_tiled, False), partial(_masks_tiled, True)),
    ),
    Fault(
        "mask-fill-zero",
        "softmax",
        "masked scores are set to about 0; the paper sets them to −∞ (§3.2.3)",
        "fill with -inf",
        each("apply_mask", lambda ref, paper, x, mask: x if mask is None else np.where(mask, x, 0)),
    ),
    Fault(
        "mask-after-softmax",
        "softmax",
        "the mask is applied after the softmax, so masked keys still take their share (§3.2.3)",
        "fill the scores with -inf before the softmax",
        each("softmax", _mask_after_softmax),
    ),
    Fault(
        "causal-off-by-one",
        "causal_mask",
        "the causal triangle is off by one (§3.2.3)",
        "let a query see its own position and none after it",
        each(
            "causal_mask",
            lambda ref, paper, queries, keys: paper(queries, keys + 1)[:, :-1],
            lambda ref, paper, n, keys: paper(n, keys) & ~np.eye(n, keys, keys - n, dtype=bool),
        ),
    ),
    Fault(
        "mask-fill-finite",
        "softmax",
        "masked scores are set to a finite number, which real scores can fall below; the paper "
        "uses −∞ (§3.2.3)",
        "fill with -inf, and zero the weights of a row that allows no key",
        each("apply_mask", *(partial(_filled_with, fill) for fill in (-1.0, -9.0, -10.0, -20.0))),
        [
            *seen_in("MSK-8", when=lambda seen: seen.holds("MSK-2", "SMX-1")),
            *seen_in(
                "SMX-5",
                "ATT-2",
                saying="a masked key has weight",
                when=lambda seen: seen.picks.get("opposed", 0) > 0 or "scores" in seen.picks,
            ),
        ],
    ),
    Fault(
        "mask-fill-overflows",
        "softmax",
        "the mask's fill does not fit half precision",
        "fill with finfo(dtype).min; or with -inf, and zero the weights of a row with no key",
        signs=seen_in(
            *_FORMULAS, "GEN-1", "GEN-5", "SMX-2", "SMX-5", "ATT-2", when=_fill_overflows
        ),
    ),
    Fault(
        "empty-rows",
        "softmax",
        "a query with no allowed key gets NaN, or a mean of the values that it may not see",
        "set such a row's weights to 0",
        signs=seen_in("MSK-7"),
    ),
    Fault(
        "padding-on-query-axis",
        "attention",
        "padding is masked along the queries, not the keys, so a padded row reads everything "
        "(§3.2.3)",
        "put the padding mask on the last axis of the scores",
        each("apply_mask", _on_the_query_axis),
        seen_in(
            "MSK-3",
            "MSK-4",
            saying="changes the output",
            when=lambda seen: (
                "target pads" in seen.picks and seen.passes({"target pads": ["none"]})
            ),
        ),
    ),
    Fault(
        "padding-unmasked",
        "transformer",
        "the source's padding is attended to",
        "hide PAD in the encoder and in the cross-attention",
        [
            *each("padding_mask", lambda ref, paper, ids: paper(ids) | True),
            *each(
                "cross_attention_sublayer",
                lambda ref, paper, w, x, memory, mask, *rest: paper(w, x, memory, None, *rest),
            ),
        ],
    ),
    Fault(
        "causality-missing",
        "causal_mask",
        "nothing hides the later positions (§3.2.3)",
        "apply the causal mask in the decoder's self-attention",
        each("causal_mask", lambda ref, paper, *sizes: paper(*sizes) | True),
    ),
    Fault(
        "causal-reversed",
        "causal_mask",
        "the triangle is the wrong way round: a query sees the future and not the past (§3.2.3)",
        "keep the lower triangle",
        each("causal_mask", lambda ref, paper, *sizes: paper(*sizes)[::-1, ::-1]),
    ),
    Fault(
        "causality-on-one-path",
        "attention",
        "one code path drops the causal mask (§3.2.3)",
        "apply it on every path",
        signs=seen_in("MSK-4", saying="changes the output", when=_on_one_path_only),
    ),
    Fault(
        "mask-inverted",
        "causal_mask",
        "the mask is built in one encoding and read in the opposite one (§3.2.3)",
        "let true mean the same where the mask is built and where it is used",
        each(
            "apply_mask",
            lambda ref, paper, scores, mask: (
                scores if mask is None else np.where(mask, -1e9, scores)
            ),
        ),
    ),
    Fault(
        "padding-from-activations",
        "multi_head_attention",
        "padding is guessed from the vectors: one whose features sum to zero is hidden",
        "build the mask from the ids",
        signs=seen_in("MHA-1", "ENC-1", "DEC-1", when=lambda seen: "blank vector" in seen.picks),
    ),
    Fault(
        "float-mask-mishandled",
        "attention",
        "a finite value in a float mask is not added to the scores, on some code path",
        "add the mask as it is; do not convert it to a boolean",
        signs=seen_in(
            "MSK-6", "GEN-5", when=lambda seen: bool(seen.picks.get("finite float mask"))
        ),
    ),
)
