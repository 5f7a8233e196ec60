"""One attention, described so that the reference can compute it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transformer_conformance.observing.tracing.stretch import Stretch
from transformer_conformance.records.dtypes import Array
from transformer_reference.substitution import Reference
from transformer_reference.variants import reference_for

Padding = Mapping[int, Array]
"""For each length in the example, the positions that it may mark as padding."""


class Core:
    """A stretch as a function of one matrix: its inputs side by side, padded to the longest."""

    def __init__(self, stretch: Stretch) -> None:
        self.stretch = stretch
        self.widths = [view.width for view in stretch.inputs]
        self.shape = max(view.rows for view in stretch.inputs), sum(self.widths)
        self.input_of = torch.arange(len(self.widths)).repeat_interleave(torch.tensor(self.widths))
        """For each column."""

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=torch.float64)

    def rows_of(self, columns: Tensor) -> int:
        return self.stretch.inputs[int(self.input_of[columns.flatten()[0]])].rows

    def __call__(self, x: Tensor, precise: bool = True) -> Tensor:
        blocks = zip(torch.split(x, self.widths, 1), self.stretch.inputs, strict=True)
        return self.stretch(*(block[: view.rows] for block, view in blocks), precise=precise)


@dataclass(frozen=True, eq=False)
class Columns:
    """Where each head's features lie. Each is (heads, width); heads may share keys and values."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    gate: Tensor | None = None

    @property
    def heads(self) -> int:
        return len(self.query)

    @property
    def d_k(self) -> int:
        return self.query.shape[1]

    @property
    def is_absorbed(self) -> bool:
        """Whether one latent is both the values and a part of the keys."""
        return bool(torch.isin(self.value, self.key).all())


@dataclass(frozen=True, eq=False)
class Rotation:
    order: Array
    """A head's features, the rotated ones first."""
    pairs: str
    frequencies: Array
    """Negative where a pair turns the other way, which only swaps the names of its two features."""
    gain: float = 1.0
    """On the scores of the rotated features, beside those of the others."""
    positions: Array | None = None
    sides: str = "qk"


@dataclass(frozen=True, eq=False)
class AttentionForm:
    columns: Columns
    allowed: Array
    scale: float
    rotation: Rotation | None = None
    bias: Array | None = None
    cap: float | None = None
    sinks: Array | None = None
    absorbed: int = 0
    """How much wider a query is for the product that absorbs the keys' matrix."""
    value_factor: float = 1.0
    limit: float = 0.0
    """The bound on the queries, keys and values, as in OLMo, or 0 for none."""
    rectified: str = ""
    """Which of q, k and v pass through a ReLU, as only a mistaken model's do."""
    judged_rows: Array = field(default_factory=lambda: np.arange(0))

    @property
    def d_k(self) -> int:
        """The width by whose root the scores are to be divided."""
        return self.columns.d_k - self.absorbed

    def reference(self, *form: Any) -> Reference:
        return reference_for({"rotary_pairs": self.rotation.pairs} if self.rotation else {}, form)

    def formula(self, ref: Reference, x: Any) -> Any:
        """The rows `judged_rows` of the output, with the columns in the order of the heads."""
        columns, (queries, keys) = self.columns, self.allowed.shape
        query = self._heads(ref, "q", x[:queries], columns.query)
        key = self._heads(ref, "k", x[:keys], columns.key)
        value = self._heads(ref, "v", x[:keys], columns.value)
        if self.bias is None and self.cap is None and self.sinks is None:
            factor = self.scale * math.sqrt(columns.d_k)
            each = ref.attention(query * factor, key, value, self.allowed)
        else:
            mask = self.allowed if self.bias is None else np.where(self.allowed, self.bias, -np.inf)
            options = {"scale": self.scale, "softcap": self.cap, "sinks": self.sinks}
            each = ref.kernel_attention(query, key, value, mask, **options)
        if columns.gate is not None:
            each = ref.gate_output(each, self._heads(ref, "gate", x[:queries], columns.gate))
        each = each if self.value_factor == 1 else each * self.value_factor
        return ref.concatenate_heads(each)[0][self.judged_rows]

    def _heads(self, ref: Reference, role: str, x: Any, columns: Tensor) -> Any:
        distinct, owners = (
            part.numpy() for part in torch.unique(columns, dim=0, return_inverse=True)
        )
        x = x[:, distinct.flatten()].reshape(1, x.shape[0], -1)
        heads = ref.split_heads(ref.relu(x) if role in self.rectified else x, len(distinct))
        if (rotation := self.rotation) and role in ("q", "k"):
            heads = heads[..., rotation.order]
            if role in rotation.sides:
                positions = rotation.positions
                positions = np.arange(x.shape[1]) if positions is None else positions
                heads = ref.rotate(heads, positions, rotation.frequencies)
            if role == "q" and rotation.gain != 1:
                is_rotated = np.arange(len(rotation.order)) < 2 * len(rotation.frequencies)
                heads = heads * np.where(is_rotated, rotation.gain, 1.0)
        return heads[:, owners]
