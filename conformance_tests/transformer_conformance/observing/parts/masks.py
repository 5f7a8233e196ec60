"""Judging which keys each attention sees, beside the other attentions of its stack."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.attention import Attention
from transformer_conformance.observing.parts.attention_form import Padding
from transformer_conformance.observing.tracing.graph import Graph, ancestors
from transformer_conformance.observing.tracing.taps import is_mask
from transformer_conformance.records.dtypes import Array
from transformer_reference.modern import distances


@dataclass(frozen=True)
class Sight:
    """What a self-attention sees of the positions that are not padding."""

    kind: str
    """causal; prefix, if blocks of it see ahead; bidirectional; or given, by the caller's mask."""
    window: int = 0
    is_sparse: bool = False

    def __str__(self) -> str:
        window = f" within {self.window}" if self.window else " in part" if self.is_sparse else ""
        return {"given": "masked by the caller", "prefix": "causal between blocks"}.get(
            self.kind, self.kind + window
        )


def judge_sight(attention: Attention, padding: Padding, ledger: Ledger) -> Sight:
    allowed, place = attention.form.allowed, attention.place
    marked = padding.get(len(allowed), np.zeros(len(allowed), bool))
    if marked.any() and allowed[~marked][:, marked].all() and not allowed[:, ~marked].any():
        ledger.breaks("MSK-2", "each query sees the padding alone", place, "mask-inverted")
        return Sight("given")
    real = ~_possible_padding(attention, padding)
    if ledger.has_several_samples:
        real[_first_sample(allowed) :] = False
    seen, distance = (x[real][:, real] for x in (allowed, distances(*allowed.shape)))

    def is_exactly(pattern: Array) -> bool:
        return len(seen) > 2 and np.array_equal(seen, pattern)

    if is_exactly(distance >= -1) or is_exactly(distance > 0):
        what = "the next position" if seen[0, 0] else "only earlier positions, and not its own"
        ledger.breaks("MSK-4", f"each query sees {what}", place, "causal-off-by-one")
        return Sight("causal")
    if is_exactly(distance <= 0) or is_exactly(distance < 0) or is_exactly(_only_ahead(distance)):
        fault = "causal-reversed" if seen[0, 0] else "mask-inverted"
        ledger.breaks("MSK-4", "each query sees the later positions alone", place, fault)
        return Sight("causal")
    if not seen[distance < 0].any():
        ledger.holds("MSK-1")
        window = int(distance[seen].max(initial=0)) + 1
        is_window = np.array_equal(seen, (distance >= 0) & (distance < window))
        if is_window and not seen[distance >= 0].all():
            ledger.holds("KER-4")
            ledger.chooses("attention_window", float(window))
            return Sight("causal", window)
        if not (is_window or _is_in_chunks(seen) or _depends_on_arguments(attention)):
            query, key = np.argwhere(~seen & (distance >= 0))[0]
            message = f"the mask is of no named form: position {query} does not see position {key}"
            ledger.differs("MSK-1", message, place, choice=("attention_mask", "other"))
        return Sight("causal", is_sparse=not is_window)
    if np.array_equal(seen, seen.T):
        return Sight("bidirectional", is_sparse=not seen.all())
    reach = seen.sum(1)
    if is_exactly(np.arange(len(seen)) < reach[:, None]) and (reach[reach - 1] == reach).all():
        return Sight("prefix")
    if _is_given(attention):
        return Sight("given")
    query, key = np.argwhere(seen & (distance < 0))[0]
    message = f"position {query} sees the later position {key}"
    if seen[distance >= 0].all() and seen[distance < 0].mean() < 0.25:
        ledger.breaks("MSK-4", f"the mask is causal but for a leak: {message}", place)
        return Sight("causal")
    message = f"the mask is of no named form: {message}"
    ledger.differs("MSK-1", message, place, choice=("attention_mask", "other"))
    return Sight("given")


def judge_stack_masks(sights: dict[Attention, Sight], must_be_causal: str, ledger: Ledger) -> None:
    """`must_be_causal` is the evidence that the stack is meant to be causal, if there is any."""
    causal = [attention for attention, sight in sights.items() if sight.kind == "causal"]
    others = [attention for attention, sight in sights.items() if sight.kind == "bidirectional"]
    if causal and len(causal) < len(others) and not must_be_causal:
        for attention in causal:
            message = "this attention is causal, and most in its stack are not"
            ledger.differs("MSK-1", message, attention.place, choice=("layers", "mixed"))
    elif reason := must_be_causal or (causal and "other layers of its stack are causal"):
        for attention in others:
            message = f"each query sees the later positions, although {reason}"
            ledger.breaks("MSK-4", message, attention.place, "causality-missing")


def judge_padding(readers: Sequence[Attention], padding: Padding, ledger: Ledger) -> bool:
    """All the attentions that read one sequence hide the same keys. Gives whether any does."""
    by_length = defaultdict(list)
    for attention in readers:
        by_length[attention.form.allowed.shape[1]].append(attention)
    hides = [_judge_padding(alike, padding, ledger) for alike in by_length.values()]
    return any(hides)


