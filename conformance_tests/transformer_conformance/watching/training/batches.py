"""A training batch as the model got it: its tokens, labels and padding."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.padding import Padding, find_padding
from transformer_conformance.watching.recording.passes import (
    Entry,
    Product,
    matching_rows,
    token_entry,
)

NONE = -1
"""In place of a label or a row."""
_SHIFTS = (1, 0, 2, -1, 3)
_FEWEST_LABELS = 4


@dataclass(frozen=True)
class Tokens:
    """The ids of one lookup, seen as (batch, length)."""

    entry: Entry
    is_time_first: bool

    def arranged(self, like_ids: Tensor) -> Tensor:
        table = like_ids.cpu().reshape(-1, like_ids.shape[-1])
        return table.T if self.is_time_first else table

    @cached_property
    def ids(self) -> Tensor:
        assert self.entry.ids is not None
        return self.arranged(self.entry.ids)

    @cached_property
    def companions(self) -> list[Tensor]:
        return [self.arranged(companion) for companion in self.entry.companions]

    @cached_property
    def padding(self) -> Padding | None:
        return find_padding(self.ids, self.companions, len(self.entry.table))


@dataclass(frozen=True)
class Batch:
    """Each tensor is (batch, length)."""

    tokens: Tokens
    states: Tensor
    """What the head reads."""
    rows: Tensor
    """The row of `states` that belongs to each position."""
    labels: Tensor
    shift: int | None = None
    """How many places ahead in the input each label stands, if the labels are the input."""
    is_pooled: bool = False
    """Whether a whole sample has one row, as in classification."""
    is_axis_certain: bool = True

    @property
    def is_real(self) -> Tensor:
        padding = self.tokens.padding
        return ~padding.runs if padding else torch.ones_like(self.labels, dtype=torch.bool)

    def agreement(self, shift: int) -> float:
        """The share of the labels that stand `shift` places ahead in the input."""
        ahead = shifted(self.tokens.ids, shift)
        counted = (self.labels != NONE) & (ahead != NONE) & self.is_real
        if counted.sum() < _FEWEST_LABELS:
            return 0
        return float((self.labels == ahead)[counted].float().mean())


def shifted(table: Tensor, shift: int) -> Tensor:
    """At each position, what stands `shift` places ahead."""
    index = torch.arange(table.shape[1]) + shift
    inside = (index >= 0) & (index < table.shape[1])
    return torch.where(inside, table[:, index.clamp(0, table.shape[1] - 1)].long(), NONE)


def arrange(head: Product, labels: Tensor) -> Batch | None:
    """`labels` has one item for each row of the head. None if the axis of time is not certain."""
    lookups = [e for e in head.lookups if e.ids is not None and e.ids.ndim in (1, 2)]
    if not lookups:
        return None
    main = token_entry(lookups, head.output.shape[-1])
    options = [
        batch
        for entry in (main, *(e for e in reversed(lookups) if e is not main))
        if entry is main or not entry.holds_positions
        for batch in _arrangements(head, labels, entry)
    ]
    related = [batch for batch in map(_with_shift, options) if batch.shift is not None]
    if related:
        return min(related, key=lambda batch: batch.shift != 1)
    options = [batch for batch in options if batch.tokens.entry is main]
    if len({batch.tokens.is_time_first for batch in options}) > 1:
        options = [
            replace(batch, is_axis_certain=not _has_runs_across(batch.tokens.padding))
            for batch in options
            if batch.tokens.padding and not batch.tokens.padding.runs.all(1).any()
        ]
        options = [b for b in options if b.is_axis_certain or not b.tokens.is_time_first]
    return options[0] if options else None


def _has_runs_across(padding: Padding) -> bool:
    """In a batch that is sorted by length, padding fills the ends of the columns too."""
    steps = padding.runs.int().diff(dim=0)
    return bool((steps >= 0).all() or (steps <= 0).all())


def _arrangements(head: Product, labels: Tensor, entry: Entry) -> list[Batch]:
    """Each way in which the head's rows may belong to the entry's positions."""
    assert entry.ids is not None
    shape, states = entry.ids.shape, head.operand
    leading, rows = states.shape[:-1], torch.arange(len(labels))
    if leading.numel() != len(labels):
        return []
    views = [Tokens(entry, False), Tokens(entry, True)][: len(shape)]
    if len(labels) == shape.numel():
        maps = [] if leading == shape[::-1] != shape else [rows.view(shape)]
        maps += [rows.view(leading).T] if len(shape) == 2 and leading == shape[::-1] else []
    else:
        found = torch.full((shape.numel(),), NONE)
        if shape in head.states:
            positions = matching_rows(states, head.states[shape])
            found[positions[positions != NONE]] = rows[positions != NONE]
        is_read = found.view(shape) != NONE
        pooled = [view for view in views if len(view.ids) == len(labels) in leading]
        if pooled := [view for view in pooled if view.arranged(is_read).sum(1).max() <= 1]:
            # The number of masked tokens may happen to equal the length.
            is_certain = not pooled[0].is_time_first or bool(is_read.any())
            spread = [rows[:, None].expand_as(view.ids) for view in pooled]
            return [
                Batch(view, states, own, labels[own], is_pooled=True, is_axis_certain=is_certain)
                for view, own in zip(pooled, spread, strict=True)
            ]
        maps = [found.view(shape)] if is_read.any() else []
    pairs = [(view, view.arranged(own)) for own in maps for view in views]
    return [
        Batch(view, states, own, torch.where(own == NONE, NONE, labels[own])) for view, own in pairs
    ]


def _with_shift(batch: Batch) -> Batch:
    if batch.is_pooled:
        return batch
    agreements = {shift: batch.agreement(shift) for shift in _SHIFTS}
    best = max(_SHIFTS, key=agreements.__getitem__)
    # A masked-language model leaves most tokens unchanged, and word dropout changes a few.
    least = {0: 0.995, 1: 0.7}.get(best, 0.9)
    lead = agreements[best] - sorted(agreements.values())[1]
    is_clear = agreements[best] >= least and lead > 0.2
    return replace(batch, shift=best) if is_clear else batch


def judge_labels(ledger: Ledger, batch: Batch, has_next_token_head: bool, at: str) -> None:
    """A label that is the position's own input is judged with what the position sees."""
    samples, length = batch.tokens.ids.shape
    ledger.state("batches", "shape", f"{samples} samples of {length} tokens")
    if batch.shift == 1:
        ledger.holds("BATCH-1")
        ledger.state("batches", "labels", "the next token")
    elif batch.shift and not has_next_token_head:
        place = f"{abs(batch.shift)} {'after' if batch.shift > 0 else 'before'}"
        fault = "labels-shifted-twice" if batch.shift > 0 else "labels-shifted-back"
        ledger.fails("BATCH-1", fault, f"each label is the token {place} its position", at)
    elif batch.shift is None:
        ledger.skip("the labels are not the input's own tokens", "BATCH-1", "BATCH-2", "BATCH-6")
    if padding := batch.tokens.padding:
        side = "left" if padding.is_left else "right"
        ledger.state("batches", "padding", f"id {padding.token}, on the {side}")
        if not batch.is_pooled and (batch.labels != NONE).any():
            _judge_padded_labels(ledger, batch, padding, at)


def transposed_labels(head: Product, labels: Tensor) -> bool:
    """Whether the labels were flattened along one axis, and the logits along the other."""
    for entry in head.lookups:
        if entry.ids is not None and entry.ids.ndim == 2 and entry.ids.numel() == len(labels):
            ids = entry.ids.cpu()
            for ahead in (shifted(ids, 1).T, shifted(ids.T, 1)):
                same = (ahead.flatten() == labels) & (labels != NONE)
                if min(ids.shape) > 1 and same.sum() >= max(8, 0.7 * int((labels != NONE).sum())):
                    return True
    return False


def _judge_padded_labels(ledger: Ledger, batch: Batch, padding: Padding, at: str) -> None:
    if batch.shift == 1:
        # The first of a run may be an end token. It is right to predict it, and nothing after it.
        followed = shifted(padding.certain, 1) == 1
        trained = followed & (batch.labels == padding.token)
    else:
        trained = padding.certain & (batch.labels != NONE)
    if trained.any():
        message = f"{int(trained.sum())} padded positions of one batch have a label and a weight"
        ledger.fails("BATCH-5", "padding-trained", message, at)
    elif padding.certain.any():
        ledger.holds("BATCH-5")
