"""The loss and gradient of a batch, whatever its size and the number of devices."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from transformer_spec import InputError
from transformer_torch.architectures import Model
from transformer_torch.hardware import can_compile, has_fast_bfloat16
from transformer_torch.loss import CrossEntropy
from transformer_torch.model import DecoderLayer, Dropout, EncoderLayer, Transformer
from transformer_torch.packing import pack, packed_loss
from transformer_torch.recipe import Recipe
from transformer_torch.training.corpus import Batch
from transformer_torch.training.replay import Replay
from transformer_torch.training.team import Team

CPU_PIECE, _RECURRENT_CPU_PIECE = 2048, 4096
"""A CPU that runs out of memory gets no second try. A recurrent step sees few of these tokens."""


def compile_parts(model: Model) -> None:
    """Layers of one class share their code, so each class is compiled once."""
    for module in model.modules():
        if isinstance(module, EncoderLayer | DecoderLayer):
            module.compile(dynamic=True)
        elif isinstance(module, CrossEntropy):
            module.compile()


class Gradients:
    """Each member of the team takes its share of a batch in pieces of `piece_tokens`."""

    def __init__(
        self, model: Model, recipe: Recipe, team: Team, say: Callable[[str], None]
    ) -> None:
        self._model, self._team, self._say = model, team, say
        self._parameters, self._on_gpu = list(model.parameters()), team.device.type == "cuda"
        on_cpu = CPU_PIECE if isinstance(model, Transformer) else _RECURRENT_CPU_PIECE
        self.piece_tokens = recipe.batch_tokens if self._on_gpu else on_cpu
        self.mixed = recipe.precision == "bfloat16" or (
            recipe.precision == "auto" and has_fast_bfloat16(team.device)
        )
        self._dropouts = [module for module in model.modules() if isinstance(module, Dropout)]
        if self._on_gpu and recipe.dropout_ramp_epochs:
            for dropout in self._dropouts:
                dropout.rate = torch.tensor(model.config.dropout, device=team.device)
        if recipe.compile and can_compile(team.device):
            compile_parts(model)
        self._replay = None
        if self._on_gpu and recipe.cuda_graphs:
            loss = partial(self._loss, model, model.config.smoothing)
            self._replay = Replay(loss, self._parameters)

    def set_dropout(self, rate: float) -> None:
        for module in self._dropouts:
            module.rate = module.rate.fill_(rate) if isinstance(module.rate, Tensor) else rate

    def compute(self, batch: Batch) -> Tensor:
        """The mean loss per token. Its gradient is left in the parameters."""
        team = self._team
        loss = self.within_memory(batch[team.rank :: team.size], batch.target_tokens)
        if team.size > 1:
            for parameter in self._parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            team.add_up([loss, *(p.grad for p in self._parameters if p.grad is not None)])
        return loss

    def within_memory(self, share: Batch, tokens: int) -> Tensor:
        length = max(share.source.shape[1], share.target.shape[1])
        while True:
            for parameter in self._parameters:
                parameter.grad = None
            try:
                return self._accumulate(share, tokens)
            except torch.OutOfMemoryError:
                rows = min(len(share.source), self.piece_tokens // length)
            if self._replay:  # Recording takes memory of its own.
                self._replay = None
                continue
            if rows <= 1:
                raise InputError(
                    f"one pair of {length} tokens does not fit in the memory of "
                    f"{self._team.device}; lower `longest`, or choose a smaller model"
                )
            self.piece_tokens = (rows + 1) // 2 * length
            self._say(f"out of memory: taking each batch in pieces of {self.piece_tokens:,} tokens")

    def losses(self, model: Model, batch: Batch, smoothing: float) -> Iterator[Tensor]:
        """The summed loss of each piece."""
        for inputs, count in self._pieces(batch):
            yield self._loss(model, smoothing, *inputs) * count

    def _accumulate(self, share: Batch, tokens: int) -> Tensor:
        if self._replay:
            return self._replayed(self._replay, share, tokens)
        total = torch.zeros((), device=self._team.device)
        for loss in self.losses(self._model, share, self._model.config.smoothing):
            (loss / tokens).backward()  # type: ignore[no-untyped-call]
            total += loss.detach()
        return total / tokens

    def _replayed(self, replay: Replay, share: Batch, tokens: int) -> Tensor:
        sizes = [*(parameter.numel() for parameter in self._parameters), 1]
        total = torch.zeros(sum(sizes), device=self._team.device)
        for inputs, count in self._pieces(share):
            total.add_(replay(*inputs), alpha=count / tokens)
        *gradients, loss = torch.split(total, sizes)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)
        return loss.sum()

    def _pieces(self, batch: Batch) -> Iterator[tuple[list[Tensor], int]]:
        """Each piece on the device, and its number of target tokens."""
        rows = max(1, self.piece_tokens // max(batch.source.shape[1], batch.target.shape[1]))
        count = -(-len(batch.source) // rows)
        for piece in (batch[start::count] for start in range(count)):
            sides = [piece.source, piece.target]
            packs = self._on_gpu and isinstance(self._model, Transformer)
            inputs = [
                torch.from_numpy(x).contiguous() for x in ([pack(*sides)] if packs else sides)
            ]
            if self._on_gpu:
                # From pinned memory the host need not wait, and prepares the next batch meanwhile.
                inputs = [x.pin_memory().to(self._team.device, non_blocking=True) for x in inputs]
            yield inputs, piece.target_tokens

    def _loss(self, model: Model, smoothing: float, *inputs: Tensor) -> Tensor:
        with torch.autocast(self._team.device.type, torch.bfloat16, enabled=self.mixed):
            if self._on_gpu and isinstance(model, Transformer):
                return packed_loss(model, inputs[0], smoothing)
            return model.loss(inputs[0], inputs[1], smoothing)
