"""Correct attention in JAX, in both interfaces of Flax, and in Keras."""

import jax
import keras
from flax import linen, nnx
from jax import numpy as jnp


def dot_attention(q, k, v, mask=None):
    scores = q @ k.swapaxes(-1, -2) / jnp.sqrt(q.shape[-1])
    return jax.nn.softmax(scores, where=mask) @ v


class LinenAttention(linen.Module):
    num_heads: int

    @linen.compact
    def __call__(self, x, mask=None):
        width = x.shape[-1] // self.num_heads
        q, k, v = (linen.DenseGeneral((self.num_heads, width), name=name)(x) for name in "qkv")
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / width**0.5
        heads = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, where=mask), v)
        return linen.DenseGeneral(x.shape[-1], axis=(-2, -1), name="out")(heads)


class LayerNorm(nnx.Module):
    def __init__(self, features: int, *, rngs: nnx.Rngs):
        self.scale, self.shift = nnx.Param(jnp.ones(features)), nnx.Param(jnp.zeros(features))

    def __call__(self, x):
        centred = x - x.mean(-1, keepdims=True)
        spread = jnp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-6)
        return self.scale[...] * centred / spread + self.shift[...]


class FeedForward(keras.layers.Layer):
    def __init__(self, d_model, dff):
        super().__init__()
        self.up, self.down = keras.layers.Dense(dff, "relu"), keras.layers.Dense(d_model)

    def call(self, x):
        return self.down(self.up(x))
