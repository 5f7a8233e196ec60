"""The model's own code, run on symbols, writes an ONNX graph.

Only single operations are translated here. This takes milliseconds where `torch.onnx.export`
takes many seconds, so no graph is ever stored.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor
from torch.nn import functional

from transformer_torch import kernels
from transformer_torch.batching import Array

_CONTRIB = {"MultiHeadAttention", "DecoderMaskedMultiHeadAttention", "MatMulIntegerToFloat"}
_UNIT, _ZERO = 1 / 127, np.uint8(128)
_INLINE_BYTES = 256
"""Larger constants are handed over apart from the graph, which has a size limit."""


class Symbol:
    """An output of an ONNX operator. Inputs are symbols, constants, or None where left out."""

    def __init__(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> None:
        self.op, self.inputs, self.outputs, self.attributes = op, inputs, outputs, attributes

    @classmethod
    def input(cls, name: str, dtype: type, *shape: str | int | None) -> "Symbol":
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return cls("input", info=helper.make_tensor_value_info(name, kind, shape))

    def output(self, index: int) -> "Symbol":
        return Symbol("output", self, index=index)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        return _FUNCTIONS[function](*args, **(kwargs or {}))

    def __add__(self, other: Any) -> "Symbol":
        return Symbol("Add", self, other)

    def __mul__(self, other: Any) -> "Symbol":
        return Symbol("Mul", self, other)

    def __matmul__(self, other: Any) -> "Symbol":
        return Symbol("MatMul", self, other)

    def __getitem__(self, index: tuple[Any, ...]) -> "Symbol":
        """Only to add an axis."""
        return self.unsqueeze(index.index(None))

    @property
    def mT(self) -> "Symbol":
        return Symbol("Transpose", self, perm=[0, 2, 1])

    def chunk(self, count: int, axis: int) -> list["Symbol"]:
        split = Symbol("Split", self, outputs=count, axis=axis, num_outputs=count)
        return [split.output(index) for index in range(count)]

    def tanh(self) -> "Symbol":
        return Symbol("Tanh", self)

    tanh_ = tanh

    def ne(self, other: int) -> "Symbol":
        return Symbol("Not", Symbol("Equal", self, other))

    def relu_(self) -> "Symbol":
        return Symbol("Relu", self)

    def unsqueeze(self, axis: int) -> "Symbol":
        return Symbol("Unsqueeze", self, [axis])


class Extended(NamedTuple):
    """A cache's buffer, and the keys or values that attention is to write into it."""

    buffer: Symbol
    new: Symbol


class Ancestry(NamedTuple):
    """What stands in for the mask of a cached step. `written` gains the buffers, as outputs."""

    length: Symbol
    beam: Symbol
    places: Symbol
    written: list[Symbol]


def _split_heads(x: Symbol, heads: int) -> Symbol:
    return Symbol("Transpose", Symbol("Reshape", x, [0, 0, heads, -1]), perm=[0, 2, 1, 3])


def _join_heads(x: Symbol) -> Symbol:
    """ONNX Runtime's attention takes and returns joined heads, so this only undoes a split."""
    joined: Symbol = x.inputs[0].inputs[0]
    return joined


def _attention(query: Symbol, key: Any, value: Any, mask: Any) -> Symbol:
    heads, query = query.inputs[0].inputs[1][2], _join_heads(query)
    if not isinstance(mask, Ancestry):
        real = Symbol("Cast", Symbol("Flatten", mask), to=onnx.TensorProto.INT32)
        options = {"num_heads": heads, "mask_filter_value": -math.inf}
        joined = Symbol("MultiHeadAttention", query, key, value, None, real, **options)
        return _split_heads(joined, heads)
    width = query.inputs[1].shape[1]
    new = query, _join_heads(key.new), _join_heads(value.new)
    rows = (Symbol("Reshape", x, [-1, 1, width]) for x in new)
    cached = Symbol(
        "DecoderMaskedMultiHeadAttention",
        *(*rows, None, None, key.buffer, value.buffer, mask.length, mask.beam, mask.places),
        outputs=3,
        num_heads=heads,
        past_present_share_buffer=1,
    )
    mask.written.extend([cached.output(1), cached.output(2)])
    return _split_heads(Symbol("Reshape", cached, Symbol("Shape", query)), heads)


