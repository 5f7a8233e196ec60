"""Arrays on which every operation errs about as much as it would in a given dtype."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from transformer_conformance.oracle.wrapper import STEPS, Wrapper
from transformer_conformance.records.dtypes import FLOAT32, Array, DType
from transformer_reference.substitution import Function, Reference, Replacement
from transformer_reference.training import BETA_2

TF32_ROUNDOFF = 2.0**-10

_EXACT = {np.negative, np.maximum}


class Arithmetic:
    """A source of rounding errors, for `runs` independent runs made side by side."""

    def __init__(self, dtype: DType, tf32: bool = False) -> None:
        self.dtype, self.runs = dtype, 1
        self.product_roundoff = max(dtype.roundoff, TF32_ROUNDOFF if tf32 else 0)
        self.bias = TF32_ROUNDOFF if tf32 else 0.0
        self.overflows = False
        """Whether a result came so near the dtype's largest value that correct code may pass it."""
        self._rng = np.random.default_rng(0)

    def exactly(self, x: Array) -> "Noisy":
        return Noisy(x[None], self)

    def jitter(self, size: Array) -> Array:
        return size * self._rng.uniform(-1, 1, (self.runs, *size.shape[1:]))

    def round(self, x: Array) -> "Noisy":
        size = np.abs(x)
        if not size.max() <= self.dtype.largest / 2:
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
        """The functions that real code does not compute step by step as the reference does."""

        def softmax(ref: Reference, paper: Function, *args: Any) -> Noisy:
            with self.in_float32():
                weights = paper(*args)
            return self.round(weights.value)

        def angles(ref: Reference, paper: Function, *args: Any) -> Noisy:
            with self.in_float32():
                return self.round(paper(*args)[None])

        def erf(ref: Reference, paper: Function, x: Noisy) -> Noisy:
            return self.round(paper(x.value))

        def adam_direction(ref: Reference, paper: Function, *args: Any) -> Noisy:
            # In float32, 1 - β^t cancels down to the size of 1 - β and keeps the error of 1.
            direction = paper(*args).value
            return self.round(direction + self.jitter(direction * FLOAT32.roundoff / (1 - BETA_2)))

        def unbiased(ref: Reference, paper: Function, moment: Any, beta: float, step: int) -> Noisy:
            value = paper(moment, beta, step).value
            return self.round(value + self.jitter(value * FLOAT32.roundoff / (1 - beta)))

        def global_norm(ref: Reference, paper: Function, gradients: Any) -> Noisy:
            # PyTorch adds 1e-6 to the norm, which is a few units at this size.
            norm = paper(gradients).value
            return self.round(norm + self.jitter(np.full(norm.shape, 1e-6 / 2)))

        def scheduled_rate(ref: Reference, paper: Function, step: int, *args: Any) -> Noisy:
            # Code counts steps from 0 or from 1. The budget comes to about two steps' change.
            rate = paper(step, *args)
            change = max(abs(paper(step + shift, *args) - rate) for shift in (-2, 2))
            return self.round(rate + self.jitter(np.array([change / 8])))

        def standardise_backward(ref: Reference, paper: Function, upstream: Any, x: Any) -> Any:
            # Automatic differentiation of the forward formula passes through upstream / σ².
            sigma = ref.deviation(x - ref.mean(x))
            _ = upstream / (sigma * sigma)
            return paper(upstream, x)

        own: list[Function] = [softmax, angles, erf, adam_direction, standardise_backward]
        own += [unbiased, global_norm, scheduled_rate]
        return [("rotary_angles", angles), *((function.__name__, function) for function in own)]


class Noisy(Wrapper):
    """`value` has a leading axis, hidden from the reference, with one entry for each run."""

    def __init__(self, value: Array, arithmetic: Arithmetic) -> None:
        self.value, self.arithmetic = value, arithmetic

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape[1:])

    def holding(self, value: Array) -> "Noisy":
        return Noisy(value, self.arithmetic)

    def counted(self, draws: int) -> "Noisy":
        """Probabilities, as estimated from so many draws. The budget is about 7 deviations."""
        spread = np.sqrt(np.abs(self.value * (1 - self.value)) / draws)
        return self.holding(self.value + self.arithmetic.jitter(0.75 * spread))

    def reshape(self, *shape: int) -> "Noisy":
        return self.holding(self.value.reshape(len(self.value), *shape))

    def swapaxes(self, first: int, second: int) -> "Noisy":
        return self.holding(self.value.swapaxes(_own_axis(first), _own_axis(second)))

    def __getitem__(self, index: Any) -> "Noisy":
        return self.holding(self.value[:, *(index if isinstance(index, tuple) else [index])])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        values = _aligned(inputs)
        result = ufunc(*values)
        if ufunc in STEPS:
            return result[0]
        if ufunc in _EXACT:
            return self.holding(result)
        if ufunc is np.matmul:
            # Code may round the operands first, as when it scales q and k before their product.
            a, b = values
            error = self.arithmetic.product_roundoff * np.sqrt((a * a) @ (b * b))
            # TF32 may cut its operands, and then the errors of terms of one sign add up.
            error = error + self.arithmetic.bias * np.abs(result)
            return self.arithmetic.accumulate(result, a.shape[-1], error)
        return self.arithmetic.round(result)

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Any, options: Any
    ) -> Any:
        if function in STEPS:
            return function(self.value[0], **options)
        if function is np.where:
            return self.holding(np.where(*_aligned(args)))
        if function is np.concatenate:
            parts = [x.value if isinstance(x, Noisy) else x[None] for x in args[0]]
            runs = max(map(len, parts))
            parts = [np.broadcast_to(x, (runs, *x.shape[1:])) for x in parts]
            return self.holding(np.concatenate(parts, _own_axis(options["axis"])))
        axes = np.atleast_1d(options.get("axis", range(len(self.shape))))
        options = {**options, "axis": tuple(map(_own_axis, axes))}
        if function is np.max:
            return self.holding(np.max(self.value, **options))
        if function is np.sum:
            total, size = np.sum(self.value, **options), np.sum(np.abs(self.value), **options)
            terms = self.value.size // total.size
            return self.arithmetic.accumulate(total, terms, FLOAT32.roundoff * size)
        return NotImplemented


def _own_axis(axis: int) -> int:
    return axis if axis < 0 else axis + 1


def _aligned(operands: Sequence[Any]) -> list[Any]:
    """Plain arrays that broadcast as the operands appear to, with the runs still in front."""
    rank = max(len(getattr(x, "shape", ())) for x in operands)
    return [
        x.value.reshape(-1, *[1] * (rank - len(x.shape)), *x.shape) if isinstance(x, Noisy) else x
        for x in operands
    ]
