"""Figure 1: the whole model."""

from collections.abc import Callable
from functools import partial

import numpy as np
from jaxtyping import Bool, Float, Int

from transformer_reference.attention import causal_mask, padding_mask
from transformer_reference.embeddings import embed, positional_encoding, to_logits
from transformer_reference.layers import Map, States, decoder_layer, encoder_layer, no_dropout
from transformer_reference.weights import Array, Flags, Ids, Weights, scope
from transformer_spec import START, Config

Tokens = Int[Ids, "*batch length"]
Logits = Float[Array, "*batch length vocabulary"]


def shift_right(target: Tokens) -> Tokens:
    """Section 3.1: the decoder's input at position i is the target's token i − 1."""
    return np.concatenate([np.full_like(target[..., :1], START), target[..., :-1]], axis=-1)


def stack_input(weights: Weights, tokens: Tokens, drop: Map) -> States:
    embedded = embed(scope(weights, "embedding"), tokens)
    return drop(positional_encoding(scope(weights, "positions"), embedded))


def stack(
    weights: Weights, name: str, layer: Callable[[Weights, Array], Array], x: States, layers: int
) -> States:
    for index in range(layers):
        x = layer(scope(weights, f"{name}.{index}"), x)
    return x


def encode(weights: Weights, source: Tokens, config: Config, drop: Map = no_dropout) -> States:
    layer = partial(encoder_layer, mask=padding_mask(source), heads=config.heads, drop=drop)
    return stack(weights, "encoder", layer, stack_input(weights, source, drop), config.layers)


def decode(
    weights: Weights,
    decoder_input: Tokens,
    memory: Float[Array, "*batch source d_model"],
    memory_mask: Bool[Flags, "*batch 1 source"],
    config: Config,
    drop: Map = no_dropout,
) -> States:
    """Targets are padded on the right, so the causal mask hides their padding too."""
    length = decoder_input.shape[-1]
    layer = partial(
        decoder_layer,
        memory=memory,
        mask=causal_mask(length, length),
        memory_mask=memory_mask,
        heads=config.heads,
        drop=drop,
    )
    x = stack_input(weights, decoder_input, drop)
    return stack(weights, "decoder", layer, x, config.layers)


def predict(weights: Weights, states: States) -> Logits:
    return to_logits(scope(weights, "embedding"), states)


def transformer(
    weights: Weights,
    source: Int[Ids, "*batch source"],
    decoder_input: Tokens,
    config: Config,
    drop: Map = no_dropout,
) -> Logits:
    """With `shift_right(target)` as its input, position i predicts the target's token i."""
    memory = encode(weights, source, config, drop)
    states = decode(weights, decoder_input, memory, padding_mask(source), config, drop)
    return predict(weights, states)
