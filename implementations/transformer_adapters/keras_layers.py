"""Keras's layers, on its JAX back end."""

import os
from collections.abc import Callable
from typing import Any

from transformer_adapters.heads import projections
from transformer_spec import Adapter, Block, InputError

os.environ.setdefault("KERAS_BACKEND", "jax")
import keras

if keras.backend.backend() != "jax":
    raise InputError("Keras is checked on its JAX back end; set KERAS_BACKEND=jax")

Call = Callable[..., Any]

adapter = Adapter("jax")


def _stateless(layer: Any, *shapes: tuple[int, ...]) -> tuple[list[Any], Call]:
    layer.build(*shapes)
    own = [variable.value for variable in layer.trainable_variables]

    def run(*args: Any, **keywords: Any) -> Any:
        with keras.StatelessScope(list(zip(layer.trainable_variables, own, strict=True))):
            return layer(*args, **keywords)

    return own, run


@adapter.component
def softmax(scores: Any, mask: Any = None) -> Any:
    return keras.layers.Softmax()(scores, mask=mask)


@adapter.component
def multi_head_attention(d_model: int, heads: int, d_k: int, d_v: int) -> Block[Call]:
    shape = (1, 1, d_model)
    own, run = _stateless(keras.layers.MultiHeadAttention(heads, d_k, d_v), shape, shape)

    def call(
        query: Any,
        key: Any,
        value: Any,
        mask: Any = None,
        causal: bool = False,
        need_weights: bool = False,
    ) -> Any:
        options = {"attention_mask": mask, "use_causal_mask": causal}
        output = run(query, value, key, return_attention_scores=need_weights, **options)
        return output[0] if need_weights else output

    return Block(own, call, lambda: projections(list(zip(own[::2], own[1::2], strict=True))))


@adapter.component
def layer_norm(d_model: int) -> Block[Call]:
    own, run = _stateless(keras.layers.LayerNormalization(), (1, 1, d_model))
    return Block(own, lambda x: run(x), lambda: {"gain": own[0], "bias": own[1]})


@adapter.component
def rms_norm(d_model: int) -> Block[Call]:
    own, run = _stateless(keras.layers.RMSNormalization(), (1, 1, d_model))
    return Block(own, lambda x: run(x), lambda: {"gain": own[0]})
