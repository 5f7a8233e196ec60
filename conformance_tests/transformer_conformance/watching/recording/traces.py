"""Where a tensor comes from, and what an operation does with such tensors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.nn import functional

from transformer_conformance.watching.recording.calls import Site
from transformer_conformance.watching.recording.passes import Entry, Product
from transformer_conformance.watching.recording.tape import Function

_LAYERS = {
    functional.linear,
    functional.conv1d,
    functional.conv2d,
    functional.multi_head_attention_forward,
}
_PRODUCTS = {
    *_LAYERS,
    *(torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.einsum, torch.tensordot),
    *(Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.addmm, Tensor.__matmul__, Tensor.__rmatmul__),
}
_ATTENTIONS = {
    *(functional.scaled_dot_product_attention, functional.multi_head_attention_forward),
    *(functional.softmax, torch.softmax, Tensor.softmax),
}
_RECURRENCES = {
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
    *(torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell),
}
_BUILT_IN = BuiltinFunctionType | MethodDescriptorType


@dataclass(frozen=True)
class Trace:
    """One that is no activation comes from parameters alone."""

    is_activation: bool = True
    weight_bits: int = 0
    entries: frozenset[Entry] = frozenset()
    products: tuple[Product, ...] = ()
    """The latest product behind it. A sum of losses has one for each term."""
    mixers: frozenset[str] = frozenset()
    """What has mixed its positions: attention, recurrence, both or neither."""
    site: Site = ()
    """Where it was made."""


class Weights:
    """The parameters that have been used. A set of them is an integer with one bit for each."""

    def __init__(self) -> None:
        self.all: list[Tensor] = []
        self._bits: dict[int, int] = {}

    def bit(self, weight: Tensor) -> int:
        if id(weight) not in self._bits:
            self._bits[id(weight)] = 1 << len(self.all)
            self.all.append(weight)
        return self._bits[id(weight)]

    def among(self, bits: int) -> list[Tensor]:
        return [weight for index, weight in enumerate(self.all) if bits >> index & 1]


def tensors_among(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple) and any(isinstance(v, Tensor) for v in value[:4]):
            yield from tensors_among(value)


def are_real(types: Iterable[type], tensors: list[Tensor]) -> bool:
    """Not while a model is traced, exported or vectorised: then its tensors cannot be read."""
    if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():  # type: ignore[attr-defined, no-untyped-call]
        return False
    if not all(issubclass(kind, Tensor) for kind in types):
        return False
    return not any(x.is_meta or x.is_nested or isinstance(x, FakeTensor) for x in tensors)


def joined(function: Function, operands: list[Trace | None]) -> Trace:
    """The trace of the function's result."""
    traces = [trace for trace in operands if trace]
    activations = sum(trace.is_activation for trace in traces)
    mixers = {mixer for trace in traces for mixer in trace.mixers}
    # An operation of another library that takes queries, keys and values, and no weight.
    is_kernel = activations == len(traces) > 2 and not isinstance(function, _BUILT_IN)
    if function in _RECURRENCES:
        mixers.add("recurrence")
    elif function in _ATTENTIONS or (function in _PRODUCTS and activations > 1) or is_kernel:
        mixers.add("attention")
    bits = 0
    for trace in traces:
        bits |= trace.weight_bits
    return Trace(
        activations > 0,
        bits,
        frozenset[Entry]().union(*(trace.entries for trace in traces)),
        tuple(dict.fromkeys(product for trace in traces for product in trace.products)),
        frozenset(mixers),
    )


def input_and_weight(
    function: Function, tensors: list[Tensor], traces: list[Trace | None]
) -> tuple[Tensor, Tensor] | None:
    """If the function is a product of the two."""
    if function not in _PRODUCTS:
        return None
    is_weight = [bool(trace and not trace.is_activation) for trace in traces]
    if function in _LAYERS:
        is_weight[0] = False
    weights = [t for t, yes in zip(tensors, is_weight, strict=True) if yes and t.ndim > 1]
    inputs = [t for t, yes in zip(tensors, is_weight, strict=True) if not yes]
    return (inputs[0], weights[0]) if inputs and weights else None
