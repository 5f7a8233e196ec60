"""Cutting the graph at its taps. What lies between them is a norm, a sum or a core.

A sum is linear in what taps, norms and cores give: the residual stream is made of sums. A core is
any other stretch, such as an attention or an activation.
"""

from collections.abc import Iterator

import torch

from transformer_conformance.observing.tracing.bypasses import with_bypasses_merged
from transformer_conformance.observing.tracing.graph import Graph, Node, View, ancestors, in_order
from transformer_conformance.observing.tracing.norm_search import find_norms, is_close, noise
from transformer_conformance.observing.tracing.stretch import NotReplayable, Stretch, between
from transformer_conformance.observing.tracing.taps import follow_the_input, readers_of


class Cut:
    def __init__(self, graph: Graph) -> None:
        self.graph, flow = graph, follow_the_input(graph)
        self.lookups, self.vectors = flow.lookups, flow.vectors
        returned = [v for v in graph.results if v and v.node.is_live and v.dtype.is_floating_point]
        used = ancestors(view.node for view in returned)
        taps = with_bypasses_merged(flow.taps, readers_of(graph.nodes))
        self.taps = {node: tap for node, tap in taps.items() if node in used}
        self.sources = {node: node.view for node in flow.vectors}
        self.sources |= {node: made.output for node, made in (flow.lookups | self.taps).items()}
        self.outputs = self._final(returned)
        """The results that no later result is computed from, without any loss."""

        ends = list(dict.fromkeys([*(tap.input for tap in self.taps.values()), *self.outputs]))
        end_nodes = {view.node for view in ends}
        self.nodes = in_order(ancestors(end_nodes, self._operands))
        self._readers = readers_of([node for node in self.nodes if node not in self.sources])
        self._readers = {node: self._readers.get(node, []) for node in self.nodes}
        self.norms = find_norms(self.nodes, self.sources, self._readers, end_nodes)
        self._linear = self._linear_in_sources()

        self._stream: dict[Node, int] = {}
        """The nodes of the sums, each with the number of times that it is read."""
        core_outputs = [view for end in ends for view in self._descend(end)]
        bypass = {node: norm.inputs[0] for node, norm in self.norms.items()}
        self.cores = {
            view.node: Stretch(view, self._input_of_core, bypass)
            for view in sorted(core_outputs, key=lambda view: view.node.order)
        }

    def is_in_stream(self, node: Node) -> bool:
        """Whether a sum reads it or makes it. Other norms lie within a core."""
        return node in self._stream

    def is_shared(self, node: Node) -> bool:
        """Whether the stream reads it more than once."""
        return self._stream.get(node, 0) > 1

    @property
    def read_by_cores(self) -> list[View]:
        """The states of the stream that a core takes, with no tap in between."""
        inputs = (view for core in self.cores.values() for view in core.inputs)
        return [view for view in inputs if view.node not in self.taps]

    def is_part(self, node: Node) -> bool:
        """Whether a source, a norm or a core makes it, and not a sum."""
        return node in self.sources or node in self.cores or node in self.norms

    def sum_at(self, view: View) -> Stretch:
        """The sum that gives `view`, from parts and from sums that others read too."""

        def input_at(node: Node) -> View | None:
            if node in self.sources:
                return self.sources[node]
            if node in self.cores:
                return self.cores[node].output
            is_shared = self.is_shared(node) and node is not view.node
            return node.view if node in self.norms or is_shared else None

        return Stretch(view, input_at)

    def _input_of_core(self, node: Node) -> View | None:
        return self.sources.get(node) or (node.view if node in self._stream else None)

    def _operands(self, node: Node) -> list[Node]:
        return [] if node in self.sources else node.live_operands

    def _final(self, returned: list[View]) -> list[View]:
        """Leaves out caches, attention weights and hidden states, which come before a later tap."""
        feeding = ancestors((tap.input.node for tap in self.taps.values()), self._operands)
        last = [n for n in self.sources if n not in feeding and (n in self.taps or not self.taps)]

        def is_final(view: View) -> bool:
            return not ancestors([view.node], self._operands).isdisjoint(last)

        final = [view for view in returned if view.size > 1 and is_final(view)]
        reached = ancestors((view.node for view in final), self._operands)
        return final + [self.sources[n] for n in last if n in self.taps and n not in reached]

    def _linear_in_sources(self) -> set[Node]:
        """The nodes into which a source passes through linear operations and norms alone."""
        found = set(self.sources)
        for node in self.nodes:
            if node in self.norms:
                passes = self.norms[node].inputs[0].node in found
            else:
                passes = not found.isdisjoint(self._operands(node)) and _is_linear(node)
            if passes:
                found.add(node)
        return found

    def _follows_cores(self, node: Node, is_end: bool) -> bool:
        """Whether a norm or a sum makes it from the outputs of cores, and is no part of those.

        Right before a tap, a norm belongs to its core, unless the stream reads that core too.
        """
        if node in self.norms:
            norm = self.norms[node]
            return not is_end or not set(self._readers[norm.inputs[0].node]) <= set(norm.nodes)
        if len(node.live_operands) == 1:
            (operand,) = node.live_operands
            if operand.view.size != node.view.size or not _is_linear(node):
                return False
            return _adds_a_table(operand, node) or self._follows_cores(operand, is_end)
        return not is_end and self._adds_cores(node)

    def _adds_cores(self, node: Node) -> bool:
        """The terms of a mixture of experts share their router, and so make one core."""
        sizes = [len(operand.value) for operand in node.live_operands]
        if len(sizes) < 2 or set(sizes) != {len(node.value)} or not _is_linear(node):
            return False
        read = [ancestors([x], self._operands) & self.sources.keys() for x in node.live_operands]
        return not set.intersection(*read)

    def _descend(self, end: View) -> Iterator[View]:
        """Walks back from `end` through sums and norms, and gives the cores that it meets."""
        waiting = [end]
        while waiting:
            view = waiting.pop()
            node = view.node
            if node not in self._linear and not self._follows_cores(node, view is end):
                yield view if view.size == node.view.size else node.view
                continue
            self._stream[node] = self._stream.get(node, 0) + 1
            if self._stream[node] > 1 or node in self.sources or not node.step:
                continue
            reads = self.norms[node].inputs if node in self.norms else node.step.reads
            waiting += {read.node: read for read in reads if read.node.is_live}.values()


def _adds_a_table(operand: Node, node: Node) -> bool:
    """As positions are added to what a front end of convolutions gives."""
    table = between(operand.view, node.view)(0 * noise(operand.view))
    return bool((table != table[0]).any())


def _is_linear(node: Node) -> bool:
    """Whether its one operation is linear in its live operands, but for a constant."""
    if not node.is_real or not all(operand.is_real for operand in node.live_operands):
        return False
    if node.view.dtype.is_complex or any(x.value.is_complex() for x in node.live_operands):
        return False
    stretch = Stretch(node.view, lambda other: None if other is node else other.view)
    if not node.view.size or not all(view.size for view in stretch.inputs):
        return bool(node.view.size)
    x, y = ([30 * noise(view) for view in stretch.inputs] for _ in range(2))
    gains = {p: 1 + torch.rand(len(p.value), dtype=torch.float64) for p in stretch.parameters}
    try:
        middle = stretch(*((a + b) / 2 for a, b in zip(x, y, strict=True)), parameters=gains)
        return is_close(stretch(*x, parameters=gains) + stretch(*y, parameters=gains), 2 * middle)
    except NotReplayable:
        return False
