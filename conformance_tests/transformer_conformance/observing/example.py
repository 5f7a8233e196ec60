"""From the user's example to the calls that are judged: one sample, fresh values, and padding."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from transformer_conformance.observing.axes import Axes, leading_tensor, sequence_rank
from transformer_conformance.observing.calls import Call
from transformer_conformance.observing.subject import Subject
from transformer_conformance.observing.tracing.graph import Graph, Node, ancestors
from transformer_conformance.observing.tracing.taps import (
    Flow,
    counts_up,
    follow_the_input,
    is_mask,
    opposite,
)
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Raised

LONGEST = 256
"""Longer examples are cut to this."""
_LONGER = (40, 16)
"""A shorter example grows to the first of these that the model accepts."""


@dataclass(frozen=True, eq=False)
class Padded:
    call: Call
    marks: Mapping[int, Array]
    """For each length, the positions that are padding."""
    is_by_mask: bool
    """Whether a mask says so, and the positions may hold anything; or else an id does."""


class Example:
    def __init__(self, subject: Subject, given: Call) -> None:
        self.given = given
        self.axes = _axes(subject, given)
        self.call, graph = self._one_sample(subject)
        flow = follow_the_input(graph)
        self._special = {
            node.argument: _compared_with(node, graph) for node in graph.nodes if node.argument
        }
        self.vocabularies = self._vocabularies(flow)
        """For each argument that holds tokens, the ids that may be drawn for it."""
        self.contents = [*self.vocabularies, *(node.argument for node in flow.vectors)]
        """The arguments that the model reads as its input, unlike masks and positions."""
        indices = {lookup.ids.node.argument for lookup in flow.lookups.values()}
        self.padding_masks = [
            name
            for name, x in self.call.tensors.items()
            if is_mask(x) and name not in indices and x.numel() == self.axes.length(self.call, name)
        ]
        self.call = self.refilled(self.call)

    def refilled(self, call: Call, where: Mapping[str, Array] | None = None) -> Call:
        """With other contents: everywhere, or at some positions of some arguments."""
        changed = {}
        for name in self.contents if where is None else where:
            x = call.tensors[name]
            if name in self.vocabularies:
                ids = self.vocabularies[name].to(x.device, x.dtype)
                picks = torch.randint(len(ids), x.shape).to(x.device)
                fresh = torch.where(ids[picks] == x, ids[picks - 1], ids[picks])
                special = torch.tensor(self._special.get(name, []), dtype=x.dtype, device=x.device)
                fresh = torch.where(torch.isin(x, special) & (len(torch.unique(x)) > 1), x, fresh)
            else:
                spread = float(x.float().std().nan_to_num()) or 1.0
                fresh = (x.float().mean() + spread * torch.randn(x.shape).to(x.device)).to(x.dtype)
            changed[name] = fresh if where is None else self._at(name, where[name], fresh, x)
        return call.changed(changed)

    def own_padding(self) -> Padded | None:
        """That of the sample itself."""
        marks: dict[int, Array] = {}
        for _, pads in self._pads(self.call):
            marks[len(pads)] = marks.get(len(pads), False) | pads
        is_by_mask = any(name in self.padding_masks for name, _ in self._pads(self.call))
        return Padded(self.call, marks, is_by_mask) if marks else None

    def with_padding(self, causal: Collection[str]) -> Iterator[Padded]:
        """By the example's masks if it has any; or else by each id that the model looks for.

        No query sees the last keys of a `causal` sequence, so there the padding goes inside.
        """
        at_the_end = {self.axes.length(self.call, x) for x in self.contents if x not in causal}
        ids = dict.fromkeys(i for name in self.vocabularies for i in self._special.get(name, ()))
        for pad in [None] if self.padding_masks else list(ids)[:2]:
            marks, changed = {}, {}
            for name in self.padding_masks or self.vocabularies:
                x, length = self.call.tensors[name], self.axes.length(self.call, name)
                if length > 4 and (pad is None or pad in self._special.get(name, ())):
                    marks[length] = np.zeros(length, bool)
                    marks[length][slice(-2, None) if length in at_the_end else slice(1, 3)] = True
                    other = opposite(x) if pad is None else torch.full_like(x, pad)
                    changed[name] = self._at(name, marks[length], other, x)
            if changed:
                yield Padded(self.call.changed(changed), marks, pad is None)

    def real_positions(self, padded: Padded, name: str) -> Tensor | None:
        """None if that sequence has no padding."""
        pads = padded.marks.get(self.axes.length(padded.call, name)) if name else None
        return None if pads is None else torch.tensor(~pads)

    def _at(self, name: str, positions: Array, there: Tensor, elsewhere: Tensor) -> Tensor:
        shape = [-1 if axis in self.axes.positions[name] else 1 for axis in range(there.ndim)]
        return torch.where(
            torch.tensor(positions).reshape(shape).to(there.device), there, elsewhere
        )

    def _pads(self, call: Call) -> Iterator[tuple[str, Array]]:
        for name, x in call.tensors.items():
            if name in self.padding_masks:
                pads = x != _usual_value(self.given.tensors[name], self.axes.batch.get(name))
            elif name in self.vocabularies and x.numel() == self.axes.length(call, name):
                pads = torch.isin(x.cpu(), torch.tensor(self._special.get(name, []), dtype=x.dtype))
            else:
                continue
            if pads.any() and not pads.all():
                yield name, pads.flatten().cpu().numpy()

    def _one_sample(self, subject: Subject) -> tuple[Call, Graph]:
        """The first of the wanted sizes that the model accepts, and at last the example itself."""
        axes, given = self.axes, self.given
        one = axes.taken(given, _least_padded(given, axes), 1)
        lengths = {axes.length(one, name) for name in one.tensors} - {0}
        longer = [n for n in _LONGER if n > min(lengths, default=n) and axes.can_grow(one)]
        # Lengths that differ stay different, which tells their sequences apart.
        ranked = list(enumerate(sorted(lengths, reverse=True)))
        sizes = [
            {n: min(max(n, least - rank), LONGEST - rank) for rank, n in ranked}
            for least in (*longer, 0)
        ]
        for call in (*(axes.resized(one, size) for size in sizes), one):
            try:
                return call, subject.record(call)
            except Raised:
                continue
        self.axes = Axes({}, axes.positions)
        return given, subject.record(given)

    def _vocabularies(self, flow: Flow) -> dict[str, Tensor]:
        rows: dict[str, int] = {}
        for lookup in flow.lookups.values():
            for node in ancestors([lookup.ids.node]):
                x = self.call.tensors.get(node.argument)
                if x is not None and _hold_the_same(x, lookup.ids.value):
                    rows[node.argument] = min(rows.get(node.argument, 2**62), lookup.table.shape[0])
        # Positions and segments are looked up too, and stay as they are.
        tokens = [
            name
            for name, x in self.call.tensors.items()
            if name in rows
            and (
                x is leading_tensor(self.call)
                or (rows[name] > 16 and not counts_up(x) and name not in self._masks_only(rows))
            )
        ]
        found = {}
        for name in tokens:
            given = torch.unique(self.given.tensors[name])
            low, high = (given[0], given[-1] + 1) if len(given) >= 8 else (4, rows[name])
            ids = torch.arange(int(low) if int(high) - int(low) > 3 else 0, int(high))
            found[name] = ids[
                ~torch.isin(ids, torch.tensor(self._special.get(name, []), dtype=ids.dtype))
            ]
        return found

    def _masks_only(self, rows: Mapping[str, int]) -> list[str]:
        """A mask from which positions are counted shares its values with the first positions."""
        return [name for name in rows if is_mask(self.given.tensors[name])]


def first_sample(subject: Subject, call: Call) -> Call:
    """Or the whole call, if the model takes no other number of samples."""
    one = _axes(subject, call).taken(call, 0, 1)
    try:
        subject.run(one)
    except Raised:
        return call
    return one


def _hold_the_same(x: Tensor, y: Tensor) -> bool:
    """Most of the distinct values of each are among those of the other."""
    x, y = torch.unique(x), torch.unique(y).to(x.device)
    return bool(min(torch.isin(x, y).float().mean(), torch.isin(y, x).float().mean()) >= 0.5)


def _axes(subject: Subject, call: Call) -> Axes:
    """The samples lie on the first axis, unless only those on the second leave each other alone."""
    first, choices = leading_tensor(call), [Axes.of(call, 0)]
    if sequence_rank(first) != 2 or first.shape[0] == 1:
        return choices[0]
    choices.append(Axes.of(call, 1))
    if first.shape[1] == 1:
        return choices[0] if _keeps_apart(subject, call, choices[0]) else choices[1]
    return next((axes for axes in choices if _keeps_apart(subject, call, axes)), choices[0])


def _keeps_apart(subject: Subject, call: Call, axes: Axes) -> bool:
    """Whether changing either of two samples leaves about half of the result as it was."""
    pair = axes.resized(
        axes.taken(call, 0, 2), {n: min(n, LONGEST) for n in leading_tensor(call).shape}
    )
    name, x = next(item for item in pair.tensors.items() if item[1] is leading_tensor(pair))
    try:
        before = _largest_result(subject.record(pair))
        for sample in (0, 1):
            other = x.clone()
            part = other.select(axes.batch[name], sample)
            part.copy_(torch.randn_like(part) if x.is_floating_point() else (part - 1).abs())
            after = _largest_result(subject.record(pair.changed({name: other})))
            if ((after - before).abs() > 1e-5 * before.abs().max()).float().mean() > 0.55:
                return False
    except Raised:
        return False
    return True


def _largest_result(graph: Graph) -> Tensor:
    """The input of the last product, which every kind of head has, unless experts share it out."""
    taps = list(follow_the_input(graph).taps.values())
    if taps and not any(node.is_routed for node in graph.nodes):
        return taps[-1].input.value
    results = (view.value for view in graph.results if view and view.node.is_real)
    return max(results, key=torch.numel, default=torch.zeros(1))


def _least_padded(call: Call, axes: Axes) -> int:
    pads = torch.zeros(axes.samples(call))
    for name, axis in axes.batch.items():
        x = call.tensors[name]
        if is_mask(x) and len(axes.positions[name]) == 1 and x.shape[axis] == len(pads):
            pads += (x != _usual_value(x, axis)).movedim(axis, 0).flatten(1).sum(1).cpu()
    return int(pads.argmin())


def _usual_value(mask: Tensor, batch_axis: int | None) -> Tensor:
    """What a padding mask holds at real positions: that of a sample with no padding, or of most."""
    rows = mask[None] if batch_axis is None else mask.movedim(batch_axis, 0)
    rows = rows.flatten(1).cpu()
    whole = rows[(rows == rows[:, :1]).all(1)]
    return (whole if len(whole) else rows).flatten().double().mode().values.to(mask)


def _compared_with(argument: Node, graph: Graph) -> list[int]:
    """The ids that the model looks for in an argument, such as that of padding."""
    steps = (node.step for node in graph.nodes if argument in node.operands)
    tests = (step for step in steps if step and step.name in ("eq", "ne", "gt"))
    found = ((step.name, x) for step in tests for x in step.arguments if isinstance(x, int))
    return list(dict.fromkeys(x for name, x in found if name != "gt" or x == 0))
