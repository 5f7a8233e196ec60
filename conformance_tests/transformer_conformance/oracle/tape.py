"""The chain rule over the unchanged reference, on plain or noisy arrays.

The reference states the backward formulas of its primitives. This joins them up, so that every
composite and every variant has gradients, with an error budget of their own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from transformer_conformance.oracle.wrapper import STEPS, Wrapper
from transformer_conformance.records.dtypes import Array
from transformer_reference.substitution import Function, Reference, Replacement

Backward = Callable[[Any], Sequence[Any]]

_KINK_MARGIN = 8


class Tape:
    """`exact` is the tape of the same computation without noise."""

    def __init__(self, exact: "Tape | None" = None) -> None:
        self._steps: list[tuple[Taped, Sequence[Any], Backward]] = []
        self._exact = exact
        self._relu_inputs: list[Array] = []

    def record(self, value: Any, inputs: Sequence[Any], backward: Backward) -> "Taped":
        result = Taped(value, self)
        self._steps.append((result, inputs, backward))
        return result

    def relu_slope(self, x: Any) -> Any:
        """Noise is magnified here: a unit near the kink may fall on either side in correct code."""
        self._relu_inputs.append(x)
        if not self._exact:
            return x > 0
        exact = self._exact._relu_inputs[len(self._relu_inputs) - 1]
        return x.holding(exact + _KINK_MARGIN * (x.value - exact) > 0)

    def backward(self, output: "Taped", upstream: Any) -> None:
        output.gradient = upstream
        for result, inputs, backward in reversed(self._steps):
            if result.gradient is None:
                continue
            for x, gradient in zip(inputs, backward(result.gradient), strict=False):
                if isinstance(x, Taped):
                    gradient = _unbroadcast(gradient, x.shape)
                    x.gradient = gradient if x.gradient is None else x.gradient + gradient


class Taped(Wrapper):
    def __init__(self, value: Any, tape: Tape) -> None:
        self.value, self.tape = value, tape
        self.gradient: Any = None

    def _unary(self, value: Any, backward: Callable[[Any], Any]) -> "Taped":
        return self.tape.record(value, [self], lambda g: [backward(g)])

    def reshape(self, *shape: int) -> "Taped":
        return self._unary(self.value.reshape(*shape), lambda g: g.reshape(*self.shape))

    def swapaxes(self, first: int, second: int) -> "Taped":
        return self._unary(self.value.swapaxes(first, second), lambda g: g.swapaxes(first, second))

    def __getitem__(self, index: Any) -> "Taped":
        if isinstance(index, np.ndarray):  # Rows of a table, which may repeat.
            chosen = np.equal.outer(np.arange(self.shape[0]), index.ravel()).astype(float)
            return self._unary(self.value[index], lambda g: chosen @ g.reshape(index.size, -1))
        origin = np.full(self.shape, -1)
        origin[index] = np.arange(origin[index].size).reshape(origin[index].shape)
        return self._unary(
            self.value[index], lambda g: np.where(origin >= 0, g.reshape(-1)[origin], 0.0)
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        values = [_untaped(x) for x in inputs]
        result, a, b = ufunc(*values), values[0], values[-1]
        if ufunc in STEPS:
            return result
        if ufunc is np.maximum and b == 0:
            slope = self.tape.relu_slope(a)
            return self._unary(result, lambda g: np.where(slope, g, 0.0))
        rules: dict[np.ufunc, Backward] = {
            np.add: lambda g: (g, g),
            np.subtract: lambda g: (g, -g),
            np.negative: lambda g: (-g,),
            np.multiply: lambda g: (g * b, g * a),
            np.divide: lambda g: (g / b, -g * result / b),
            np.matmul: lambda g: (g @ b.mT, a.mT @ g),
            np.sqrt: lambda g: (g / (2 * result),),
            np.exp: lambda g: (g * result,),
            np.tanh: lambda g: (g * (1 - result * result),),
        }
        return self.tape.record(result, inputs, rules[ufunc]) if ufunc in rules else NotImplemented

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: Any, options: Any
    ) -> Any:
        if function is np.concatenate:
            return self._joined(args[0], options["axis"])
        result = function(*map(_untaped, args), **options)
        if function in STEPS:
            return result
        if function is np.sum:
            kept = np.sum(np.empty(self.shape, bool), options.get("axis"), keepdims=True).shape
            return self._unary(result, lambda g: g.reshape(*kept) * np.ones(self.shape))
        if function is np.where:
            condition = args[0]
            return self.tape.record(
                result, args[1:], lambda g: (np.where(condition, g, 0), np.where(condition, 0, g))
            )
        return NotImplemented

    def _joined(self, parts: Sequence[Any], axis: int) -> "Taped":
        edges = np.cumsum([0, *(x.shape[axis] for x in parts)])
        after = [slice(None)] * (-1 - axis)
        return self.tape.record(
            np.concatenate([_untaped(x) for x in parts], axis=axis),
            parts,
            lambda g: [g[..., start:end, *after] for start, end in pairwise(edges)],
        )


def _untaped(x: Any) -> Any:
    return x.value if isinstance(x, Taped) else x


def _unbroadcast(gradient: Any, shape: tuple[int, ...]) -> Any:
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (len(gradient.shape) - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.sum(gradient, axis=axes).reshape(*shape)


def _primitive(name: str, ref: Reference, paper: Function, *args: Any) -> Any:
    values = [_untaped(x) for x in args]
    result = paper(*values)
    if not isinstance(args[0], Taped):
        return result
    return args[0].tape.record(result, args, lambda g: getattr(ref, f"{name}_backward")(g, *values))


PRIMITIVES: list[Replacement] = [
    (name, partial(_primitive, name))
    for name in ("softmax", "log_softmax", "attention", "standardise", "erf")
]
