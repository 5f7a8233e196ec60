"""Naming what an attention adds to its scores: ALiBi, or a learned bias."""

from collections.abc import Iterator

import numpy as np

from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.attention_form import AttentionForm
from transformer_conformance.observing.tracing.stretch import Stretch
from transformer_conformance.records.dtypes import Array
from transformer_reference.modern import distances
from transformer_reference.positions import causal_buckets, two_sided_buckets
from transformer_spec.variants import VARIANTS


def judge_bias(form: AttentionForm, stretch: Stretch, tolerance: float, ledger: Ledger) -> str:
    """The kind of bias in a few words, or nothing if there is none."""
    if form.bias is None:
        return ""
    seen = np.zeros_like(form.allowed)
    seen[form.judged_rows] = form.allowed[form.judged_rows]
    bias, distance = form.bias[:, seen], distances(*seen.shape)[seen]
    room = tolerance * np.abs(bias).max()
    if stretch.parameters:
        return _learned(bias, distance, room, stretch, ledger)
    if any(node.argument and node.is_real for node in stretch.sources):
        ledger.holds("MSK-6")
        return "the caller's bias"

    slopes = -(bias @ np.abs(distance)) / (distance @ distance)
    if np.abs(bias + slopes[:, None] * np.abs(distance)).max() <= room:
        if (slopes < 0).any() or (len(slopes) > 1 and (np.diff(slopes) > 0).all()):
            message = f"ALiBi's slopes are {_shown(slopes)}"
            ledger.breaks("KER-3", message, stretch.place, "alibi-reversed")
        else:
            ledger.holds("KER-3")
        ledger.chooses("score_bias", "alibi")
        return f"ALiBi (slopes {slopes.max():.3g} to {slopes.min():.3g})"
    ahead = bias[:, distance < 0]
    if ahead.size and np.ptp(ahead) <= room and np.abs(bias[:, distance >= 0]).max() <= room:
        message = f"the scores of later keys are moved by {ahead.mean():.4g}, and not hidden"
        fault = "mask-fill-finite" if ahead.mean() < -1 else "float-mask-mishandled"
        ledger.breaks("MSK-4", message, stretch.place, fault)
        return ""
    message = f"a bias of no named form is added to the scores, up to {np.abs(bias).max():.4g}"
    ledger.differs("MHA-1", message, stretch.place, choice=("score_bias", "other"))
    return "a bias on the scores"


def _learned(bias: Array, distance: Array, room: float, stretch: Stretch, ledger: Ledger) -> str:
    steps, first, which = np.unique(distance, return_index=True, return_inverse=True)
    table = bias[:, first]
    if np.abs(bias - table[:, which]).max() > room:
        ledger.chooses("score_bias", "learned")
        return "a learned bias"
    ledger.chooses("score_bias", "relative")
    shares = np.abs(table[:, :, None] - table[:, None]).max(0) <= 1e-9
    for kind, reach, buckets in _bucketings(steps, stretch):
        if np.array_equal(shares, buckets[:, None] == buckets):
            ledger.holds("REL-1")
            ledger.chooses("bias_buckets", kind)
            ledger.chooses("bias_reach", reach)
            return "T5's relative bias"
    if steps.min() < 0 and np.array_equal(steps, -steps[::-1]) and shares[::-1].diagonal().all():
        message = "earlier and later keys at one distance get the same relative bias"
        choice = "score_bias", "other"
        ledger.differs("REL-1", message, stretch.place, "bias-mirrored", choice=choice)
        return "a learned bias for each distance"
    # With a row for each distance, only the farthest distances share one.
    inner = ~shares[0] & ~shares[-1]
    if shares[inner][:, inner].sum() > inner.sum():
        message = "distances share the relative bias, but not in T5's buckets"
        ledger.differs("REL-1", message, stretch.place, choice=("score_bias", "other"))
    return "a learned bias for each distance"


def _bucketings(steps: Array, stretch: Stretch) -> Iterator[tuple[str, str, Array]]:
    counts = {size for node in stretch.parameters for size in node.view.shape if size >= 4}
    forms = {"two_sided": two_sided_buckets} if steps.min() < 0 else {"causal": causal_buckets}
    for kind, buckets in forms.items():
        for reach in VARIANTS["bias_reach"].values:
            yield from (
                (kind, reach, buckets(steps, n, int(reach))) for n in counts if n < 2 * int(reach)
            )


def _shown(numbers: Array) -> str:
    return ", ".join(f"{number:.3g}" for number in numbers[:8])