def _lstm_step(x: Symbol, hidden: Symbol, cell: Symbol, *weights: Tensor) -> list[Symbol]:
    w_x, w_h, bias = weights
    gates = (x @ w_x + bias + hidden @ w_h).chunk(4, -1)
    i, f, g, o = map(Symbol, ("Sigmoid", "Sigmoid", "Tanh", "Sigmoid"), gates)
    cell = f * cell + i * g
    return [o * cell.tanh(), cell]


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.cat: lambda parts, axis: Symbol("Concat", *parts, axis=axis),
    torch.maximum: lambda a, b: Symbol("Max", a, b),
    kernels.softmax: lambda x, mask: Symbol("Softmax", Symbol("Where", mask, x, -math.inf)),
    kernels.lstm_step: _lstm_step,
    functional.embedding: lambda ids, table, **_: Symbol("Gather", table, ids),
    functional.layer_norm: lambda x, _, weight, bias, eps: Symbol(
        "LayerNormalization", x, weight, bias, epsilon=eps
    ),
    functional.linear: lambda x, weight, bias: x @ weight.T + bias,
    kernels.split_heads: _split_heads,
    kernels.join_heads: _join_heads,
    kernels.attention: _attention,
}


def _quantised_rows(x: Symbol) -> tuple[Symbol, Symbol]:
    """Bytes, and their scales. Each row has its own, so batch mates change nothing."""
    scales = Symbol("ReduceMax", Symbol("Abs", x), [-1])
    return Symbol("QuantizeLinear", Symbol("Div", x, scales), _UNIT, _ZERO), scales


def _quantised_product(rows: Symbol, row_scales: Symbol, weight: Tensor) -> Symbol:
    """Weights take 7 bits: AVX2 adds pairs of products in 16 bits, where 8 would saturate."""
    scales = weight.detach().abs().amax(0).clamp(min=1e-30) / 63
    columns = (weight.detach() / scales).round_().char()
    return Symbol("MatMulIntegerToFloat", rows, columns, row_scales, scales * _UNIT, _ZERO)


class Graph:
    """The operators that `outputs` depend on, and their large constants."""

    def __init__(self, outputs: Mapping[str, Symbol], *, int8: bool) -> None:
        self.weights: dict[str, Array] = {}
        self._int8, self._graph = int8, onnx.GraphProto(name="transformer")
        self._rows = functools.cache(_quantised_rows)
        self._names: dict[Symbol, Sequence[str]] = {}
        self._renamed = {
            (s.inputs[0], s.attributes["index"]) if s.op == "output" else (s, 0): name
            for name, s in outputs.items()
        }
        self._graph.output.extend(
            helper.make_empty_tensor_value_info(self._name(symbol)) for symbol in outputs.values()
        )
        versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(self._graph, opset_imports=versions, ir_version=10)
        self.serialised = model.SerializeToString()

    def _name(self, value: Any) -> str:
        if not isinstance(value, Symbol):
            return "" if value is None else self._constant(value)
        if value.op == "output":
            self._name(value.inputs[0])
            return self._names[value.inputs[0]][int(value.attributes["index"])]
        if value not in self._names:
            self._names[value] = self._emit(value)
        return self._names[value][0]

    def _emit(self, symbol: Symbol) -> Sequence[str]:
        if symbol.op == "input":
            self._graph.input.append(symbol.attributes["info"])
            return [symbol.attributes["info"].name]
        node = symbol
        if self._int8 and symbol.op == "MatMul" and getattr(symbol.inputs[1], "ndim", 0) == 2:
            node = _quantised_product(*self._rows(symbol.inputs[0]), symbol.inputs[1])
        inputs = [self._name(value) for value in node.inputs]
        names = [
            self._renamed.get((symbol, index), f"v{len(self._graph.node)}.{index}")
            for index in range(node.outputs)
        ]
        domain = "com.microsoft" if node.op in _CONTRIB else None
        self._graph.node.append(
            helper.make_node(node.op, inputs, names, domain=domain, **node.attributes)
        )
        return names

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._graph.initializer)}"
        array = np.asarray(
            value.detach().contiguous() if isinstance(value, Tensor) else value,
            np.float32 if isinstance(value, float) else None,
        )
        if array.nbytes <= _INLINE_BYTES:
            self._graph.initializer.append(numpy_helper.from_array(array, name))
            return name
        self.weights[name] = array
        self._graph.initializer.add(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
        ).external_data.add(key="location", value=name)
        return name
