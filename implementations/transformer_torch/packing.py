"""Several sentence pairs to a row, each attending only to itself.

A GPU's attention kernels work in tiles of 64 or 128 tokens, which one short sentence leaves nearly
empty. Packed batches also come in only a few shapes.
"""

import math

import numpy as np
import torch
from torch import Tensor

from transformer_spec import PAD, START
from transformer_torch.batching import Array
from transformer_torch.kernels import Bias, causal_mask, product_dtype
from transformer_torch.loss import projected_loss
from transformer_torch.model import Transformer

_TILE, _FEWEST_IN_A_ROW = 128, 3


def pack(source: Array, target: Array) -> Array:
    """Padded pairs as (side, field, row, column).

    The fields are each token's id, its place in its sentence, and its pair's number from 1.
    """
    sides = source, target
    lengths = np.stack([side.shape[1] - (side[:, ::-1] != PAD).argmax(1) for side in sides], 1)
    width = _round_up(min(_FEWEST_IN_A_ROW, len(lengths)) * int(lengths.max()), _TILE)
    # Pairs with a longer source take turns with those with a longer target, so both sides fill.
    ranked = (lengths[:, 0] - lengths[:, 1]).argsort(kind="stable")
    order = np.stack([ranked, ranked[::-1]], 1).ravel()[: len(ranked)]
    placed, row, left, right = [], 0, 0, 0
    for source_length, target_length in lengths[order].tolist():
        if left + source_length > width or right + target_length > width:
            row, left, right = row + 1, 0, 0
        placed.append((row * width + left, row * width + right))
        left, right = left + source_length, right + target_length
    starts = np.array(placed)[order.argsort()]
    rows = _round_up(row + 1, 2 ** max(0, row.bit_length() - 6))
    packed = np.zeros((2, 3, rows * width), np.int64)
    packed[:, 0] = PAD
    for fields, ids, length, start in zip(packed, sides, lengths.T, starts.T, strict=True):
        pairs, places = (np.arange(ids.shape[1]) < length[:, None]).nonzero()
        fields[:, start[pairs] + places] = ids[pairs, places], places, pairs + 1
    return packed.reshape(2, 3, rows, width)


def packed_loss(model: Transformer, packed: Tensor, smoothing: float) -> Tensor:
    """`model.loss` of the pairs that were packed."""
    target, places, _ = packed[1]
    states = packed_states(model, packed, target.roll(1, 1).masked_fill(places == 0, START))
    return projected_loss(states, model.embedding.table, target, smoothing, model.criterion)


def packed_states(model: Transformer, packed: Tensor, decoder_input: Tensor) -> Tensor:
    (source, source_places, source_pairs), (_, places, pairs) = packed
    device, dtype = packed.device, product_dtype(model.embedding.table)

    def bias(queries: Tensor, keys: Tensor, *, causal: bool = False) -> Bias:
        # What fills a row may attend to anything: nothing reads it.
        allowed = (queries[:, :, None] == keys[:, None]) | (queries == 0)[:, :, None]
        if causal:
            allowed &= causal_mask(queries.shape[1], keys.shape[1], device)
        scores = torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -math.inf)
        return Bias(scores[:, None])

    keys = source_pairs.masked_fill(source == PAD, -1)
    memory = model.encode(source, source_places, bias(source_pairs, keys))
    memory = memory._replace(mask=bias(pairs, keys))
    return model.decode(decoder_input, memory, places, bias(pairs, pairs, causal=True))


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
