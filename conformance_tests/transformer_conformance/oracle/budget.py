"""Each element's tolerance, derived from how far rounding moves the reference itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from transformer_conformance.oracle.noise import Arithmetic
from transformer_conformance.records.dtypes import Array

Arrays = Mapping[str, Array]

OUTPUT_UNITS, GRADIENT_UNITS = 16, 64
_RUNS, _SECOND_LOOK_ABOVE, _SECOND_LOOK_RUNS = 8, 6, 64


def describe_element(index: tuple[int, ...], got: float, expected: float) -> str:
    values = f"got {got:.7g}, expected {expected:.7g}"
    return f"at {list(index)} {values}" if index else values


@dataclass(frozen=True)
class Difference:
    """The element that is furthest off, in units."""

    units: float
    name: str
    index: tuple[int, ...]
    got: float
    expected: float
    everywhere: Array
    """The units of every element of that array."""

    def __str__(self) -> str:
        return describe_element(self.index, self.got, self.expected)


class Budget:
    """`noisy` computes the arrays of `exact` under `arithmetic`, with its runs as a first axis."""

    def __init__(
        self, exact: Arrays, noisy: Callable[[], Arrays], arithmetic: Arithmetic, allowed: int
    ) -> None:
        self.exact, self.allowed, self.arithmetic = exact, allowed, arithmetic
        self._noisy = noisy
        self._units = {name: np.zeros(x.shape) for name, x in exact.items()}
        self._runs = 0

    def worst(self, got: Arrays, expected: Arrays | None = None) -> Difference:
        """Compare with the reference or, for a law, with another result of the implementation."""
        expected = self.exact if expected is None else expected
        self._widen(_RUNS)
        difference = self._worst(got, expected)
        if _SECOND_LOOK_ABOVE < difference.units < np.inf:
            self._widen(_SECOND_LOOK_RUNS)
            difference = self._worst(got, expected)
        return difference

    def rejects(self, got: Arrays) -> bool:
        """Whether `got` is outside the budget, by a quick estimate from a few noisy runs."""
        self._widen(_RUNS)
        return self._worst(got, self.exact).units > self.allowed

    def tolerance(self, name: str) -> Array:
        """How far each element may be off, by the estimate from the most noisy runs."""
        self._widen(_RUNS)
        self._widen(_SECOND_LOOK_RUNS)
        return self.allowed * self._units[name]

    def _widen(self, runs: int) -> None:
        if runs <= self._runs:
            return
        self._runs = self.arithmetic.runs = runs
        samples = self._noisy()
        for name, exact in self.exact.items():
            variance = ((samples[name] - exact) ** 2).reshape(-1, *exact.shape).mean(axis=0)
            row = variance.mean(axis=-1, keepdims=True) if variance.ndim else variance
            dtype = self.arithmetic.dtype
            unit = np.sqrt(np.maximum(variance, row)) + dtype.roundoff * np.abs(exact)
            unit = np.nan_to_num(unit + dtype.underflow, nan=np.inf)
            self._units[name] = np.maximum(self._units[name], unit)

    def _worst(self, got: Arrays, expected: Arrays) -> Difference:
        found = []
        for name, values in got.items():
            units = np.abs(values - expected[name]) / self._units[name]
            units = np.where(np.isfinite(units), units, np.inf)
            # The reference itself may have no answer, as for a constant row with eps 0.
            units = np.where(np.isfinite(self.exact[name]), units, 0.0)
            index = tuple(map(int, np.unravel_index(np.argmax(units), units.shape)))
            pair = float(values[index]), float(expected[name][index])
            found.append(Difference(float(units[index]), name, index, *pair, units))
        return max(found, key=lambda difference: difference.units)
