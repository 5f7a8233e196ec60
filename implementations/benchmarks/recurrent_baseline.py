"""The recurrent models as a careful user would write them, with a batched beam search.

The encoder is `nn.LSTM` on packed sentences, the keys are projected once, and the output layer
takes all positions together.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from transformer_spec import END, PAD, START, Config

Arrays = list[Tensor]


class RecurrentBaseline(nn.Module):
    """Of one layer: Bahdanau's, or Luong's global attention with the general score."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.additive, d = config, config.architecture == "bahdanau", config.d_model
        wide = 2 * d if self.additive else d
        self.embedding, self.dropout = (
            nn.Embedding(config.vocab_size, d),
            nn.Dropout(config.dropout),
        )
        nn.init.normal_(self.embedding.weight, std=d**-0.5)
        self.encoder = nn.LSTM(d, d, batch_first=True, bidirectional=True)
        self.cell = nn.LSTMCell(d + wide, d)
        sizes = {"s": (d, d), "k": (wide, d), "c": (2 * d, d)}
        if self.additive:
            sizes = {"s": (d, d), "k": (wide, d), "q": (d, d), "v": (d, 1), "o": (4 * d, 2 * d)}
        self.w = nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})

    def adopt(self, weights: Mapping[str, Tensor]) -> None:
        """Take the weights of one of our own runs."""
        own = {"embedding.weight": weights["embedding.table"]}
        for name in self.w:
            own[f"w.{name}.weight"] = weights[f"{'attention.' * (name in 'qkv')}w_{name}"].T
        for ours, theirs in (
            ("encoder.0.onward", "encoder.{}_l0"),
            ("encoder.0.backward", "encoder.{}_l0_reverse"),
            ("decoder.0", "cell.{}"),
        ):
            w_x, w_h, bias = (weights[f"{ours}.{name}"] for name in ("w_x", "w_h", "b_x"))
            parts = {"weight_ih": w_x.T, "weight_hh": w_h.T, "bias_ih": bias, "bias_hh": 0 * bias}
            own |= {theirs.format(name): part for name, part in parts.items()}
        self.load_state_dict(own)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """The smoothed loss per real token."""
        (memory, state), outputs = self._encode(source), []
        for x in self._embed(functional.pad(target[:, :-1], (1, 0), value=START)).unbind(1):
            output, state = self._step(x, memory, state)
            outputs.append(output)
        logits = self._logits(torch.stack(outputs, 1)).flatten(0, 1)
        return functional.cross_entropy(
            logits, target.flatten(), ignore_index=PAD, label_smoothing=self.config.smoothing
        )

    @torch.inference_mode()
    def search(self, source: Tensor, beam: int, alpha: float, extra: int) -> list[list[int]]:
        """The spec's beam step and stopping rule. A sentence that is done leaves the batch."""
        memory, state = ([x.repeat_interleave(beam, 0) for x in xs] for xs in self._encode(source))
        sentences, limits = torch.arange(len(source)), (source != PAD).sum(1) + extra
        totals = torch.tensor([0.0] + [-math.inf] * (beam - 1)).repeat(len(source), 1)
        prefixes = torch.full((len(source) * beam, 1), START)
        best, results = torch.full((len(source),), -math.inf), [list[int]() for _ in source]
        while count := len(sentences):
            output, state = self._step(self._embed(prefixes[:, -1]), memory, state)
            log_p = self._logits(output).log_softmax(-1) + totals.view(-1, 1)
            totals, chosen = log_p.view(count, -1).topk(2 * beam)
            parents = chosen // log_p.shape[1] + beam * torch.arange(count)[:, None]
            tokens, length = chosen % log_p.shape[1], prefixes.shape[1]
            ended = totals.masked_fill(tokens != END, -math.inf) / ((5 + length) / 6) ** alpha
            scores, places = ended.max(1)
            for row in (scores > best).nonzero().flatten().tolist():
                results[sentences[row]] = prefixes[parents[row, places[row]], 1:].tolist()
            best = torch.maximum(best, scores)
            totals, live = totals.masked_fill(tokens == END, -math.inf).topk(beam)
            going = (totals[:, 0] / ((5 + limits) / 6) ** alpha > best) & (length < limits)
            rows, tokens = (x.gather(1, live)[going].flatten() for x in (parents, tokens))
            prefixes = torch.cat([prefixes[rows], tokens[:, None]], 1)
            state = [x[rows] for x in state]
            if not going.all():
                memory = [x[rows] for x in memory]
                sentences, limits, best, totals = (
                    x[going] for x in (sentences, limits, best, totals)
                )
        return results

    def _embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.dropout(self.embedding(tokens) * math.sqrt(self.config.d_model))
        return embedded

    def _encode(self, source: Tensor) -> tuple[Arrays, Arrays]:
        padding = source == PAD
        lengths = (~padding).sum(1).cpu()
        both, (last, _) = self.encoder(
            pack_padded_sequence(self._embed(source), lengths, True, enforce_sorted=False)
        )
        memory, _ = pad_packed_sequence(both, True, total_length=source.shape[1])
        memory = memory if self.additive else torch.add(*memory.chunk(2, -1))
        hidden = self.w["s"](last[1]).tanh()
        state = [hidden, *[torch.zeros_like(hidden)] * (1 if self.additive else 2)]
        return [memory, self.w["k"](memory), padding], state

    def _step(self, x: Tensor, source: Arrays, state: Arrays) -> tuple[Tensor, Arrays]:
        memory, keys, padding = source

        def context(scores: Tensor) -> Tensor:
            weights = scores[..., 0].masked_fill(padding, -math.inf).softmax(-1)
            return torch.bmm(weights[:, None], memory)[:, 0]

        if self.additive:
            hidden = (self.w["q"](state[0])[:, None] + keys).tanh()
            given = torch.cat([x, context(self.w["v"](hidden))], -1)
            hidden, cell = self.cell(given, (state[0], state[1]))
            return torch.cat([hidden, given], -1), [hidden, cell]
        hidden, cell = self.cell(torch.cat([x, state[2]], -1), (state[0], state[1]))
        joined = torch.cat([context(torch.bmm(keys, hidden[..., None])), hidden], -1)
        output = self.dropout(self.w["c"](joined).tanh())
        return output, [hidden, cell, output]

    def _logits(self, output: Tensor) -> Tensor:
        if self.additive:
            output = self.dropout(torch.maximum(*self.w["o"](output).chunk(2, -1)))
        return functional.linear(output, self.embedding.weight)
