"""Padding, told by its values: one token that fills the ends of rows and is rare elsewhere."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_ODDS = math.log(1e5)
"""Runs count as padding if random tokens would give them less often than once in 100,000 times."""


@dataclass(frozen=True)
class Padding:
    """Each tensor is (batch, length)."""

    token: int
    is_left: bool
    runs: Tensor
    masked: Tensor | None
    """The part of the runs that a mask beside the ids marks, if there is such a mask."""

    @property
    def certain(self) -> Tensor:
        """The one next to the text may be a start or end token that has the same id."""
        return _without_innermost(self.runs, self.is_left)


def find_padding(ids: Tensor, companions: Sequence[Tensor], vocabulary: int) -> Padding | None:
    """`ids` and each of its `companions` are (batch, length)."""
    found = [
        padding
        for is_left in (False, True)
        for token in set(ids[:, 0 if is_left else -1].tolist())
        if (padding := _as_padding(ids, companions, vocabulary, token, is_left))
    ]
    return max(found, key=lambda p: (p.masked is not None, int(p.runs.sum())), default=None)


def _as_padding(
    ids: Tensor, companions: Sequence[Tensor], vocabulary: int, token: int, is_left: bool
) -> Padding | None:
    runs = _runs(ids == token, is_left)
    certain, distinct = _without_innermost(runs, is_left), len(torch.unique(ids))
    if distinct < 4:
        return None
    masks = [x for x in companions if ((x == 0) | (x == 1)).all()]
    for marked in (marks for mask in masks for marks in (mask == 0, mask == 1)):
        counts = marked.sum(1)
        is_uneven = counts.min() < counts.max() or counts.max() > 1
        if is_uneven and (marked <= runs).all() and (certain <= marked).all():
            return Padding(token, is_left, runs, marked)
    elsewhere = (ids == token) & ~runs & ~_runs(ids == token, not is_left)
    is_rare = elsewhere.sum() <= certain.sum() / 4
    is_never_doubled = not (elsewhere[:, 1:] & elsewhere[:, :-1]).any()
    # One row alone may end in a rule of dashes. Then it counts only with an id at the table's edge.
    is_backed = certain.any(1).sum() > 1 or token < 4 or token == vocabulary - 1
    is_unlikely = certain.sum() * math.log(distinct) > _ODDS
    is_unlikely |= token < 2 and certain.any() and not elsewhere.any()  # The usual ids need less.
    if is_rare and is_never_doubled and is_backed and is_unlikely:
        return Padding(token, is_left, runs, None)
    return None


def _runs(matches: Tensor, is_left: bool) -> Tensor:
    return matches.cummin(1).values if is_left else matches.flip(1).cummin(1).values.flip(1)


def _without_innermost(runs: Tensor, is_left: bool) -> Tensor:
    edge = torch.zeros_like(runs[:, :1])
    return torch.cat([runs[:, 1:], edge] if is_left else [edge, runs[:, :-1]], 1)
