"""Telling what each stretch of one call is, and judging each by itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.activations import (
    Activation,
    judge_activation,
    judge_probabilities,
    treats_positions_alone,
)
from transformer_conformance.observing.parts.attention import (
    Attention,
    explain_attention,
    judge_sound_attention,
    measure_attention,
)
from transformer_conformance.observing.parts.attention_form import AttentionForm, Columns, Padding
from transformer_conformance.observing.parts.experts import Experts, judge_experts
from transformer_conformance.observing.parts.norms import Norm, judge_norm
from transformer_conformance.observing.parts.other_cores import copies_its_values, is_shared_gate
from transformer_conformance.observing.parts.products import judge_product
from transformer_conformance.observing.parts.randomness import judge_randomness
from transformer_conformance.observing.tracing.cutting import Cut
from transformer_conformance.observing.tracing.graph import Node, ancestors
from transformer_conformance.observing.tracing.norm_search import noise
from transformer_conformance.observing.tracing.stretch import NotReplayable, Stretch
from transformer_conformance.observing.tracing.taps import is_mask, opposite


class Anatomy:
    """Each kind of part, by the node that it makes."""

    def __init__(self, cut: Cut, padding: Padding, ledger: Ledger) -> None:
        self.cut, self.padding, self.ledger = cut, padding, ledger
        self.norms: dict[Node, Norm] = {}
        self.attentions: dict[Node, Attention] = {}
        self.activations: dict[Node, Activation] = {}
        self.experts: dict[Node, Experts] = {}
        self.gates: dict[Node, Node] = {}
        """For each gate on a shared expert, the tap whose output it scales."""
        self.output_forms: dict[Node, str] = {}
        self._unconfirmed: dict[Node, AttentionForm | None] = {}

    def judge_all(self) -> None:
        for tap in self.cut.taps.values():
            judge_product(tap, self.ledger)
        self._judge_cores(self._judge_core)
        # What a norm does in a part of no known kind cannot be called wrong.
        foreign = {node for core in self.unknown_cores for node in core.bypassed}
        # A model may scale its result to length 1, as one that embeds sentences does.
        feeding = ancestors(tap.input.node for tap in self.cut.taps.values() if tap.input.rows > 1)
        ending = (node for node in self.cut.norms if node not in feeding and self.attentions)
        foreign |= {node for node in ending if _scales_to_length_1(self.cut.norms[node])}
        for node, stretch in self.cut.norms.items():
            with self._replaying(stretch):
                if node not in foreign and (norm := judge_norm(stretch, self.ledger)):
                    self.norms[node] = norm

    @property
    def unknown_cores(self) -> list[Stretch]:
        known = {
            *self.attentions,
            *self.activations,
            *self.experts,
            *self.gates,
            *self.output_forms,
        }
        return [core for node, core in self.cut.cores.items() if node not in known]

    def judge_attentions(self) -> None:
        """For a second call, in which only the masks are new."""

        def judge(node: Node, stretch: Stretch) -> None:
            if not stretch.is_routed and not treats_positions_alone(stretch):
                self._judge_mixer(node, stretch)

        self._judge_cores(judge)

    def _judge_cores(self, judge: Callable[[Node, Stretch], None]) -> None:
        for node, stretch in self.cut.cores.items():
            with self._replaying(stretch):
                if stretch.is_random:
                    judge_randomness(stretch, self.ledger)
                else:
                    judge(node, stretch)
        # A sound layer shows what a faulty one was meant to be, so those come last.
        sound = list(self.attentions.values())
        unexplained: set[object] = set()
        for node, measured in self._unconfirmed.items():
            stretch = self.cut.cores[node]
            # The search is slow, and would end alike in every layer that runs the same code.
            code = tuple((x.place.file, x.place.line, x.view.shape) for x in stretch.nodes)
            with self._replaying(stretch):
                faults_so_far = sum(bool(x.faults) for x in self.ledger.departures)
                searches = code not in unexplained
                found = explain_attention(
                    stretch, measured, sound, searches, self.padding, self.ledger
                )
                if sum(bool(x.faults) for x in self.ledger.departures) == faults_so_far:
                    unexplained.add(code)
                if found:
                    self.attentions[node] = found
                else:
                    self.ledger.cannot_judge("a mixing of positions", stretch.place)
        self.attentions = dict(sorted(self.attentions.items(), key=lambda item: item[0].order))

    def _judge_core(self, node: Node, stretch: Stretch) -> None:
        if experts := judge_experts(stretch, self.cut, self.ledger):
            self.experts[node] = experts
        elif self._is_attention_once_inverted(node, stretch):
            self.ledger.breaks("MSK-2", "the mask hides every key", stretch.place, "mask-inverted")
        elif not treats_positions_alone(stretch):
            if stretch.is_routed:
                self.ledger.cannot_judge("a choice that depends on the values", stretch.place)
            self._judge_mixer(node, stretch)
        elif self._reads_products(stretch) and (
            activation := judge_activation(stretch, self.ledger)
        ):
            self.activations[node] = activation
        elif stretch.output in self.cut.outputs and (
            form := judge_probabilities(stretch, self.ledger)
        ):
            self.output_forms[node] = form
        elif gated := is_shared_gate(stretch):
            self.gates[node] = gated
        elif copies_its_values(stretch) and stretch.output.rows > 1:
            message = "each query sees only its own position"
            self.ledger.breaks("MHA-1", message, stretch.place, "attends-across-batch")
        else:
            self.ledger.cannot_judge("a function of each position", stretch.place)

    def _reads_products(self, stretch: Stretch) -> bool:
        """A gate's two factors are products of one state. Other pairs are something else."""
        taps = [self.cut.taps.get(view.node) for view in stretch.inputs]
        if len(taps) == 1:
            return True
        states = [tap.input.value for tap in taps if tap]
        return len(states) == len(taps) and all(
            x.shape == states[0].shape and x.equal(states[0]) for x in states
        )

    def _is_attention_once_inverted(self, node: Node, stretch: Stretch) -> bool:
        """Under a mask that hides every key, the queries have no effect for a probe to read."""
        uniform = [x for x in stretch.constants if _is_uniform_mask(x)]
        if not uniform or not _ignores_most_inputs(stretch):
            return False
        stored = {mask: mask.value for mask in uniform}
        for mask in uniform:
            mask.value = opposite(mask.value)
        form, is_confirmed = measure_attention(stretch, self.padding)
        if form and is_confirmed:
            self.attentions[node] = judge_sound_attention(stretch, form, self.ledger)
            return True
        for mask, value in stored.items():
            mask.value = value
        return False

    def _judge_mixer(self, node: Node, stretch: Stretch) -> None:
        form, is_confirmed = measure_attention(stretch, self.padding)
        if form and form.columns.is_absorbed:
            form = replace(form, absorbed=self._widening(stretch, form.columns))
        if form and is_confirmed:
            self.attentions[node] = judge_sound_attention(stretch, form, self.ledger)
        elif not stretch.is_routed:
            self._unconfirmed[node] = form

    def _widening(self, stretch: Stretch, columns: Columns) -> int:
        """By how much the product that has a matrix for each head widens that head's query."""
        taps = (self.cut.taps.get(view.node) for view in stretch.inputs)
        wanted = columns.value.numel()
        tap = next((tap for tap in taps if tap and tap.output.width == wanted), None)
        return (wanted - tap.input.width) // columns.heads if tap else 0

    @contextmanager
    def _replaying(self, stretch: Stretch) -> Iterator[None]:
        try:
            yield
        except (NotReplayable, ValueError, IndexError, RuntimeError) as error:
            self.ledger.cannot_judge(
                f"a stretch that the probes cannot read ({error})", stretch.place
            )


def _is_uniform_mask(node: Node) -> bool:
    x = node.value
    is_given = any(source.argument for source in ancestors([node]))
    return len(x) > 1 and is_given and is_mask(x) and bool((x == x[0]).all())


def _ignores_most_inputs(stretch: Stretch) -> bool:
    inputs = [noise(view).requires_grad_() for view in stretch.inputs]
    output = stretch(*inputs)
    if not output.requires_grad:
        return True
    gradients = torch.autograd.grad(output, inputs, torch.rand_like(output), materialize_grads=True)
    idle = torch.cat([~x.nan_to_num().any(0) for x in gradients])
    return bool(idle.float().mean() > 0.3)


def _scales_to_length_1(norm: Stretch) -> bool:
    lengths = norm(noise(norm.inputs[0])).norm(dim=1)
    return not norm.parameters and bool(((lengths - 1).abs() < 1e-3).all())
