"""Flax's layers, in both of its interfaces."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import linen, nnx
from jax import Array

from transformer_adapters.heads import projections
from transformer_spec import Adapter, Block

Call = Callable[..., Array]
Run = Callable[..., Any]


def _of_linen(make: Callable[[], Any], *shapes: tuple[int, ...]) -> tuple[Any, Run]:
    layer = make()
    own = layer.init(jax.random.key(0), *(np.zeros(shape, np.float32) for shape in shapes))[
        "params"
    ]
    return own, lambda *args, **keywords: layer.apply({"params": own}, *args, **keywords)


def _of_nnx(make: Callable[[], Any], *shapes: tuple[int, ...]) -> tuple[Any, Run]:
    graph, state = nnx.split(make())
    own = nnx.to_pure_dict(state)
    return own, lambda *args, **keywords: nnx.merge(graph, own)(*args, **keywords)


def _adapter(nn: Any, build: Callable[..., tuple[Any, Run]]) -> Adapter:
    adapter, lazy = Adapter("jax"), nn is linen

    @adapter.component
    def attention(
        query: Array,
        key: Array,
        value: Array,
        mask: Array | None = None,
        float_mask: Array | None = None,
    ) -> Any:
        arrays = (x.swapaxes(1, 2) for x in (query, key, value))
        return nn.dot_product_attention(*arrays, bias=float_mask, mask=mask).swapaxes(1, 2)

    @adapter.component
    def multi_head_attention(d_model: int, heads: int) -> Block[Call]:
        def make() -> Any:
            if lazy:
                return linen.MultiHeadDotProductAttention(heads)
            return nnx.MultiHeadAttention(heads, d_model, decode=False, rngs=nnx.Rngs(0))

        own, run = build(make, (1, 1, d_model))

        def call(query: Array, key: Array, value: Array, mask: Array | None = None) -> Any:
            return run(query, key, value, mask=None if mask is None else mask[:, None])

        parts = ("query", "key", "value", "out")
        return Block(
            own, call, lambda: projections([(own[p]["kernel"], own[p]["bias"]) for p in parts])
        )

    def norm(kind: Any, d_model: int) -> Block[Call]:
        own, run = build(kind if lazy else lambda: kind(d_model, rngs=nnx.Rngs(0)), (1, d_model))
        return Block(own, lambda x: run(x), lambda: {"gain": own["scale"], "bias": own.get("bias")})

    @adapter.component
    def layer_norm(d_model: int) -> Block[Call]:
        return norm(nn.LayerNorm, d_model)

    @adapter.component
    def rms_norm(d_model: int) -> Block[Call]:
        return norm(nn.RMSNorm, d_model)

    return adapter


adapters = {"linen": _adapter(linen, _of_linen), "nnx": _adapter(nnx, _of_nnx)}
