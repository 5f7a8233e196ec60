"""The recurrent models of Bahdanau and Luong. Their `state_dict` has the spec's names."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from transformer_spec import PAD, START, Config
from transformer_torch import kernels
from transformer_torch.loss import CrossEntropy, projected_loss
from transformer_torch.model import Dropout, Embedding, glorot

State = list[Tensor]
"""Each layer's hidden state and cell, and anything else that one step hands to the next."""


class Source(NamedTuple):
    """The encoder's output, the part of the scores that depends on it alone, and its mask."""

    memory: Tensor
    keys: Tensor
    real: Tensor


class Cell(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.w_x, self.w_h = glorot(inputs, 4 * width), glorot(width, 4 * width)
        # The forget gate starts open, so that gradients reach far back from the first update.
        self.b_x = nn.Parameter(torch.tensor([0.0, 1.0, 0.0, 0.0]).repeat_interleave(width))

    def forward(self, x: Tensor, hidden: Tensor, cell: Tensor) -> State:
        return kernels.lstm_step(x, hidden, cell, self.w_x, self.w_h, self.b_x)

    def over(self, x: Tensor, hidden: Tensor) -> Tensor:
        """The hidden state after each position of `x`, from an empty cell."""
        return kernels.lstm_sequence(x, hidden, self.w_x, self.w_h, self.b_x)


class Encoder(nn.ModuleList):
    """Padding is on the right, so the backward cell reads each sentence reversed in place."""

    def __init__(self, config: Config) -> None:
        d = config.d_model
        super().__init__(
            nn.ModuleDict({way: Cell(2 * d if index else d, d) for way in ("onward", "backward")})
            for index in range(config.layers)
        )

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        rows = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(real.shape)
        mirror = torch.where(real, 2 * rows[:, :1] + real.sum(1, keepdim=True) - 1 - rows, rows)

        def reverse(x: Tensor) -> Tensor:
            return functional.embedding(mirror, x.flatten(0, 1))

        empty = torch.zeros_like(x[:, 0])
        for layer in self:
            cells: Any = layer
            backward = reverse(cells.backward.over(reverse(x), empty))
            x = torch.cat([cells.onward.over(x, empty), backward], -1)
        return x


def general_score_scale(config: Config) -> float:
    """The general score's matrix starts this much smaller, and learns this much more slowly.

    Nothing else scales that score, and at full size its softmax saturates.
    """
    return float(config.d_model**-0.25)


class Attention(nn.Module):
    """Luong's scores and windows. Bahdanau's attention is the global one with the concat score."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, d = config, config.d_model
        if config.score == "general":
            self.w_k = glorot(config.d_k, d, gain=general_score_scale(config))
        elif config.score == "concat":
            self.w_q, self.w_k = glorot(d, config.d_ff), glorot(config.d_k, config.d_ff)
            self.w_v = glorot(config.d_ff, 1)
        if config.window == "local-p":
            self.w_p, self.w_u = glorot(d, config.d_ff), glorot(config.d_ff, 1)

    def prepare(self, memory: Tensor, real: Tensor) -> Source:
        """`real` is (batch, 1 or queries, keys)."""
        return Source(memory, memory if self.config.score == "dot" else memory @ self.w_k, real)

    def forward(self, query: Tensor, source: Source, steps: Tensor | int) -> tuple[Tensor, Tensor]:
        """The context and the weights. `steps` says which output position each query is for."""
        if self.config.score == "concat":
            hidden = ((query @ self.w_q)[:, :, None] + source.keys[:, None]).tanh_()
            scores = hidden @ self.w_v[:, 0]
        else:
            scores = query @ source.keys.mT
        if self.config.window == "global":
            weights = kernels.softmax(scores, source.real)
        else:
            weights = self._local(scores, query, source.real, steps)
        return weights @ source.memory, weights

    def _local(self, scores: Tensor, query: Tensor, real: Tensor, steps: Tensor | int) -> Tensor:
        length, radius = real.sum(-1, keepdim=True), self.config.window_radius
        if self.config.window == "local-m":
            centre = (length - 1).clamp(max=steps)
        else:
            logit = (query @ self.w_p).tanh() @ self.w_u
            # Half precision cannot tell the positions of a long sentence apart.
            centre = length * logit.to(torch.promote_types(logit.dtype, torch.float32)).sigmoid()
        offsets = torch.arange(scores.shape[-1], device=scores.device) - centre
        weights = kernels.softmax(scores, real & (offsets.abs() <= radius))
        if self.config.window == "local-m":
            return weights
        return weights * (-2 * (offsets / radius) ** 2).exp().to(weights.dtype)


class Recurrent(nn.Module, ABC):
    """Training and incremental decoding run the same `step`, on (batch, rows, width) arrays."""

    def __init__(self, config: Config, fed: int) -> None:
        """`fed` is the width of what the decoder takes beside each embedding."""
        super().__init__()
        self.config, d = config, config.d_model
        self.embedding, self.dropout = Embedding(config), Dropout(config.dropout)
        self.encoder, self.w_s = Encoder(config), glorot(d, d)
        self.decoder = nn.ModuleList(Cell(d if n else d + fed, d) for n in range(config.layers))
        self.attention, self.criterion = Attention(config.of_attention()), CrossEntropy()

    def forward(self, source: Tensor, decoder_input: Tensor) -> Tensor:
        return self.logits(self.decode(decoder_input, *self.encode(source)))

    def encode(self, source: Tensor) -> tuple[Source, State]:
        real = source != PAD
        both = self.encoder(self.dropout(self.embedding(source)), real)
        first = (both[:, :1, self.config.d_model :] @ self.w_s).tanh()
        state = [first, torch.zeros_like(first)] * self.config.layers
        return self.attention.prepare(self.join(both), real[:, None]), state

    def decode(self, tokens: Tensor, source: Source, state: State) -> Tensor:
        outputs = []
        for position, x in enumerate(self.dropout(self.embedding(tokens)).split(1, 1)):
            output, state = self.step(x, source, state, position)
            outputs.append(output)
        return self.read_out(torch.cat(outputs, 1))

    def logits(self, states: Tensor) -> Tensor:
        return states @ self.embedding.table.T

    def loss(self, source: Tensor, target: Tensor, smoothing: float) -> Tensor:
        shifted = functional.pad(target[:, :-1], (1, 0), value=START)
        states = self.decode(shifted, *self.encode(source))
        return projected_loss(states, self.embedding.table, target, smoothing, self.criterion)

    def recur(self, x: Tensor, state: Sequence[Tensor]) -> State:
        new: State = []
        for index, cell in enumerate(self.decoder):
            new += cell(self.dropout(new[-2]) if new else x, *state[2 * index : 2 * index + 2])
        return new

    def join(self, both: Tensor) -> Tensor:
        return both

    def read_out(self, outputs: Tensor) -> Tensor:
        return outputs

    @abstractmethod
    def step(self, x: Tensor, source: Source, state: State, position: int) -> tuple[Tensor, State]:
        """What `read_out` needs to predict the token after the embedding `x`, and the new state."""


class Bahdanau(Recurrent):
    def __init__(self, config: Config) -> None:
        super().__init__(config, 2 * config.d_model)
        self.w_o = glorot(4 * config.d_model, 2 * config.d_model)

    def step(self, x: Tensor, source: Source, state: State, position: int) -> tuple[Tensor, State]:
        context, _ = self.attention(state[-2], source, position)
        given = torch.cat([x, context], -1)
        state = self.recur(given, state)
        return torch.cat([state[-2], given], -1), state

    def read_out(self, outputs: Tensor) -> Tensor:
        dropped: Tensor = self.dropout(torch.maximum(*(outputs @ self.w_o).chunk(2, -1)))
        return dropped


class Luong(Recurrent):
    def __init__(self, config: Config) -> None:
        super().__init__(config, config.d_model * config.input_feeding)
        self.w_c = glorot(2 * config.d_model, config.d_model)

    def join(self, both: Tensor) -> Tensor:
        return torch.add(*both.chunk(2, -1))

    def encode(self, source: Tensor) -> tuple[Source, State]:
        prepared, state = super().encode(source)
        return prepared, [*state, torch.zeros_like(state[0])]

    def step(self, x: Tensor, source: Source, state: State, position: int) -> tuple[Tensor, State]:
        state = self.recur(torch.cat([x, state[-1]], -1) if self.config.input_feeding else x, state)
        attentional = self._attentional(state[-2], source, position)
        return attentional, [*state, attentional]

    def decode(self, tokens: Tensor, source: Source, state: State) -> Tensor:
        if self.config.input_feeding:
            return super().decode(tokens, source, state)
        # No step waits for the attention of the one before, so each layer is one fused call.
        x = self.embedding(tokens)
        for cell in self.decoder:
            x = cell.over(self.dropout(x), state[0][:, 0])  # type: ignore[operator]
        return self._attentional(x, source, torch.arange(x.shape[1], device=x.device)[:, None])

    def _attentional(self, hidden: Tensor, source: Source, steps: Tensor | int) -> Tensor:
        context, _ = self.attention(hidden, source, steps)
        dropped: Tensor = self.dropout((torch.cat([context, hidden], -1) @ self.w_c).tanh())
        return dropped
