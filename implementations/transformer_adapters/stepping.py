"""Feeding a known target through one of the bundled caches, as hard a way as a search can."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from transformer_spec import UNKNOWN, Block, protocols
from transformer_torch.architectures import Model
from transformer_torch.batching import Array
from transformer_torch.decoding.carried import CarriedState
from transformer_torch.decoding.eager import EagerCache
from transformer_torch.decoding.search import Step
from transformer_torch.model import Transformer


def _every_id(logits: Tensor) -> tuple[Array, Array]:
    """In place of the likeliest few."""
    values = logits.double().cpu().numpy()
    return values, np.broadcast_to(np.arange(values.shape[2]), values.shape)


class _Cached(EagerCache):
    def predict(self, tokens: Array) -> tuple[Array, Array]:
        return _every_id(self.logits(tokens))


class _Carried(CarriedState):
    def choose(self, logits: Tensor) -> tuple[Array, Array]:
        return _every_id(logits)


def cached_logits(model: Model, source: Tensor, decoder_input: Tensor) -> Tensor:
    given = source.cpu().numpy(), decoder_input.shape[1], 0
    cache = _Cached(model, *given) if isinstance(model, Transformer) else _Carried(model, *given)
    logits = stepwise(cache.step, decoder_input.cpu().numpy(), model.config.vocab_size)
    return torch.from_numpy(logits).to(model.embedding.table)


def whole(model: Model) -> Block[protocols.Transformer[Tensor]]:
    def call(source: Tensor, decoder_input: Tensor, /, *, cached: bool = False) -> Tensor:
        return (partial(cached_logits, model) if cached else model.forward)(source, decoder_input)

    return Block(model, call, loss=model.loss)


def stepwise(step: Step, decoder_input: Array, vocab_size: int) -> Array:
    """What the cache predicts for every id, as (batch, length, vocab_size).

    The target shares a beam of three with two decoys. At every step it changes its place in the
    beam, and its sentence changes its place in the batch.
    """
    batch, length = decoder_input.shape
    results, rows = np.empty((batch, length, vocab_size)), np.arange(batch)
    sentences, kept, place = rows, np.roll(rows, 1), 0
    for position in range(length):
        beam, sentences = 3 if position else 1, sentences[kept]
        parents, tokens = np.full((batch, beam), place), np.full((batch, beam), UNKNOWN)
        if position > 1:
            parents[:, place] = (place + 1) % beam
        place = position % beam
        tokens[:, place] = decoder_input[sentences, position]
        values, ids = step(kept, parents, tokens)
        results[sentences[:, None], position, ids[:, place]] = values[:, place]
    return results
