"""Decoding on a CPU, where ONNX Runtime runs the traced model with packed weights and no GIL."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from transformer_torch.batching import Array
from transformer_torch.decoding.cache import Cache
from transformer_torch.decoding.tracing import Ancestry, Extended, Graph, Symbol
from transformer_torch.model import Memory, Transformer

# Its official builds report usage to Microsoft unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime


class Runtime:
    """The encoder and one step of the decoder. Any number of Python threads may share it."""

    def __init__(self, model: Transformer, *, int8: bool, threads: int) -> None:
        self.config = model.config
        traced: Any = model  # Symbols stand in for its tensors.
        source = Symbol.input("source", np.int64, "sentences", "length")
        memory = traced.encode(source, Symbol.input("places", np.int64, "length")).flat()
        self.encoder = session({f"memory{i}": x for i, x in enumerate(memory)}, int8, threads)

        past = _TracedPast(model)
        tokens = Symbol.input("tokens", np.int64, "sentences", "beam")
        states = traced.decode(tokens, past.memory, past.places, past.mask, past)
        written = {f"written{i}": buffer for i, buffer in enumerate(past.mask.written)}
        self.decoder = session(likeliest_outputs(traced.logits(states)) | written, int8, threads)


class _TracedPast:
    def __init__(self, model: Transformer) -> None:
        heads, width, count = model.config.heads, model.config.d_k, 2 * model.config.layers
        shape = "sentences", heads, "length", width
        memory: list[Any] = [Symbol.input(f"memory{i}", np.float32, *shape) for i in range(count)]
        memory.append(Symbol.input(f"memory{count}", np.bool_, "sentences", 1, "length"))
        self.memory = Memory.of(memory)
        shape = "rows", heads, "capacity", width
        self._buffers = [Symbol.input(f"past{i}", np.float32, *shape) for i in range(count)]
        self.places = Symbol.input("position", np.int32, 1)
        ancestry = Symbol.input("ancestry", np.int32, "sentences", "beam", "capacity")
        self.mask = Ancestry(self.places, Symbol.input("width", np.int32, 1), ancestry, [])

    def extend(self, layer: int, new: tuple[Symbol, Symbol]) -> tuple[Extended, ...]:
        return tuple(map(Extended, self._buffers[2 * layer :], new))


def likeliest_outputs(logits: Symbol) -> dict[str, Symbol]:
    log_p = Symbol("LogSoftmax", logits)
    top = Symbol("TopK", log_p, Symbol.input("count", np.int64, 1), outputs=2)
    return {"log_p": top, "ids": top.output(1)}


def session(outputs: Mapping[str, Symbol], int8: bool, threads: int) -> Any:
    graph, options = Graph(outputs, int8=int8), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # The idle session's threads would otherwise spin on the cores that the other one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    weights = [onnxruntime.OrtValue.ortvalue_from_numpy(x) for x in graph.weights.values()]
    if weights:
        options.add_external_initializers(list(graph.weights), weights)
    # The fused residual sum and norm is four times slower than the two apart.
    return onnxruntime.InferenceSession(
        graph.serialised,
        options,
        ["CPUExecutionProvider"],
        disabled_optimizers=["SkipLayerNormFusion"],
    )


class RuntimeCache(Cache):
    """The session reads and writes these arrays in place."""

    def __init__(self, runtime: Runtime, source: Array, capacity: int, count: int) -> None:
        self._decoder, self._count = runtime.decoder, min(count, runtime.config.vocab_size)
        self._binding = self._decoder.io_binding()
        self._bound: dict[str, Array] = {}
        inputs = {"source": source, "places": np.arange(source.shape[1])}
        super().__init__(runtime.config, runtime.encoder.run(None, inputs), capacity)

    def empty(self, shape: tuple[int, ...]) -> Array:
        return np.empty(shape, np.float32)

    def predict(self, tokens: Array) -> tuple[Array, Array]:
        if self.length < 2 or tokens.shape != self._bound["tokens"].shape:
            self._bind(*tokens.shape)
        bound = self._bound
        bound["tokens"][:], bound["position"][:] = tokens, self.length
        bound["ancestry"][:] = self.ancestry[:, :, : bound["ancestry"].shape[2]]
        self._decoder.run_with_iobinding(self._binding)
        return bound["log_p"], bound["ids"]

    def _bind(self, sentences: int, beam: int) -> None:
        past = [buffer.reshape(-1, *buffer.shape[2:]) for buffer in self.past]
        inputs = {
            "tokens": np.empty((sentences, beam), np.int64),
            "position": np.empty(1, np.int32),
            "ancestry": np.empty((sentences, beam, past[0].shape[2]), np.int32),
            "width": np.array([beam], np.int32),
            "count": np.array([self._count]),
            **{f"memory{i}": array for i, array in enumerate(self.memory)},
            **{f"past{i}": buffer for i, buffer in enumerate(past)},
        }
        outputs = {
            "log_p": np.empty((sentences, beam, self._count), np.float32),
            "ids": np.empty((sentences, beam, self._count), np.int64),
            **{f"written{i}": buffer for i, buffer in enumerate(past)},
        }
        self._bound = inputs | outputs
        for name, array in self._bound.items():
            bind = self._binding.bind_input if name in inputs else self._binding.bind_output
            bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
