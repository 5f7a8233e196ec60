"""Arrays on which every operation errs about as much as it would in a given dtype."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from transformer_conformance.dtypes import FLOAT32, Array, DType
from transformer_conformance.oracle.wrapper import Wrapper, plain
from transformer_reference.substitution import Function, Reference, Replacement
from transformer_reference.training import BETA_2

TF32_ROUNDOFF = 2.0**-10

_EXACT = {np.negative, np.maximum}
_LOGICAL = {np.equal, np.not_equal, np.greater, np.less}


class Arithmetic:
    """A source of rounding errors."""

    def __init__(self, dtype: DType, tf32: bool = False) -> None:
        self.dtype = dtype
        self.product_roundoff = max(dtype.roundoff, TF32_ROUNDOFF if tf32 else 0)
        self.overflows = False
        """Whether a result came so near the dtype's largest value that correct code may pass it."""
        self._rng = np.random.default_rng(0)

    def jitter(self, size: Array) -> Array:
        return size * self._rng.uniform(-1, 1, size.shape)

    def round(self, x: Array) -> "Noisy":
        size = np.abs(x)
        if not size.max(initial=0) <= self.dtype.largest / 2:
            size = np.where(np.isfinite(size), size, 0.0)  # A masked score stays minus infinity.
            self.overflows |= bool(size.max() > self.dtype.largest / 2)
        error = self.dtype.roundoff * size + np.minimum(size, self.dtype.underflow)
        return Noisy(x + self.jitter(error), self)

    def accumulate(self, total: Array, terms: int, error: Array) -> "Noisy":
        """Sums are kept in float32, where equal terms all round the same way."""
        drift = FLOAT32.roundoff * terms / 16 * np.abs(total)
        return self.round(total + self.jitter(error + drift))

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        narrow, self.dtype = self.dtype, FLOAT32
        try:
            yield
        finally:
            self.dtype = narrow

    def replacements(self) -> list[Replacement]:
        """The functions that real code does not compute step by step in the dtype."""

        def softmax(ref: Reference, paper: Function, *args: Any) -> Noisy:
            with self.in_float32():
                weights = paper(*args)
            return self.round(plain(weights))

        def angles(ref: Reference, paper: Function, *args: Any) -> Noisy:
            with self.in_float32():
                return self.round(paper(*args))

        def erf(ref: Reference, paper: Function, x: Any) -> Noisy:
            return self.round(paper(plain(x)))

        def adam_direction(ref: Reference, paper: Function, *args: Any) -> Noisy:
            # In float32, 1 - β^t cancels down to the size of 1 - β and keeps the error of 1.
            direction = plain(paper(*args))
            return self.round(direction + self.jitter(direction * FLOAT32.roundoff / (1 - BETA_2)))

        return [(f.__name__, f) for f in (softmax, angles, erf, adam_direction)]


class Noisy(Wrapper):
    def __init__(self, value: Array, arithmetic: Arithmetic) -> None:
        self.value, self.arithmetic = value, arithmetic

    def reshape(self, *shape: int) -> "Noisy":
        return Noisy(self.value.reshape(shape), self.arithmetic)

    def swapaxes(self, first: int, second: int) -> "Noisy":
        return Noisy(self.value.swapaxes(first, second), self.arithmetic)

    def __getitem__(self, index: Any) -> "Noisy":
        return Noisy(self.value[index], self.arithmetic)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        values = [plain(x) for x in inputs]
        result = ufunc(*values)
        if ufunc in _LOGICAL:
            return result
        if ufunc in _EXACT:
            return Noisy(result, self.arithmetic)
        if ufunc is np.matmul:
            # Code may round the operands first, as when it scales q and k before their product.
            a, b = values
            error = self.arithmetic.product_roundoff * np.sqrt((a * a) @ (b * b))
            return self.arithmetic.accumulate(result, a.shape[-1], error)
        return self.arithmetic.round(result)

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Any, options: Any
    ) -> Any:
        values = [plain(x) for x in args]
        if function is np.sum:
            total, size = np.sum(*values, **options), np.sum(np.abs(*values), **options)
            terms = values[0].size // total.size
            return self.arithmetic.accumulate(total, terms, FLOAT32.roundoff * size)
        if function in (np.max, np.where):
            return Noisy(function(*values, **options), self.arithmetic)
        return NotImplemented
