"""The bundled model as it trains on a GPU: with several sentences to a row."""

from collections.abc import Callable

import torch
from torch import Tensor

from transformer_spec import PAD, START, Adapter, Block, Config
from transformer_torch.model import Transformer
from transformer_torch.packing import pack, packed_loss, packed_states

adapter = Adapter("torch", dtypes=("float32", "float64", "bfloat16", "float16"))


def _packed(source: Tensor, target: Tensor) -> Tensor:
    return torch.from_numpy(pack(source.cpu().numpy(), target.cpu().numpy())).to(source.device)


@adapter.component
def transformer(config: Config) -> Block[Callable[..., Tensor]]:
    model = Transformer(config)

    def call(source: Tensor, decoder_input: Tensor) -> Tensor:
        packed = _packed(source, decoder_input.masked_fill(decoder_input == PAD, START))
        _, places, pairs = packed[1]
        real = pairs > 0
        origin = pairs[real] - 1, places[real]
        ids = torch.zeros_like(pairs).masked_scatter(real, decoder_input[origin])
        logits = model.logits(packed_states(model, packed, ids)[real])
        return logits.new_zeros(*decoder_input.shape, config.vocab_size).index_put(origin, logits)

    def loss(source: Tensor, target: Tensor, smoothing: float) -> Tensor:
        return packed_loss(model, _packed(source, target), smoothing)

    return Block(model, call, loss=loss)
