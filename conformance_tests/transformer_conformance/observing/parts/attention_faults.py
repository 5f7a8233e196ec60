"""Explaining an attention that no sound form fits, by the catalogued faults that reproduce it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations, product

import numpy as np
import torch

from transformer_conformance.faults.fault import Form
from transformer_conformance.observing.parts.attention_form import (
    AttentionForm,
    Columns,
    Core,
    Padding,
    Rotation,
)
from transformer_conformance.observing.parts.comparing import forms_of
from transformer_reference.attention import causal_mask
from transformer_reference.positions import rotary_frequencies

_IN_THE_MASK = ("mask-fill-zero", "mask-fill-finite", "mask-after-softmax", "mask-inverted")
_IN_ANY = ("heads-reshaped", "softmax-axis", "keys-reshaped")
_BASES = (10_000.0, 100_000.0, 500_000.0, 1_000_000.0)

Mistake = tuple[str, AttentionForm, Form]


def mistakes(form: AttentionForm) -> Iterator[Mistake]:
    """`form` with each fault that it could have."""
    faults: list[str] = [*_IN_ANY]
    faults += [] if form.allowed.all() else _IN_THE_MASK
    faults += ["rotary-pairs-mixed"] if form.rotation else []
    faults += [] if form.columns.gate is None else ["output-gate-unsquashed"]
    yield from ((fault, form, replacements) for fault, replacements in forms_of(faults))
    for roles in ("qkv", "v"):
        yield "projections-rectified", replace(form, rectified=roles), ()
    for side in "qk" if form.rotation else ():
        assert form.rotation
        yield "rotary-one-sided", replace(form, rotation=replace(form.rotation, sides=side)), ()


def without_a_capped_fill(form: AttentionForm) -> AttentionForm | None:
    """The form that was meant, if a cap has turned the −∞ of its mask into the lowest score."""
    if not form.cap or form.bias is None:
        return None
    is_filled = np.isclose(form.bias, -form.cap, rtol=1e-3).all(0)
    if not is_filled.any() or not np.allclose(form.bias[:, ~is_filled], 0, atol=1e-6):
        return None
    return replace(form, allowed=form.allowed & ~is_filled, bias=None)


def likely_forms(
    core: Core, measured: AttentionForm | None, siblings: Sequence[AttentionForm], padding: Padding
) -> Iterator[AttentionForm]:
    """What the attention may have been meant to be, the likeliest first."""
    yield from siblings
    for form in siblings if core.stretch.parameters else ():
        # Sinks are learned, so each layer has its own.
        stored = (node.value for node in core.stretch.parameters)
        sinks = (x.double().cpu().numpy() for x in stored if len(x) == form.columns.heads)
        yield from (replace(form, sinks=x) for x in sinks if form.sinks is not None)
        if measured and measured.bias is not None and measured.bias.shape[1:] == form.allowed.shape:
            yield replace(form, bias=measured.bias)
    for form in [measured] if measured else ():
        yield from _under_each_mask(replace(form, bias=None, sinks=None, value_factor=1.0), padding)
    layouts = [measured.columns] if measured else []
    for columns in (*layouts, *_usual_layouts(core)):
        queries, keys = core.stretch.output.rows, core.rows_of(columns.key)
        allowed = measured.allowed if measured else np.ones((queries, keys), bool)
        rows = measured.judged_rows if measured else np.arange(queries)
        if allowed.shape != (queries, keys) or core.rows_of(columns.query) != queries:
            continue
        scales = [columns.d_k**-0.5, 1.0, columns.query.numel() ** -0.5]
        bases = _BASES if columns in layouts else _BASES[:1]
        rotations = [None, *_usual_rotations(columns.d_k, bases)]
        for rotation in rotations:
            for scale in dict.fromkeys(scales if rotation is None else scales[:1]):
                form = AttentionForm(columns, allowed, scale, rotation, judged_rows=rows)
                yield from _under_each_mask(form, padding)


def _under_each_mask(form: AttentionForm, padding: Padding) -> Iterator[AttentionForm]:
    queries, keys = form.allowed.shape
    real = ~padding.get(keys, np.zeros(keys, bool)) & np.ones((queries, 1), bool)
    masks = [form.allowed, real, *([real & causal_mask(keys, keys)] if queries == keys else [])]
    rows = np.flatnonzero(~padding.get(queries, np.zeros(queries, bool)))
    for mask in {mask.tobytes(): mask for mask in masks}.values():
        yield replace(form, allowed=mask, judged_rows=rows[mask[rows].any(1)])


def _usual_rotations(d_k: int, bases: Sequence[float]) -> Iterator[Rotation]:
    for pairs, base in product(("halves", "neighbours"), () if d_k % 2 else bases):
        yield Rotation(np.arange(d_k), pairs, rotary_frequencies(d_k, base))


def _usual_layouts(core: Core) -> Iterator[Columns]:
    """Three blocks of equal width, cut into as many heads as the stretch has on some axis."""
    width = core.stretch.output.width
    if core.shape[1] != 3 * width:
        return
    sizes = {n for node in core.stretch.nodes for n in node.view.shape[:-1]}
    blocks, output = torch.arange(3 * width).reshape(3, -1), torch.arange(width)
    counts = sorted((n for n in sizes if n and width % n == 0 and n < width), reverse=True)
    for order, heads in product(permutations(range(3)), counts):
        query, key, value = blocks[list(order)].reshape(3, heads, -1)
        yield Columns(query, key, value, output.reshape(heads, -1))
    for heads in counts:
        query, key, value = blocks.reshape(heads, 3, -1).unbind(1)
        yield Columns(query, key, value, output.reshape(heads, -1))


def scale_fault(form: AttentionForm, is_latent: bool, tolerance: float) -> tuple[str, ...]:
    """The catalogued mistake that gives its factor on the scores, if one does."""
    columns, d_k = form.columns, form.d_k
    rotated = 2 * len(form.rotation.frequencies) if is_latent and form.rotation else 0
    other_widths = columns.heads, form.allowed.shape[1], 64, 2 ** math.ceil(math.log2(d_k))
    known = [
        ("scale-missing", 1.0),
        *(("latent-scale-partial", n**-0.5) for n in (rotated, d_k - rotated) if 0 < n < d_k),
        ("scale-d-k", 1 / d_k),
        ("scale-d-model", columns.query.numel() ** -0.5),
        ("scale-multiplied", d_k**0.5),
        *(("scale-other-width", width**-0.5) for width in other_widths),
    ]
    return tuple(name for name, x in known if math.isclose(form.scale, x, rel_tol=tolerance))[:1]
