"""The loss and gradient of a batch, whatever its size and the number of devices."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from transformer_spec import InputError
from transformer_torch.batching import Array
from transformer_torch.hardware import has_fast_bfloat16
from transformer_torch.loss import CrossEntropy
from transformer_torch.model import DecoderLayer, EncoderLayer, Transformer
from transformer_torch.recipe import Recipe
from transformer_torch.training.corpus import Batch
from transformer_torch.training.team import Team

_CPU_PIECE = 2048
"""More is no faster, and a CPU that runs out of memory gets no second try."""


class Gradients:
    """Each member of the team takes its share of a batch in pieces of `piece_tokens`."""

    def __init__(
        self, model: Transformer, recipe: Recipe, team: Team, say: Callable[[str], None]
    ) -> None:
        self._model, self._team, self._say = model, team, say
        self.piece_tokens = recipe.batch_tokens if team.device.type == "cuda" else _CPU_PIECE
        self.mixed = recipe.precision == "bfloat16" or (
            recipe.precision == "auto" and has_fast_bfloat16(team.device)
        )
        for module in model.modules():
            # Layers of one class share their code, so each class is compiled once.
            if recipe.compile and isinstance(module, EncoderLayer | DecoderLayer | CrossEntropy):
                module.compile(dynamic=True)

    def compute(self, batch: Batch) -> Tensor:
        """The mean loss per token. Its gradient is left in the parameters."""
        team = self._team
        loss = self.within_memory(batch[team.rank :: team.size], batch.target_tokens)
        if team.size > 1:
            for parameter in self._model.parameters():
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            team.add_up([loss, *(p.grad for p in self._model.parameters() if p.grad is not None)])
        return loss

    def within_memory(self, share: Batch, tokens: int) -> Tensor:
        length = max(share.source.shape[1], share.target.shape[1])
        while True:
            self._model.zero_grad()
            try:
                return self._accumulate(share, tokens)
            except torch.OutOfMemoryError:
                rows = min(len(share.source), self.piece_tokens // length)
            if rows <= 1:
                raise InputError(
                    f"one pair of {length} tokens does not fit in the memory of "
                    f"{self._team.device}; lower `longest`, or choose a smaller model"
                )
            self.piece_tokens = (rows + 1) // 2 * length
            self._say(f"out of memory: taking each batch in pieces of {self.piece_tokens:,} tokens")

    def _accumulate(self, share: Batch, tokens: int) -> Tensor:
        total = torch.zeros((), device=self._team.device)
        for loss in self.losses(self._model, share, self._model.config.smoothing):
            (loss / tokens).backward()  # type: ignore[no-untyped-call]
            total += loss.detach()
        return total / tokens

    def losses(self, model: Transformer, batch: Batch, smoothing: float) -> Iterator[Tensor]:
        """The summed loss of each piece."""
        rows = max(1, self.piece_tokens // max(batch.source.shape[1], batch.target.shape[1]))
        count = -(-len(batch.source) // rows)
        for piece in (batch[start::count] for start in range(count)):
            with torch.autocast(self._team.device.type, torch.bfloat16, enabled=self.mixed):
                loss = model.loss(self._send(piece.source), self._send(piece.target), smoothing)
            yield loss * piece.target_tokens

    def _send(self, ids: Array) -> Tensor:
        """From pinned memory the host need not wait, and prepares the next batch meanwhile."""
        tensor, device = torch.from_numpy(ids).contiguous(), self._team.device
        return (
            tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
        )
