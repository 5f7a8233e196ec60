"""From single parts to sub-layers, and from those to the stacks of a model."""

from collections.abc import Iterable
from functools import cached_property

from transformer_conformance.observing.parts.anatomy import Anatomy
from transformer_conformance.observing.parts.attention import Attention
from transformer_conformance.observing.parts.sums import Sums
from transformer_conformance.observing.parts.wiring import Sublayer
from transformer_conformance.observing.tracing.graph import Node, View
from transformer_conformance.observing.tracing.taps import Tap

Origins = frozenset[Node]
"""The lookups and given vectors that a value is computed from. They tell the sequences apart."""


class Stacks:
    def __init__(self, anatomy: Anatomy, sums: Sums) -> None:
        self.anatomy, self.cut, self.sums = anatomy, anatomy.cut, sums
        self.origins: dict[Node, Origins] = {}
        for node in self.cut.graph.nodes:
            if node.is_live:
                inherited = [self.origins[operand] for operand in node.live_operands]
                self.origins[node] = frozenset().union(*inherited) or frozenset([node])
        self._readers: dict[Node, list[Tap]] = {}
        """For each part, the taps that read it and nothing else."""
        for tap in self.cut.taps.values():
            if len(terms := sums.terms(tap.input)) == 1:
                self._readers.setdefault(next(iter(terms)), []).append(tap)

    def queried(self, attention: Attention) -> Origins:
        return self.origins[attention.source(attention.form.columns.query)]

    def attended(self, attention: Attention) -> Origins:
        return self.origins[attention.source(attention.form.columns.key)]

    def is_cross(self, attention: Attention) -> bool:
        is_square = len(set(attention.form.allowed.shape)) == 1
        return not is_square or self.queried(attention) != self.attended(attention)

    def is_reversed(self, attention: Attention) -> bool:
        """Whether its keys have already read the sequence that its queries come from."""
        return self.queried(attention) < self.attended(attention)

    @cached_property
    def memory(self) -> Origins:
        """What any cross-attention reads."""
        crossing = filter(self.is_cross, self.anatomy.attentions.values())
        read = (self.attended(x) - self.queried(x) for x in crossing if not self.is_reversed(x))
        return frozenset().union(*read)

    def stack_of(self, node: Node) -> int:
        """Stacks are numbered by where their own input begins."""
        own = self.origins[node] - self.memory or self.origins[node]
        return min(origin.order for origin in own)

    def writer(self, node: Node) -> Tap | None:
        """The one tap that reads a core, perhaps through a norm."""
        readers = self._readers.get(node, [])
        return readers[0] if len(readers) == 1 else None

    def first_taps(self, core: Node) -> list[Tap]:
        inputs = (self.cut.taps.get(view.node) for view in self.cut.cores[core].inputs)
        return [tap for tap in inputs if tap]

    def read_by(self, node: Node) -> View:
        """What the tap that makes `node` reads; or `node`, where no tap does."""
        return self.cut.taps[node].input if node in self.cut.taps else node.view

    @cached_property
    def sublayers(self) -> list[Sublayer]:
        found = [
            *self._attentions(),
            *self._experts(),
            *self._feed_forwards(),
            *self._linear_pairs(),
        ]
        followed = {self.cut.cores[node].inputs[0].node: node for node in self.anatomy.activations}
        for sublayer in found:
            if sublayer.written in followed and not self.writer(followed[sublayer.written]):
                sublayer.written = followed[sublayer.written]
            sublayer.stack = self.stack_of(sublayer.reads.node)
        return sorted(found, key=lambda sublayer: sublayer.written.order)

    def _attentions(self) -> Iterable[Sublayer]:
        for node, attention in self.anatomy.attentions.items():
            role = "cross-attention" if self.is_cross(attention) else "self-attention"
            reads = self.read_by(attention.source(attention.form.columns.query))
            writer = self.writer(node)
            if writer and attention.form.columns.is_absorbed:  # The values' matrix comes first.
                writer = self.writer(writer.output.node)
            written = writer.output.node if writer else node
            yield Sublayer(role, reads, written, attention.place, attention)

    def _experts(self) -> Iterable[Sublayer]:
        for node, experts in self.anatomy.experts.items():
            yield Sublayer("experts", experts.router.input, node, experts.place, experts)

    def _feed_forwards(self) -> Iterable[Sublayer]:
        within_experts = {tap for x in self.anatomy.experts.values() for tap in x.writers}
        gates = {scaled: gate for gate, scaled in self.anatomy.gates.items()}
        for node, activation in self.anatomy.activations.items():
            firsts, writer = self.first_taps(node), self.writer(node)
            if not (firsts and writer) or writer in within_experts:
                continue
            if writer.output.width == firsts[0].input.width:
                written = gates.get(writer.output.node, writer.output.node)
                place = activation.place
                yield Sublayer("feed-forward", firsts[0].input, written, place, activation)

    def _linear_pairs(self) -> Iterable[Sublayer]:
        """A product that widens, and one that narrows again, with nothing in between."""
        in_cores = {view.node for core in self.cut.cores.values() for view in core.inputs}
        for node, first in self.cut.taps.items():
            second = self.writer(node)
            if node in in_cores or first.input.node in self.anatomy.attentions:
                continue
            if not second or second.input.size != first.output.size:
                continue
            if first.output.width > first.input.width == second.output.width:
                place = second.step.place
                yield Sublayer("feed-forward", first.input, second.output.node, place, None)
