"""Decoding in PyTorch: on a GPU, and for the shapes that ONNX Runtime's kernels do not take."""

import torch
from torch import Tensor

from transformer_torch.batching import Array
from transformer_torch.decoding.cache import Cache
from transformer_torch.model import KeysValues, Memory, Transformer


class EagerCache(Cache):
    """A sentence's hypotheses are one sequence, in which each token attends to its ancestors."""

    @torch.no_grad()
    def __init__(self, model: Transformer, source: Array, capacity: int, count: int) -> None:
        self._model, self._count = model, count
        self._table = model.embedding.table
        memory = model.encode(torch.from_numpy(source).to(self._table.device))
        super().__init__(model.config, [array.contiguous() for array in memory.flat()], capacity)

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        sentences, beam, heads, capacity, width = shape
        return self._table.new_empty(sentences, heads, capacity, beam, width).movedim(3, 1)

    def predict(self, tokens: Array) -> tuple[Array, Array]:
        return likeliest(self.logits(tokens), self._count)

    @torch.no_grad()
    def logits(self, tokens: Array) -> Tensor:
        device = self._table.device
        ancestry = torch.from_numpy(self.ancestry[:, :, : self.length + 1, None]).to(device)
        mask = (ancestry == torch.arange(tokens.shape[1], device=device)).flatten(2)
        places = torch.full((1,), self.length, device=device)
        ids = torch.from_numpy(tokens).to(device)
        states = self._model.decode(ids, Memory.of(self.memory), places, mask, self)
        return self._model.logits(states)

    def extend(self, layer: int, new: KeysValues) -> KeysValues:
        keys, values = (
            b.movedim(1, 3)[:, :, : self.length + 1] for b in self.past[2 * layer :][:2]
        )
        keys[:, :, -1], values[:, :, -1] = new
        return keys.flatten(2, 3), values.flatten(2, 3)


def likeliest(logits: Tensor, count: int) -> tuple[Array, Array]:
    """The highest log-probabilities and their ids, the lower id first among equals."""
    log_p = logits.log_softmax(-1, dtype=torch.float32)
    values, ids = log_p.topk(min(count + 1, log_p.shape[-1]))
    # `topk` orders ties arbitrarily. They are rare, so only those rows pay for a stable sort.
    tied = (values[..., 1:] == values[..., :-1]).any(-1)
    if tied.any():
        ids[tied] = log_p[tied].argsort(dim=1, descending=True, stable=True)[:, : ids.shape[-1]]
    return values[..., :count].cpu().numpy(), ids[..., :count].cpu().numpy()
