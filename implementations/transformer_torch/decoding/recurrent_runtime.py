"""Decoding with a recurrent model on a CPU, where ONNX Runtime runs its traced step."""

from typing import Any

import numpy as np
import torch

from transformer_torch.batching import Array
from transformer_torch.decoding.runtime import likeliest_outputs, session
from transformer_torch.decoding.tracing import Symbol
from transformer_torch.recurrent import Recurrent, Source


class StepRuntime:
    """For global attention. Any number of Python threads may share it."""

    def __init__(self, model: Recurrent, *, int8: bool, threads: int) -> None:
        self.model = model
        with torch.no_grad():
            source, state = model.encode(torch.ones(1, 1, dtype=torch.long))

        def like(name: str, x: torch.Tensor) -> Any:
            return Symbol.input(name, x.numpy().dtype.type, "sentences", None, None)

        traced: Any = model  # Symbols stand in for its tensors.
        output, state = traced.step(
            traced.embedding(Symbol.input("tokens", np.int64, "sentences", "beam")),
            Source(*map(like, Source._fields, source)),
            [like(f"state{i}", x) for i, x in enumerate(state)],
            0,
        )
        outputs = likeliest_outputs(traced.logits(traced.read_out(output)))
        self.session = session(outputs | {f"new{i}": x for i, x in enumerate(state)}, int8, threads)
        self.inputs = [given.name for given in self.session.get_inputs()]


class RuntimeState:
    @torch.no_grad()
    def __init__(self, runtime: StepRuntime, source: Array, capacity: int, count: int) -> None:
        self._runtime, self._count = (
            runtime,
            np.array([min(count, runtime.model.config.vocab_size)]),
        )
        prepared, state = runtime.model.encode(torch.from_numpy(source))
        self._source = {name: x.numpy() for name, x in prepared._asdict().items()}
        self._state = [x.numpy() for x in state]

    def step(self, kept: Array, parents: Array, tokens: Array) -> tuple[Array, Array]:
        if not np.array_equal(kept, np.arange(len(self._state[0]))):
            self._source = {name: x[kept] for name, x in self._source.items()}
        given = {f"state{i}": x[kept[:, None], parents] for i, x in enumerate(self._state)}
        given |= {**self._source, "tokens": tokens, "count": self._count}
        needed = {name: given[name] for name in self._runtime.inputs}
        log_p, ids, *self._state = self._runtime.session.run(None, needed)
        return log_p, ids
