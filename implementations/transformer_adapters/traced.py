"""The bundled model as it translates on a CPU: traced, and run step by step by ONNX Runtime."""

from collections.abc import Callable

import numpy as np
import torch

from transformer_adapters.stepping import stepwise
from transformer_spec import Adapter, Block, Config
from transformer_torch.batching import Array
from transformer_torch.decoding.runtime import Runtime, RuntimeCache
from transformer_torch.model import Transformer


def _adapter(dtype: str, *, int8: bool) -> Adapter:
    made = Adapter("numpy", dtypes=(dtype,))

    @made.component
    def transformer(
        vocab_size: int, layers: int, d_model: int, heads: int, d_ff: int
    ) -> Block[Callable[..., Array]]:
        width = d_model // heads
        model = Transformer(
            Config(
                vocab_size=vocab_size,
                layers=layers,
                d_model=d_model,
                d_ff=d_ff,
                heads=heads,
                d_k=width,
                d_v=width,
            )
        ).eval()
        weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}

        def call(source: Array, decoder_input: Array) -> Array:
            model.load_state_dict(
                {n: torch.tensor(w.astype(np.float32)) for n, w in weights.items()}
            )
            runtime = Runtime(model, int8=int8, threads=1)
            cache = RuntimeCache(runtime, source, decoder_input.shape[1], vocab_size)
            return stepwise(cache.step, decoder_input, vocab_size).astype(
                weights["embedding.table"].dtype
            )

        return Block(weights, call)

    return made


adapter = _adapter("float32", int8=False)
int8 = _adapter("bfloat16", int8=True)
"""Bytes are held to the budget of bfloat16, whose significand is as long."""
