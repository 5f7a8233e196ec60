"""One of the two models: its recorded call, cut into stages at the states of its stream."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from transformer_conformance.observing.calls import Call
from transformer_conformance.observing.example import first_sample
from transformer_conformance.observing.laws.outputs import Outputs
from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.anatomy import Anatomy
from transformer_conformance.observing.parts.architecture import Architecture
from transformer_conformance.observing.parts.wiring import Sublayer
from transformer_conformance.observing.subject import Subject
from transformer_conformance.observing.tracing.cutting import Cut
from transformer_conformance.observing.tracing.graph import Node, View, ancestors, in_order
from transformer_conformance.observing.tracing.stretch import Stretch


@dataclass(frozen=True, eq=False)
class Stage:
    """All that lies between a state and the earlier ones that it is computed from."""

    state: View
    stretch: Stretch | None
    """None for the embeddings, which have no earlier state."""
    nodes: frozenset[Node]
    sublayers: tuple[Sublayer, ...]


class Side:
    def __init__(self, model: nn.Module, call: Call) -> None:
        self.model, subject = model, Subject(model)
        self.ledger = Ledger({}, is_published=True)
        with subject.on_loan(0, fills_blanks=False):
            self.cut = Cut(subject.record(first_sample(subject, call)))
            self.anatomy = Anatomy(self.cut, {}, self.ledger)
            self.anatomy.judge_all()
            self.architecture = Architecture(self.anatomy)
            self.architecture.judge_masks(lambda place: "")
            self.architecture.judge_the_rest()
        self.result = Outputs(subject, self.cut).view
        stacks = self.architecture.stacks.values()
        self.sublayers = [sublayer for stack in stacks for sublayer in stack.sublayers]
        read = ancestors([self.result.node])
        nodes = in_order((set(self._states()) & read) - {self.result.node})
        # The encoder's come first, even if the decoder's input is embedded before it runs.
        parts = self.architecture.parts
        nodes.sort(key=lambda node: not parts.origins[node] <= parts.memory)
        self.states = [*(node.view for node in nodes), self.result]
        dtypes = [node.value.dtype for node in self.cut.graph.nodes if node.parameter]
        real = (x for x in (*dtypes, torch.float32) if x.is_floating_point)
        self.dtype = max(real, key=lambda dtype: torch.finfo(dtype).eps)
        """The coarsest that its weights are stored in."""

    def stage(self, state: View, known: Mapping[Node, Tensor]) -> Stage:
        """From the states in `known`."""
        earlier = {x.node: x for x in self.states if x.node in known}
        nodes = ancestors([state.node], lambda node: [] if node in earlier else node.live_operands)
        stretch = Stretch(state, earlier.get) if nodes & earlier.keys() else None
        own = frozenset(nodes - earlier.keys())
        return Stage(state, stretch, own, tuple(x for x in self.sublayers if x.written in own))

    def name_of(self, stage: Stage, sublayer: Sublayer | None = None) -> str:
        """As the spec names it, such as decoder.2.feed_forward."""
        is_block = not sublayer and len({x.role for x in stage.sublayers} - {"experts"}) > 1
        sublayer = sublayer or next(reversed(stage.sublayers), None)
        number = sublayer.stack if sublayer else self.architecture.parts.stack_of(stage.state.node)
        stack = self.architecture.stacks[number]
        crosses = any(x.role == "cross-attention" for x in stack.sublayers)
        prefix = "decoder" if stack.is_causal or crosses else "encoder"
        if sublayer:
            before = stack.sublayers[: stack.sublayers.index(sublayer) + 1]
            layer = max(0, sum(x.role == "self-attention" for x in before) - 1)
            role = "feed_forward" if sublayer.role == "experts" else sublayer.role
            return f"{prefix}.{layer}" + ("" if is_block else f".{role.replace('-', '_')}")
        if stage.stretch and not stack.sublayers:
            return stage.state.node.place.module or "logits"
        if not stack.sublayers or stack.sublayers[0].written.order > stage.state.node.order:
            return f"{prefix}.input_norm" if stage.stretch else f"{prefix}.input"
        if stage.state is self.result and not stage.nodes.isdisjoint(self.cut.taps):
            return "logits"
        is_last = stack.sublayers[-1].written.order < stage.state.node.order
        return f"{prefix}_norm" if is_last else stage.state.node.place.module

    def _states(self) -> Iterator[Node]:
        """What a residual connection carries, and what the last one gives."""
        cut, sums = self.cut, self.architecture.sums
        inner = {norm for x in self.sublayers for norm in x.norms.values()}
        yield from (x.norms["sum"] for x in self.sublayers if "sum" in x.norms)
        for node in cut.nodes:
            if node in cut.norms and cut.is_in_stream(node):
                (entry,) = cut.norms[node].inputs
                if cut.is_shared(entry.node):
                    continue  # The stream goes past this norm.
                if node not in inner and len(sums.terms(entry)) > 1:
                    yield entry.node
            if cut.is_shared(node) and node not in cut.taps:
                yield node
