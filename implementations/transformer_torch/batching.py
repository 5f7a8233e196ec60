"""Batches of sentences of similar length, sized by tokens (section 5.1)."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from transformer_spec import PAD

Array = NDArray[Any]


def pad(ids: Array, starts: Array, lengths: Array) -> Array:
    """The sentences that start at those places in `ids`, as rows."""
    places = np.arange(lengths.max())
    rows = ids.take(starts[:, None] + places, mode="clip").astype(np.int64)
    return np.where(places < lengths[:, None], rows, PAD)


def group(lengths: Array, tokens: int, most: int | None = None) -> Iterator[slice]:
    """Cut rising `lengths` into runs of at most `tokens` with padding; a longer one goes alone."""
    start = 0
    while start < len(lengths):
        window = lengths[start : start + tokens // int(lengths[start])][:most]
        count = max(1, int((window * np.arange(1, len(window) + 1) <= tokens).sum()))
        yield slice(start, start + count)
        start += count
