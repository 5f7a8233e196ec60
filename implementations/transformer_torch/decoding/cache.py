"""The keys and values that incremental decoding keeps from one step to the next."""

from dataclasses import dataclass

import torch
from torch import Tensor

KeysValues = tuple[Tensor, Tensor]
"""Projected keys and values, each (rows, heads, length, width)."""


@dataclass
class LayerCache:
    memory: KeysValues
    past: KeysValues | None = None

    def extend(self, new: KeysValues) -> KeysValues:
        if self.past is not None:
            new = torch.cat([self.past[0], new[0]], 2), torch.cat([self.past[1], new[1]], 2)
        self.past = new
        return new


class Cache:
    """A decoder's state. It starts with one row for each source sentence."""

    def __init__(self, memories: list[KeysValues], memory_mask: Tensor) -> None:
        self.layers = [LayerCache(memory) for memory in memories]
        self.memory_mask = memory_mask
        self._sentences = torch.arange(len(memory_mask), device=memory_mask.device)

    @property
    def length(self) -> int:
        past = self.layers[0].past
        return 0 if past is None else past[0].shape[2]

    def select(self, rows: Tensor) -> None:
        """Make row i a continuation of what was row `rows[i]`."""
        for layer in self.layers:
            if layer.past is not None:
                layer.past = _select(layer.past, rows)
        # Beams of one sentence share its memory, so a mere change of places leaves that alone.
        sentences = self._sentences[rows]
        if not torch.equal(sentences, self._sentences):
            self._sentences, self.memory_mask = sentences, self.memory_mask[rows]
            for layer in self.layers:
                layer.memory = _select(layer.memory, rows)


def _select(pair: KeysValues, rows: Tensor) -> KeysValues:
    return pair[0].index_select(0, rows), pair[1].index_select(0, rows)
