"""Reading a table of rotary positions in any of its forms, and turning an array by it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from transformer_conformance.libraries.base import Library
from transformer_conformance.records.dtypes import DTYPES, Array

FORMS = ("cosines and sines", "sines and cosines", "complex numbers", "angles", "frequencies")


@dataclass(frozen=True)
class Table:
    """Each is (positions, columns). A pair has one column, or one for each of its features."""

    cosines: Array
    sines: Array

    @classmethod
    def read(cls, library: Library, arrays: Sequence[Any], form: str, length: int) -> "Table":
        """Raises ValueError unless the arrays have such a form, with `length` rows or more."""
        is_complex = "complex" in library.dtype_name(arrays[0])
        if is_complex != (form == "complex numbers"):
            raise ValueError(f"it does not give {form}")
        arrays = [arrays[0].real, arrays[0].imag] if is_complex else arrays
        values = [np.squeeze(library.numpy(x)) for x in arrays]
        if form in ("angles", "frequencies"):
            (angles,) = values
            if form == "frequencies":
                angles = np.arange(length)[:, None] * np.atleast_1d(angles)[None]
            values = [np.cos(angles), np.sin(angles)]
        elif len(values) == 1 and values[0].ndim == 3:
            values = list(values[0] if len(values[0]) == 2 else np.moveaxis(values[0], -1, 0))
        cosines, sines = values[::-1] if form == "sines and cosines" else values
        if cosines.ndim != 2 or cosines.shape != sines.shape or len(cosines) < length:
            raise ValueError(f"it gives {cosines.shape} for {length} positions")
        return cls(cosines, sines)

    @property
    def layout(self) -> str:
        """Which columns belong to one pair, if each pair has two."""
        half, row = self.sines.shape[1] // 2, self.sines[1]
        if np.array_equal(row[:half], row[half:]):
            return "halves"
        return "neighbours" if np.array_equal(row[::2], row[1::2]) else ""

    def is_rotary(self, d_k: int) -> bool:
        """Each pair turns at its own steady rate: the first by up to 1, the last far less."""
        angles = np.arctan2(self.sines, self.cosines)
        rates, radii = self._of_pairs(angles[1]), np.hypot(self.sines, self.cosines)
        return bool(
            1 < len(rates) <= d_k // 2
            and np.allclose(radii, radii[0, 0], 1e-3)
            and np.allclose(angles[:3], np.arange(3)[:, None] * angles[1], atol=1e-4)
            and np.all(np.diff(rates) < 0)
            and 1 / 64 <= rates[0] < 1.001
            and 0 < rates[-1] < rates[0] / 10
        )

    def turn(self, library: Library, x: Any, offset: int) -> Any:
        rows, d_k = slice(offset, offset + x.shape[-2]), x.shape[-1]
        cosines, sines = (self._of_pairs(part[rows]) for part in (self.cosines, self.sines))
        pairs = np.arange(cosines.shape[1])
        is_halves = self.layout == "halves"
        first, second = (pairs, pairs + len(pairs)) if is_halves else (2 * pairs, 2 * pairs + 1)
        straight, across = np.ones((len(cosines), d_k)), np.zeros((len(cosines), d_k))
        straight[:, first] = straight[:, second] = cosines
        across[:, first], across[:, second] = -sines, sines
        partner = np.arange(d_k)
        partner[first], partner[second] = second, first
        native = DTYPES[library.dtype_name(x)]
        straight, across = (library.array(part, native) for part in (straight, across))
        return x * straight + x[..., partner.tolist()] * across

    def _of_pairs(self, columns: Array) -> Array:
        halves, neighbours = slice(columns.shape[-1] // 2), slice(None, None, 2)
        return columns[
            ..., {"halves": halves, "neighbours": neighbours, "": slice(None)}[self.layout]
        ]
