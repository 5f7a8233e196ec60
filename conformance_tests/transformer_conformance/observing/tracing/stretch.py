"""A piece of the graph as a function, which can be run on any values without the model."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from transformer_conformance.observing.tracing.graph import (
    Node,
    Place,
    Step,
    View,
    ancestors,
    flattened,
    in_order,
    mapped,
)

HALF = (torch.bfloat16, torch.float16)


class NotReplayable(Exception):
    """An operation refused other values, or another dtype, than it was recorded with."""


class Stretch:
    """Computes `output` from the nearest nodes for which `input_at` gives a view.

    Masks, tables and indices keep their recorded values. A node in `bypass` is not computed: it
    becomes a copy of the view given there, which takes a part that is judged alone out of the way.
    """

    def __init__(
        self,
        output: View,
        input_at: Callable[[Node], View | None],
        bypass: Mapping[Node, View] | None = None,
    ) -> None:
        self.output, self._bypass = output, bypass or {}

        def operands(node: Node) -> list[Node]:
            if input_at(node):
                return []
            return [self._bypass[node].node] if node in self._bypass else node.live_operands

        reached = in_order(ancestors([output.node], operands))
        self.inputs = [view for node in reached if (view := input_at(node))]
        self.nodes = [node for node in reached if not input_at(node)]
        self.bypassed = [node for node in self.nodes if node in self._bypass]
        computed = (node for node in self.nodes if node not in self._bypass)
        self.constants = {x for node in computed for x in node.operands if not x.is_live}
        self.parameters = in_order({p for node in self.constants for p in node.parameters})

    @property
    def place(self) -> Place:
        """Where its last value was computed, passing over any copies that follow."""
        working = [node for node in self.nodes if len(node.operands) > 1]
        return (working or self.nodes or [self.output.node])[-1].place

    @cached_property
    def sources(self) -> set[Node]:
        """Its constants, and all that those were computed from."""
        return ancestors(self.constants, lambda node: [] if node.is_live else node.operands)

    @property
    def is_random(self) -> bool:
        return any(node.step and node.step.is_random for node in (*self.nodes, *self.sources))

    @property
    def is_routed(self) -> bool:
        return any(node.is_routed for node in self.constants)

    @property
    def dtype(self) -> torch.dtype:
        """The coarsest format that its values pass through."""
        nodes = [*(view.node for view in self.inputs), *self.nodes]
        return _coarsest([self.table_dtype, *(node.value.dtype for node in nodes if node.is_real)])

    @cached_property
    def table_dtype(self) -> torch.dtype:
        """The coarsest format of its stored tables, whose rounding even a precise run has."""
        stored = (n.value for n in self.sources if not n.step and not n.parameter)
        rounded = (x for x in stored if x.dtype in HALF and (x != x.round()).any())
        return _coarsest([torch.float32, *(x.dtype for x in rounded)])

    def __call__(
        self,
        *inputs: Tensor,
        precise: bool = True,
        parameters: Mapping[Node, Tensor] | None = None,
    ) -> Tensor:
        """From one matrix for each input to the output's matrix, all in float64 on the CPU.

        A `precise` run computes in float64 too; any other in the recorded dtypes and on the
        recorded device. `parameters` holds flat values to use in place of the stored ones.
        """
        run = _Run(precise)
        for node, flat in (parameters or {}).items():
            run.values[node] = run.like(flat, node.value)
        for view, x in zip(self.inputs, inputs, strict=True):
            run.fill(view, run.like(x, view.node.value))
        try:
            for node in self._varied_plan if parameters else self._plan:
                if node in self._bypass:
                    run.fill(node.view, run.like(run.read(self._bypass[node]), node.value))
                elif node.step and node not in run.values:
                    run.take(node.step)
            return run.read(self.output).reshape(-1, self.output.width).to("cpu", torch.float64)
        except (RuntimeError, IndexError, NotImplementedError) as error:
            raise NotReplayable(str(error).partition("\n")[0]) from error

    @cached_property
    def _plan(self) -> list[Node]:
        return self._with_constants(lambda node: node.value.dtype in HALF)

    @cached_property
    def _varied_plan(self) -> list[Node]:
        return self._with_constants(lambda node: node.value.dtype in HALF or bool(node.parameters))

    def _with_constants(self, wanted: Callable[[Node], bool]) -> list[Node]:
        """Its own nodes, and those of the real constants that are to be computed again."""

        def again(node: Node) -> bool:
            repeatable = node.step and node.step.reads and not node.step.is_random
            return bool(repeatable) and node.is_real and not node.is_live and wanted(node)

        starts = filter(again, self.constants)
        return in_order({*self.nodes, *ancestors(starts, lambda n: filter(again, n.operands))})


def between(entry: View, output: View) -> Stretch:
    return Stretch(output, lambda node: entry if node is entry.node else None)


def _coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max((dtype.to_real() for dtype in dtypes), key=lambda dtype: torch.finfo(dtype).eps)


def _widened(value: Any) -> Any:
    """An argument of an operation, for a run in float64 on the CPU."""
    if isinstance(value, Tensor):
        return value.to("cpu", _widened(value.dtype))
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _picked_as_recorded(step: Step, read: Callable[[View], Tensor]) -> Tensor | None:
    """The values of a top-k or the like, at the recorded places. A tie might now fall otherwise."""
    if list(step.results) != [0, 1] or len(step.reads) != 1:
        return None
    (source,), values, places = step.reads, step.results[0].view, step.results[1].view
    if places.dtype != torch.int64 or places.shape != values.shape or not source.shape:
        return None
    index = places.value if len(places.shape) == len(source.shape) else places.value[..., None]
    if index.shape[:-1] != source.shape[:-1] or (index >= source.shape[-1]).any():
        return None
    if not torch.equal(source.value.gather(-1, index).flatten(), values.value.flatten()):
        return None
    x = read(source)
    return x.gather(-1, index.to(x.device))


def _grouped_product(rows: Tensor, matrices: Tensor, offs: Tensor, *_: Any, **__: Any) -> Tensor:
    """PyTorch's own has no float64. `offs` is where each matrix's rows end."""
    groups = rows.tensor_split(offs.long().cpu()[:-1])
    return torch.cat([x @ matrix for x, matrix in zip(groups, matrices, strict=True)])


class _Run:
    def __init__(self, precise: bool) -> None:
        self.values: dict[Node, Tensor] = {}
        self._convert: Callable[[Any], Any] = _widened if precise else lambda value: value

    def like(self, x: Tensor, recorded: Tensor) -> Tensor:
        return x.to(self._convert(recorded.device), self._convert(recorded.dtype))

    def read(self, view: View) -> Tensor:
        if view.node in self.values:
            return view.of(self.values[view.node])
        recorded: Tensor = self._convert(view.value)
        return recorded

    def fill(self, view: View, x: Tensor) -> None:
        """Make `view` hold `x`, and the rest of its node zeros."""
        flat = self.values[view.node] = x.new_zeros(len(view.node.value))
        view.of(flat).copy_(x.reshape(view.shape))

    def take(self, step: Step) -> None:
        copies = {
            old: self.values.get(old, self._convert(old.value)).clone() for old in step.writes
        }

        def actual(value: Any) -> Any:
            if not isinstance(value, View):
                return self._convert(value)
            return value.of(copies[value.node]) if value.node in copies else self.read(value)

        if (picked := _picked_as_recorded(step, self.read)) is not None:
            self.fill(step.results[0].view, picked)
            return
        arguments, keywords = mapped(actual, (step.arguments, step.keywords))
        operation = _grouped_product if step.name == "_grouped_mm" else step.operation
        results = list(flattened(operation(*arguments, **keywords)))
        self.values.update({new: copies[old] for old, new in step.writes.items()})
        for index, node in step.results.items():
            if node.is_real or node.value.dtype == torch.bool:
                self.fill(node.view, results[index])
