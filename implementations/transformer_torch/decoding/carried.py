"""Decoding with a recurrent model in PyTorch: on a GPU, and under a local window."""

import numpy as np
import torch
from torch import Tensor

from transformer_torch.batching import Array
from transformer_torch.decoding.eager import likeliest
from transformer_torch.recurrent import Recurrent, Source


class CarriedState:
    """A sentence's hypotheses are the queries of one attention, so its source is held once."""

    @torch.no_grad()
    def __init__(self, model: Recurrent, source: Array, capacity: int, count: int) -> None:
        self._model, self._count, self._position = model, count, 0
        self._device = model.embedding.table.device
        self._source, self._state = model.encode(torch.from_numpy(source).to(self._device))

    @torch.no_grad()
    def step(self, kept: Array, parents: Array, tokens: Array) -> tuple[Array, Array]:
        model, (sentences, beam, _) = self._model, self._state[0].shape
        rows, ids = (torch.tensor(x, device=self._device) for x in (kept, tokens))
        if not np.array_equal(kept, np.arange(sentences)):
            self._source = Source(*(x.index_select(0, rows) for x in self._source))
        chosen = torch.tensor(kept[:, None] * beam + parents, device=self._device)
        state = [torch.embedding(x.flatten(0, 1), chosen) for x in self._state]
        output, self._state = model.step(model.embedding(ids), self._source, state, self._position)
        self._position += 1
        return self.choose(model.logits(model.read_out(output)))

    def choose(self, logits: Tensor) -> tuple[Array, Array]:
        return likeliest(logits, self._count)
