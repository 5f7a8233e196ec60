"""The ways in which code encodes and shapes a mask."""

import re
from dataclasses import dataclass

import numpy as np

from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Uninformative
from transformer_spec import InputError

ADDED, LENGTHS = "added to the scores", "lengths"
ENCODINGS = ("true attends", "true hides", ADDED, "1 attends", "1 hides")

_PER_QUERY = (
    "batch, queries, keys",
    "batch, 1, queries, keys",
    "batch, heads, queries, keys",
    "batch*heads, queries, keys",
    "heads*batch, queries, keys",
    "queries, keys, batch",
    "1, queries, keys",
    "queries, keys",
)
_PER_KEY = ("batch, 1, keys", "batch, 1, 1, keys", "batch, keys", "1, keys, batch", "keys, batch")
_AXES = ("batch", "heads", "queries", "keys")


@dataclass(frozen=True)
class MaskForm:
    encoding: str
    shape: str

    def __str__(self) -> str:
        return f"{self.encoding} ({self.shape})"

    @classmethod
    def parse(cls, text: str) -> "MaskForm":
        known = {str(form): form for form in (*PER_QUERY, *PER_KEY)}
        if text not in known:
            raise InputError(
                f"a mask is pinned as 'ENCODING (SHAPE)', not {text!r}; the encodings are "
                f"{', '.join([*ENCODINGS, LENGTHS])}; the shapes, "
                f"{'; '.join(_PER_QUERY + _PER_KEY)}"
            )
        return known[text]

    @property
    def per_query(self) -> bool:
        return "queries" in self.shape

    @property
    def per_sample(self) -> bool:
        return "batch" in self.shape

    def encode(self, mask: Array, heads: int) -> Array:
        """`mask` is (batch, queries, keys): true to attend, or a float mask."""
        if self.encoding == LENGTHS:
            lengths: Array = mask.sum(-1)
            if (mask != (np.arange(mask.shape[-1]) < lengths[..., None])).any():
                raise Uninformative("lengths can hide only the last keys")
            return lengths if self.per_query else lengths[:, 0]
        values = self._arranged(mask, heads)
        if self.encoding == ADDED:
            return np.where(values, 0.0, -np.inf) if values.dtype == bool else values
        values = ~values if self.encoding.endswith("hides") else values
        return values.astype(float) if self.encoding.startswith("1") else values

    def _arranged(self, mask: Array, heads: int) -> Array:
        full = np.repeat(mask[:, None], heads, axis=1)
        sizes = {"1": 1, **dict(zip(_AXES, full.shape, strict=True))}
        order = [_AXES.index(axis) for axis in re.findall("[a-z]+", self.shape)]
        rest = [place for place in range(4) if place not in order]
        shape = [np.prod([sizes[a] for a in axis.split("*")]) for axis in self.shape.split(", ")]
        arranged: Array = full.transpose(*rest, *order)[(0,) * len(rest)]
        return arranged.reshape(shape)


PER_QUERY = [MaskForm(encoding, shape) for shape in _PER_QUERY for encoding in ENCODINGS]
PER_QUERY.append(MaskForm(LENGTHS, "batch, queries"))
PER_KEY = [MaskForm(encoding, shape) for shape in (*_PER_KEY, "keys") for encoding in ENCODINGS]
PER_KEY.append(MaskForm(LENGTHS, "batch"))

BLANKS = [
    MaskForm(encoding, shape)
    for encoding in ("true attends", "true hides", "1 attends", ADDED)
    for shape in (*_PER_QUERY[:3], _PER_QUERY[3], *_PER_QUERY[5::2], "batch, keys")
]
"""Enough forms to get a first call through code that refuses None."""
BLANKS.insert(1, MaskForm(LENGTHS, "batch"))
QUERY_FACTOR = MaskForm("1 attends", "batch, queries, 1")
"""Some code multiplies its output by this, to zero the padded positions."""
