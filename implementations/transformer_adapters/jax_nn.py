"""JAX's own softmax and attention."""

from typing import Any

import jax
from jax import Array

from transformer_spec import Adapter

adapter = Adapter("jax")


@adapter.component
def softmax(scores: Array, mask: Array | None = None) -> Array:
    return jax.nn.softmax(scores, where=mask)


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
    window: int | None = None,
) -> Array:
    """It takes values only as wide as its keys, so all three are filled up with zeros."""
    d_k, d_v = query.shape[-1], value.shape[-1]

    def filled(x: Array) -> Any:
        return jax.numpy.pad(x.swapaxes(1, 2), [(0, 0)] * 3 + [(0, max(d_k, d_v) - x.shape[-1])])

    output = jax.nn.dot_product_attention(
        *map(filled, (query, key, value)),
        bias=float_mask,
        mask=mask,
        scale=scale or (d_k**-0.5 if d_v > d_k else None),
        is_causal=causal,
        local_window_size=(window - 1, 0) if window else None,
    )
    return output.swapaxes(1, 2)[..., :d_v]
