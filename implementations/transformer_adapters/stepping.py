"""Feeding a known target through one of the bundled caches, as hard a way as a search can."""

import numpy as np
from torch import Tensor

from transformer_spec import UNKNOWN
from transformer_torch.batching import Array
from transformer_torch.decoding.search import Step


def every_id(logits: Tensor) -> tuple[Array, Array]:
    """In place of the likeliest few."""
    values = logits.double().cpu().numpy()
    return values, np.broadcast_to(np.arange(values.shape[2]), values.shape)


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
