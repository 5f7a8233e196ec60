"""The model that a careful user would build on `nn.Transformer`."""

import math

from torch import Tensor, nn
from torch.nn import functional

from transformer_spec import PAD, START, Config
from transformer_torch.model import PositionalEncoding


class Baseline(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.d_model)
        nn.init.normal_(self.embedding.weight, std=config.d_model**-0.5)
        self.positions, self.dropout = PositionalEncoding(config), nn.Dropout(config.dropout)
        sizes = config.d_model, config.heads, config.layers, config.layers, config.d_ff
        self.stacks = nn.Transformer(*sizes, config.dropout, batch_first=True)
        # The paper has no dropout inside a sub-layer, so the baseline is spared its cost.
        for module in self.stacks.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0
            elif isinstance(module, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
                module.dropout.p = 0.0

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """The smoothed loss per real token."""
        shifted, padding = functional.pad(target[:, :-1], (1, 0), value=START), source == PAD
        states = self.stacks(
            self._embed(source),
            self._embed(shifted),
            tgt_mask=self.stacks.generate_square_subsequent_mask(target.shape[1], target.device),
            tgt_is_causal=True,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        logits = functional.linear(states, self.embedding.weight).flatten(0, 1)
        return functional.cross_entropy(
            logits, target.flatten(), ignore_index=PAD, label_smoothing=self.config.smoothing
        )

    def _embed(self, tokens: Tensor) -> Tensor:
        scaled = self.embedding(tokens) * math.sqrt(self.config.d_model)
        embedded: Tensor = self.dropout(self.positions(scaled))
        return embedded
