"""The bundled models as they translate on a CPU: traced, and run step by step by ONNX Runtime."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from transformer_adapters.stepping import stepwise
from transformer_spec import Adapter, Block, Config
from transformer_torch.architectures import build
from transformer_torch.batching import Array
from transformer_torch.translator import engine

_Traced = Block[Callable[..., Array]]


def _traced(int8: bool, **sizes: Any) -> _Traced:
    model = build(Config(**sizes)).eval()
    weights, size = {n: x.numpy() for n, x in model.state_dict().items()}, model.config.vocab_size

    def call(source: Array, decoder_input: Array) -> Array:
        model.load_state_dict({n: torch.tensor(w.astype(np.float32)) for n, w in weights.items()})
        state = engine(model, True, int8, 1)(source, decoder_input.shape[1], size)
        return stepwise(state.step, decoder_input, size).astype(weights["embedding.table"].dtype)

    return Block(weights, call)


def _adapter(dtype: str, *, int8: bool) -> Adapter:
    made = Adapter("numpy", dtypes=(dtype,))

    @made.component
    def transformer(vocab_size: int, layers: int, d_model: int, heads: int, d_ff: int) -> _Traced:
        sizes = {"d_ff": d_ff, "heads": heads, "d_k": d_model // heads, "d_v": d_model // heads}
        return _traced(int8, vocab_size=vocab_size, layers=layers, d_model=d_model, **sizes)

    @made.component
    def bahdanau(vocab_size: int, layers: int, d_model: int) -> _Traced:
        sizes = {"vocab_size": vocab_size, "layers": layers, "d_model": d_model}
        return _traced(int8, architecture="bahdanau", **sizes)

    @made.component
    def luong(
        vocab_size: int, layers: int, d_model: int, score: str, input_feeding: bool
    ) -> _Traced:
        sizes = {"vocab_size": vocab_size, "layers": layers, "d_model": d_model}
        return _traced(
            int8, architecture="luong", score=score, input_feeding=input_feeding, **sizes
        )

    return made


adapter = _adapter("float32", int8=False)
int8 = _adapter("bfloat16", int8=True)
"""Bytes are held to the budget of bfloat16, whose significand is as long."""