def _judge_padding(readers: Sequence[Attention], padding: Padding, ledger: Ledger) -> bool:
    length = readers[0].form.allowed.shape[1]
    marked = padding.get(length, np.zeros(length, bool))
    hidden = {attention: _unseen(attention) & marked for attention in readers}
    known = np.any([x for a, x in hidden.items() if _shows(a, marked)] or [marked & False], axis=0)
    for attention, own in hidden.items():
        if _masks_queries(attention, padding):
            message = "real queries see the padding, and padded queries are masked"
            ledger.breaks("MSK-2", message, attention.place, "padding-on-query-axis")
        elif (known & ~own).any():
            message = "this attention sees padding that others hide"
            ledger.breaks("MSK-2", message, attention.place, "padding-unmasked")
        elif known.any():
            ledger.holds("MSK-2")
    return bool(known.any())


def _first_sample(allowed: Array) -> int:
    """Its length. A model that takes only its example's batch has the samples one after another."""
    length = len(allowed)
    for size in (n for n in range(3, length) if length % n == 0):
        apart = np.kron(np.eye(length // size, dtype=bool), allowed[:size, :size])
        if np.array_equal(allowed, apart):
            return size
    return length


def _is_in_chunks(seen: Array) -> bool:
    """Whether each query sees all from the start of its own chunk up to itself."""
    starts, positions = seen.argmax(1), np.arange(len(seen))
    is_full = np.array_equal(seen.sum(1), positions - starts + 1)
    return is_full and np.array_equal(starts[starts], starts)


def _depends_on_arguments(attention: Attention) -> bool:
    return any(x.argument or x.is_routed for x in attention.core.stretch.sources)


def _only_ahead(distance: Array) -> Array:
    """An inverted mask with a finite fill: the last query, which sees no key, weighs all alike."""
    pattern: Array = (distance < 0) | ~(distance < 0).any(1, keepdims=True)
    return pattern


def _unseen(attention: Attention) -> Array:
    return np.asarray(~attention.form.allowed[attention.form.judged_rows].any(0))


def _shows(attention: Attention, marked: Array) -> bool:
    """A causal attention hides padding on the right whether it means to or not."""
    allowed, rows = attention.form.allowed, attention.form.judged_rows
    is_causal = len(set(allowed.shape)) == 1 and not np.triu(allowed, 1)[rows].any()
    return not is_causal or bool(marked[: rows.max()].any())


def _masks_queries(attention: Attention, padding: Padding) -> bool:
    allowed = attention.form.allowed
    marked = padding.get(len(allowed), np.zeros(len(allowed), bool))
    is_square = len(set(allowed.shape)) == 1
    sees_padding = is_square and bool(allowed[~marked][:, marked].any())
    return sees_padding and _ignores_scores(attention, marked)


def _ignores_scores(attention: Attention, rows: Array) -> bool:
    """A query that is masked throughout gives nothing, or the mean of the values."""
    core, columns = attention.core, attention.form.columns
    x = torch.randn(core.shape, dtype=torch.float64)
    before = core(x).nan_to_num()
    x[:, columns.query] *= 2
    is_unmoved = (core(x).nan_to_num() == before).all(1).numpy()
    return bool(is_unmoved[rows].all() and not is_unmoved[~rows].all())


def _possible_padding(attention: Attention, padding: Padding) -> Array:
    """What the example marks, and keys that nothing sees: at either end, or by an argument."""
    allowed = attention.form.allowed
    marked = padding.get(len(allowed), np.zeros(len(allowed), bool))
    if allowed.diagonal().any():
        unseen = _unseen(attention)
        if _depends_on_arguments(attention):
            return marked | unseen
        marked = marked | np.minimum.accumulate(unseen) | np.minimum.accumulate(unseen[::-1])[::-1]
    return marked


def _is_given(attention: Attention) -> bool:
    size = attention.form.allowed.size
    return any(x.argument and len(x.value) >= size for x in attention.core.stretch.sources)


def judge_dropped_masks(graph: Graph, attentions: Iterable[Attention], ledger: Ledger) -> None:
    """Scores were masked, the result went nowhere, and the attention hides nothing."""
    used = ancestors(view.node for view in graph.results if view)
    dropped = [node for node in graph.nodes if node.is_live and node not in used]
    for attention in (x for x in attentions if x.form.allowed.all()):
        inside = set(attention.core.stretch.nodes)
        for node in (node for node in dropped if not inside.isdisjoint(node.live_operands)):
            masks = (x.value for x in node.operands if not x.is_live and is_mask(x.value))
            if any(len(torch.unique(mask)) == 2 for mask in masks):
                message = "the scores are masked, and the result is dropped"
                ledger.breaks("MSK-2", message, node.place, "mask-ignored")
