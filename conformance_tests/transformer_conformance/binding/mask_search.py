"""Which form of a mask hides what it is meant to hide."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from transformer_conformance.binding.bench import BATCH, LENGTH, Bench
from transformer_conformance.binding.call import Call, MaskUse
from transformer_conformance.binding.mask_forms import LENGTHS, PER_KEY, PER_QUERY, MaskForm
from transformer_conformance.records.dtypes import Array

_VISIBLE = np.array([[2, 1, 5, 2, 6, 3], [1, 4, 2, 6, 3, 4], [3, 2, 1, 3, 2, 5]])
"""How many keys each query of each sample sees. Lengths can state such a mask too."""
_REAL = np.array([[4], [2], [5]])

WORKS, WORKS_IF_SHARED, HAS_AN_EFFECT, CAN_BE_OPEN, RUNS = 5, 4, 3, 2, 1


@dataclass(frozen=True)
class Found:
    call: Call
    shape: str
    grade: int
    """Below `WORKS_IF_SHARED`, no form works, and the checks will say so."""


def find_form(
    bench: Bench,
    call: Call,
    names: Sequence[str],
    hides: str,
    keys_first: bool,
    pinned: MaskForm | None,
) -> Found | None:
    """The best form for the arguments `names`, given alike. None if the code runs with none.

    A form that has each sample's own mask wins over a plainer one even if it works only while the
    samples' masks are the same: that is a fault, which the plainer form would hide.
    """
    groups = [PER_KEY, PER_QUERY] if keys_first else [PER_QUERY, PER_KEY]
    unmasked = bench.run(call) if all(call.masks[name].optional for name in names) else None
    best = None
    for forms in [[pinned]] if pinned else groups:
        for form in forms:
            if best and best.grade == WORKS_IF_SHARED and not form.per_sample:
                return best
            uses = {name: replace(call.masks[name], form=form, hides=hides) for name in names}
            other = call.with_masks(uses)
            grade = _grade(bench, other, names, unmasked)
            # A form that does not work is told by its shape, which is the first to go through.
            plausible = (
                not best
                or best.grade == RUNS
                or grade >= WORKS_IF_SHARED
                or form.shape == best.shape
            )
            plausible &= grade >= WORKS_IF_SHARED or form.encoding != LENGTHS or "len" in names[0]
            if plausible and grade > (best.grade if best else 0):
                best = Found(other, form.shape, grade)
            if grade == WORKS:
                return best
        if best and best.grade == WORKS_IF_SHARED:
            break
    return best


def sample_mask(form: MaskForm) -> Array:
    counts = _VISIBLE if form.per_query else np.repeat(_REAL, LENGTH, axis=1)
    return np.arange(LENGTH) < counts[..., None]


def _grade(bench: Bench, call: Call, names: Sequence[str], unmasked: Array | None) -> int:
    use = call.masks[names[0]]
    assert use.form
    everything = dict.fromkeys(names, np.ones((BATCH, LENGTH, LENGTH), bool))
    open_ = bench.run(call, masks=everything)
    own = sample_mask(use.form)
    masked = None if open_ is None else bench.run(call, masks=dict.fromkeys(names, own))
    if open_ is None or masked is None:
        return 0
    if not np.isfinite(open_).all():
        return RUNS
    if unmasked is not None and not bench.same(unmasked, open_):
        # Some code is causal unless it is given a mask.
        causal = dict.fromkeys(names, np.tril(everything[names[0]]))
        if not (use.form.per_query and bench.same(unmasked, bench.run(call, masks=causal))):
            return RUNS
    if bench.same(open_, masked):
        return CAN_BE_OPEN
    for grade, mask in ((WORKS_IF_SHARED, np.repeat(own[:1], BATCH, 0)), (WORKS, own)):
        if not _hides_exactly(bench, call, use, everything, dict.fromkeys(names, mask)):
            return grade - 1
    return WORKS


def _hides_exactly(
    bench: Bench, call: Call, use: MaskUse, everything: dict[str, Array], masks: dict[str, Array]
) -> bool:
    assert use.form
    mask = next(iter(masks.values()))
    judged = np.ones_like(mask)
    if use.hides == "query":
        judged &= ~np.eye(LENGTH, dtype=bool)  # A position always reaches its own output.
        judged &= use.form.per_query or mask[:, 0, :, None]
    reach = bench.influence(call, use.hides, masks)
    if reach is None or (reach & ~mask & judged).any():
        return False
    free = bench.influence(call, use.hides, everything)
    if free is None or not (free & ~mask & judged).any():
        return False
    return bool(reach[free & mask & judged].mean() > 0.8)
