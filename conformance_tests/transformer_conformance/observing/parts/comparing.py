"""Holding a stretch to a formula of the reference, under the error budget."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transformer_conformance.faults import FAULTS
from transformer_conformance.faults.fault import Form
from transformer_conformance.oracle.budget import OUTPUT_UNITS, Budget, Difference
from transformer_conformance.oracle.noise import Arithmetic
from transformer_conformance.oracle.wrapper import plain
from transformer_conformance.records.dtypes import DTYPES, Array, DType
from transformer_reference.substitution import Reference

Formula = Callable[..., Any]
"""Called with the reference, and then with the arrays of a sample."""

PAPER = Reference()


@dataclass(frozen=True)
class Sample:
    """What a stretch gave for some inputs, and the dtype whose rounding it is allowed."""

    arrays: Sequence[Array]
    got: Array
    dtype: DType

    def error(self, formula: Formula, reference: Reference = PAPER) -> float:
        """A quick measure, relative to the largest value, by which to rank formulas."""
        try:
            gap = np.abs(formula(reference, *self.arrays) - self.got).max()
        except (ValueError, IndexError):  # A fault's form need not fit every shape.
            return np.inf
        return float(np.nan_to_num(gap / np.abs(self.got).max(), nan=np.inf))

    def difference(self, formula: Formula, reference: Reference = PAPER) -> Difference:
        arithmetic = Arithmetic(self.dtype)
        rounding = reference.replacing(arithmetic.replacements())

        def noisy() -> dict[str, Array]:
            return {"output": plain(formula(rounding, *map(arithmetic.exactly, self.arrays)))}

        exact = {"output": formula(reference, *self.arrays)}
        return Budget(exact, noisy, arithmetic, OUTPUT_UNITS).worst({"output": self.got})

    def matches(self, formula: Formula, reference: Reference = PAPER) -> bool:
        is_near = self.error(formula, reference) < self.dtype.roundoff**0.25
        return is_near and is_within_budget(self.difference(formula, reference))

    def described(self, difference: Difference) -> str:
        if not np.isfinite(difference.got):
            return "output is not finite"
        times = float(f"{difference.units / OUTPUT_UNITS:.2g}")
        size = f"{times:,.0f}" if times >= 10 else f"{times:g}"
        return f"output differs from the reference by {size} times the {self.dtype.name} budget"


def is_within_budget(difference: Difference) -> bool:
    return difference.units <= OUTPUT_UNITS


def dtype_of(dtype: torch.dtype) -> DType:
    return DTYPES.get(str(dtype).removeprefix("torch."), DTYPES["bfloat16"])


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).double()


def forms_of(faults: Iterable[str]) -> Iterator[tuple[str, Form]]:
    """Each way in which these catalogued faults are written into the reference."""
    return ((fault, form) for fault in faults for form in FAULTS[fault].forms)


def tidy(number: float, tolerance: float = 1e-5) -> float:
    """The number with the fewest digits that is within a relative `tolerance` of a measurement."""
    shorter = (float(f"{number:.{digits}g}") for digits in range(1, 18))
    return next((x for x in shorter if abs(x - number) <= tolerance * abs(number)), number)
