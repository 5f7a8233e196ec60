"""The standard ONNX operators of opset 23, as ONNX Runtime computes them on a CPU."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from transformer_spec import Adapter, Block

# Its official builds report usage to Microsoft unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

Array = NDArray[Any]

adapter = Adapter("numpy", dtypes=["float32"])


@cache
def _session(operator: str, inputs: tuple[tuple[Any, int], ...], **attributes: Any) -> Any:
    declared = [
        helper.make_tensor_value_info(
            f"x{n}", helper.np_dtype_to_tensor_dtype(dtype), [None] * rank
        )
        for n, (dtype, rank) in enumerate(inputs)
    ]
    node = helper.make_node(operator, [value.name for value in declared], ["y"], **attributes)
    graph = helper.make_graph(
        [node], operator, declared, [helper.make_empty_tensor_value_info("y")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _run(operator: str, *inputs: Array, **attributes: Any) -> Any:
    session = _session(operator, tuple((x.dtype, x.ndim) for x in inputs), **attributes)
    return session.run(None, {f"x{n}": x for n, x in enumerate(inputs)})[0]


@adapter.component
def softmax(scores: Array) -> Any:
    return _run("Softmax", scores)


@adapter.component
def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    float_mask: Array | None = None,
    causal: bool = False,
    grouped: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> Any:
    masks = [given for given in (mask, float_mask) if given is not None]
    options = {"is_causal": int(causal), "scale": scale, "softcap": softcap}
    return _run("Attention", query, key, value, *masks, **options)


@adapter.component
def layer_norm(d_model: int) -> Block[Callable[..., Any]]:
    own = {"gain": np.ones(d_model), "bias": np.zeros(d_model)}
    return Block(own, lambda x: _run("LayerNormalization", x, own["gain"], own["bias"]))


@adapter.component
def rms_norm(d_model: int) -> Block[Callable[..., Any]]:
    own = {"gain": np.ones(d_model)}
    return Block(own, lambda x: _run("RMSNormalization", x, own["gain"]))


@adapter.component
def rotary(x: Array, offset: int = 0) -> Any:
    """The operator takes its table from the caller."""
    batch, _, length, d_k = x.shape
    angles = np.arange(offset + length)[:, None] / 10_000 ** (np.arange(0, d_k, 2) / d_k)
    tables = (table.astype(x.dtype) for table in (np.cos(angles), np.sin(angles)))
    positions = np.tile(offset + np.arange(length), (batch, 1))
    return _run("RotaryEmbedding", x, *tables, positions, interleaved=1)
