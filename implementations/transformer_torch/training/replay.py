"""CUDA graphs. Launching a step's kernels from Python takes longer than running them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Replay:
    """A loss and its gradient, recorded once for each shape of input and then replayed."""

    def __init__(self, loss: Callable[[Tensor], Tensor], parameters: Sequence[Tensor]) -> None:
        self._loss, self._parameters = loss, parameters
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._result = parameters[0].new_empty(sum(p.numel() for p in parameters) + 1)
        self._stream = torch.cuda.Stream(self._result.device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, given: Tensor) -> Tensor:
        """Every gradient and then the loss, in one vector that the next call overwrites."""
        if given.shape not in self._graphs:
            self._record(given.clone())
        graph, recorded = self._graphs[given.shape]
        recorded.copy_(given)
        graph.replay()
        return self._result

    def _record(self, given: Tensor) -> None:
        # Libraries set themselves up in the first run, which cannot be recorded. It must not use
        # up random numbers, or dropout would depend on which shapes this process has met.
        self._stream.wait_stream(torch.cuda.current_stream(given.device))
        with torch.random.fork_rng([given.device]), torch.cuda.stream(self._stream):
            self._run(given)
        graph = torch.cuda.CUDAGraph()
        # NCCL's own threads call CUDA meanwhile, which only a thread-local recording allows.
        with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
            self._run(given)
        self._graphs[given.shape] = graph, given

    def _run(self, given: Tensor) -> None:
        loss = self._loss(given)
        parts = *torch.autograd.grad(loss, self._parameters), loss.detach()
        torch.cat([part.flatten() for part in parts], out=self._result)
