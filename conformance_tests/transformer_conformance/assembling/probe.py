"""Calling a model on trial, to see how far a call gets and what it does."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from transformer_conformance.assembling.arguments import Arguments
from transformer_conformance.observing.calls import Call
from transformer_conformance.observing.subject import Subject
from transformer_conformance.observing.tracing.graph import Graph, View
from transformer_conformance.observing.tracing.taps import follow_the_input
from transformer_conformance.records.exceptions import Raised

Progress = tuple[float, ...]
THROUGH: Progress = (float("inf"), 1)
WITH_NAN: Progress = (float("inf"), 0)
"""It goes through, and either an argument or the model is at fault."""


class Probe:
    def __init__(self, model: nn.Module) -> None:
        self.model, self._subject = model, Subject(model)
        self.error: Raised | None = None
        """Of the call that got furthest without going through."""
        self.tried: Arguments | None = None
        self._furthest: Progress = ()

    @contextmanager
    def on_loan(self) -> Iterator[None]:
        """Each call starts from the model's present state, unless its parameters are lazy."""
        self._subject = Subject(self.model)
        is_lazy = any(map(nn.parameter.is_lazy, self.model.parameters()))
        with nullcontext() if is_lazy else self._subject.on_loan(0):
            yield

    def example(self, arguments: Arguments) -> dict[str, Any]:
        real = (x for x in self.model.parameters() if x.is_floating_point())
        return arguments.values(next(real, torch.zeros(0)))

    def progress(self, arguments: Arguments) -> Progress:
        """The operations that ran before it raised, and then the places in its code."""
        call, counter = self._call(arguments), _Counter()
        try:
            with counter:
                results = self._subject.run(call)
        except Raised as error:
            trace, places = getattr(error.__cause__, "__traceback__", None), list[int]()
            while trace:
                places, trace = [*places, trace.tb_lasti], trace.tb_next
            if (progress := (counter.finished, *places)) > self._furthest:
                self._furthest, self.error, self.tried = progress, error, arguments
            return progress
        return WITH_NAN if any(x.isnan().any() for x in results) else THROUGH

    def output(self, arguments: Arguments, changes: Mapping[str, Any] = {}) -> Tensor | None:
        """The largest real tensor of the result. None if it raises."""
        call = Call.of(self.model, {**self.example(arguments), **changes})
        try:
            results = [x for x in self._subject.run(call) if x.is_floating_point()]
        except Raised:
            return None
        return max(results, key=Tensor.numel, default=None)

    def sight(self, arguments: Arguments) -> "Sight":
        """Raises `Raised`."""
        return Sight(self._subject.record(self._call(arguments)))

    def _call(self, arguments: Arguments) -> Call:
        return Call.of(self.model, self.example(arguments))


class Sight:
    """What one recorded call shows."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.flow = graph, follow_the_input(graph)

    @cached_property
    def products(self) -> list[list[View]]:
        """The two factors of each product of live values. An attention has two."""
        steps = (node.step for node in self.graph.nodes if node.step and node.is_live)
        pairs = (step.reads[-2:] for step in steps if step.name in ("mm", "bmm", "baddbmm"))
        return [pair for pair in pairs if all(view.node.is_live for view in pair)]

    @property
    def parameters(self) -> set[str]:
        return {node.parameter for node in self.graph.nodes if node.parameter}

    def weights(self, queries: int, keys: int) -> Iterator[Tensor]:
        """Those of each attention between sequences of these lengths, as (heads, queries, keys)."""
        for x in (view.value for pair in self.products for view in pair):
            x = x if x.shape[-1] == keys else x.mT
            if x.shape[-1] == keys and x.shape[-2] % queries == 0 and bool((x >= 0).all()):
                yield x.reshape(-1, queries, keys)


def same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    return not moved(first, second).any()


def moved(before: Tensor, after: Tensor) -> Tensor:
    """The elements that differ by more than rounding."""
    noise = max(1e-5, 4 * torch.finfo(before.dtype).eps) * before.nan_to_num(0, 0, 0).abs().max()
    return ~torch.isclose(after, before, 0, float(noise))


class _Counter(TorchFunctionMode):
    finished = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.finished += 1
        return result
