"""The keys and values that incremental decoding keeps from one step to the next."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from transformer_spec import Config
from transformer_torch.batching import Array


class Cache(ABC):
    """One batch's state, and with `step` the model that a search explores.

    Keys and values stay where they were written when hypotheses change places: `ancestry[s, b, t]`
    is the place in the beam at which hypothesis b of sentence s wrote its position t.
    """

    def __init__(self, config: Config, memory: list[Any], capacity: int) -> None:
        self.config, self.memory, self.length = config, memory, 0
        """Every array of `memory` has the sentences on its first axis."""
        self.ancestry = np.zeros((len(memory[0]), 1, capacity), np.int32)
        self.past = self._allocate(1, 1)
        """Each layer's keys and then its values, as (sentences, beam, heads, capacity, width)."""

    def step(self, kept: Array, parents: Array, tokens: Array) -> tuple[Array, Array]:
        """The first call has one hypothesis for each sentence, and the others a full beam."""
        (sentences, beam), used = tokens.shape, np.s_[..., : self.length, :]
        (gaps,) = (kept != np.arange(sentences)).nonzero()
        if len(gaps) or sentences < len(self.ancestry):
            for array in (*self.memory, *(buffer[used] for buffer in self.past)):
                array[gaps] = array[kept[gaps]]
            self.memory = [array[:sentences] for array in self.memory]
            self.past = [buffer[:sentences] for buffer in self.past]
        self.ancestry = self.ancestry[kept[:, None], parents]
        self.ancestry[:, :, self.length] = np.arange(beam)
        if self.length == 1:
            first, self.past = self.past, self._allocate(beam, self.ancestry.shape[2])
            for buffer, written in zip(self.past, first, strict=True):
                buffer[used] = written
        likeliest = self.predict(tokens)
        self.length += 1
        return likeliest

    def _allocate(self, beam: int, capacity: int) -> list[Any]:
        shape = len(self.ancestry), beam, self.config.heads, capacity
        widths = (self.config.d_k, self.config.d_v) * self.config.layers
        return [self.empty((*shape, width)) for width in widths]

    @abstractmethod
    def empty(self, shape: tuple[int, ...]) -> Any: ...

    @abstractmethod
    def predict(self, tokens: Array) -> tuple[Array, Array]:
        """Run the decoder on `tokens`, and write their keys and values at position `length`."""
