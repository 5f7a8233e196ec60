"""The model as a whole: its stacks, and what lies before, between and after them."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from transformer_conformance.observing.parts.anatomy import Anatomy
from transformer_conformance.observing.parts.attention import Attention
from transformer_conformance.observing.parts.embeddings import (
    judge_constant,
    judge_gain,
    judge_tying,
)
from transformer_conformance.observing.parts.experts import judge_dispatch
from transformer_conformance.observing.parts.layers import judge_likeness, judge_order
from transformer_conformance.observing.parts.masks import (
    Sight,
    judge_dropped_masks,
    judge_padding,
    judge_sight,
    judge_stack_masks,
)
from transformer_conformance.observing.parts.norms import Norm
from transformer_conformance.observing.parts.randomness import judge_randomness
from transformer_conformance.observing.parts.siblings import judge_siblings
from transformer_conformance.observing.parts.stacks import Stacks
from transformer_conformance.observing.parts.sums import Sum, Sums
from transformer_conformance.observing.parts.wiring import Sublayer, Wiring, judge_wiring
from transformer_conformance.observing.tracing.graph import Node, Place, View, ancestors
from transformer_conformance.observing.tracing.taps import Lookup, counts_up

Declared = Callable[[Place], str]
"""Why the attention at a place is meant to be causal, if anything says so."""


@dataclass
class Stack:
    sublayers: list[Sublayer] = field(default_factory=list)
    sights: dict[Attention, Sight] = field(default_factory=dict)
    norms: list[Norm] = field(default_factory=list)
    positions: str = ""
    hides_padding: bool = False

    @property
    def is_causal(self) -> bool:
        return any(sight.kind == "causal" for sight in self.sights.values())


class Architecture:
    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy, self.cut, self.ledger = anatomy, anatomy.cut, anatomy.ledger
        self.sums = Sums(self.cut)
        self.parts = Stacks(anatomy, self.sums)
        self.stacks: dict[int, Stack] = defaultdict(Stack)
        self.mixes_outside_attention = False
        """Whether a convolution or the like, perhaps before the first layer, reads neighbours."""
        self.ending: list[str] = []
        """What was measured after the last stack."""

    def judge_masks(self, declared: Declared) -> None:
        anatomy, parts, ledger = self.anatomy, self.parts, self.ledger
        readers: dict[int, list[Attention]] = defaultdict(list)
        for attention in anatomy.attentions.values():
            number = parts.stack_of(attention.source(attention.form.columns.key))
            if parts.is_reversed(attention):
                message = "the queries come from the encoder, and the keys from the decoder"
                ledger.breaks("DEC-1", message, attention.place, "cross-roles")
                continue
            readers[number].append(attention)
            if not parts.is_cross(attention):
                self.stacks[number].sights[attention] = judge_sight(
                    attention, anatomy.padding, ledger
                )
        for number, attentions in readers.items():
            stack = self.stacks[number]
            reasons = (declared(attention.place) for attention in stack.sights)
            judge_stack_masks(stack.sights, next(filter(None, reasons), ""), ledger)
            stack.hides_padding = judge_padding(attentions, anatomy.padding, ledger)
            windows = [(sight.window, x.place) for x, sight in stack.sights.items() if sight.window]
            judge_siblings("the window", windows, ledger, _window_fault)
        judge_dropped_masks(self.cut.graph, anatomy.attentions.values(), ledger)

    def judge_the_rest(self) -> None:
        wiring = Wiring(self.cut, self.sums, self.parts.sublayers)
        wiring.connect()
        for sublayer in self.parts.sublayers:
            earlier = self.stacks[sublayer.stack].sublayers
            follows_attention = bool(earlier) and isinstance(earlier[-1].part, Attention)
            # Two products that stand beside no residual connection may be a head.
            if sublayer.role != "feed-forward" or sublayer.has_residual or follows_attention:
                earlier.append(sublayer)
        self._judge_sums()
        for experts in self.anatomy.experts.values():
            inner = (self.cut.cores.get(tap.input.node) for tap in experts.writers)
            firsts = [self.parts.first_taps(core.output.node) if core else [] for core in inner]
            judge_dispatch(experts, firsts, self.ledger)
        for stack in self.stacks.values():
            self._judge_stack(stack)
        self._judge_entries(wiring, scales_logits=self._judge_ending())

    def _judge_stack(self, stack: Stack) -> None:
        sublayers = stack.sublayers
        if len(sublayers) == 1 and not sublayers[0].has_residual:
            return  # The model is this one part.
        nodes = dict.fromkeys(node for x in sublayers for node in x.norms.values())
        stack.norms = [self.anatomy.norms[node] for node in nodes if node in self.anatomy.norms]
        judge_wiring(sublayers, self.ledger)
        judge_order(sublayers, self.parts, self.ledger)
        judge_likeness(sublayers, stack.norms, self.parts, self.ledger)
        attends_ahead = stack.sights and all(
            x.kind == "bidirectional" for x in stack.sights.values()
        )
        has_tokens = any(node.order == x.stack for node in self.cut.lookups for x in sublayers[:1])
        crossing = [x for x in sublayers if x.role == "cross-attention"]
        if has_tokens and attends_ahead and crossing and not self.ledger.is_broken("DEC-1"):
            message, place = "the decoder sees its later tokens", next(iter(stack.sights)).place
            choice = "attention_mask", "other"
            self.ledger.differs(
                "MSK-4", message, place, "causality-missing", choice=choice, must_be_declared=True
            )

    def _judge_sums(self) -> None:
        """Their constants, and any that move values between positions."""
        anatomy, ledger = self.anatomy, self.ledger
        before_attention, after_attention = ancestors(anatomy.attentions), set(anatomy.attentions)
        for node in self.cut.graph.nodes:
            if not after_attention.isdisjoint(node.live_operands):
                after_attention.add(node)
        inner = before_attention & after_attention
        for tap in self.cut.taps.values():
            self.mixes_outside_attention |= tap.mixes_positions
            if tap.mixes_positions and tap.output.node in inner:
                ledger.cannot_judge("a convolution", tap.step.place)
        for added in list(self.sums.measured.values()):
            stretch, output = added.stretch, added.stretch.output
            ledger.covers(stretch.parameters)
            self.mixes_outside_attention |= added.is_rearranged and output.node in before_attention
            if stretch.is_random:
                judge_randomness(stretch, ledger)
            elif stretch.is_routed and any(map(self._is_an_experts_output, stretch.inputs)):
                message, choice = "the experts' outputs have no weights", ("routing", "other")
                ledger.differs("MOE-1", message, stretch.place, "experts-unweighted", choice=choice)
            elif added.is_rearranged and output.node in inner and not self._only_selects(added):
                ledger.cannot_judge("a linear mixing of positions", stretch.place)
            elif added.constant is not None:
                has_tokens = not self.cut.lookups.keys().isdisjoint(self.parts.origins[output.node])
                if kind := judge_constant(added, anatomy.padding, has_tokens, ledger):
                    self.stacks[self.parts.stack_of(output.node)].positions = kind

    def _is_an_experts_output(self, view: View) -> bool:
        """Whether the last product of a feed-forward network makes it, from chosen rows."""
        tap = self.cut.taps.get(view.node)
        if not tap or tap.input.node not in self.anatomy.activations:
            return False
        firsts = self.parts.first_taps(tap.input.node)
        return any(self.cut.sum_at(first.input).is_routed for first in firsts)

    def _only_selects(self, added: Sum) -> bool:
        """Some columns of each row, or the rows for an expert, which are judged with it."""
        stretch = added.stretch
        if stretch.is_routed:
            return bool(self.anatomy.experts)
        (first, *others), output = stretch.inputs, stretch.output
        return not others and first.rows == output.rows and first.width > output.width

    def _judge_entries(self, wiring: Wiring, scales_logits: bool) -> None:
        for number, stack in list(self.stacks.items()):
            node = next((node for node in self.cut.lookups if node.order == number), None)
            if not node or not stack.sublayers:
                continue
            state = wiring.first_state_with(node)
            lookups = {n: self.cut.lookups[n] for n in state if n in self.cut.lookups}
            if not lookups:
                continue
            self.ledger.covers(p for x in lookups.values() for p in x.table.node.parameters)
            counting = [n for n, x in lookups.items() if len(lookups) > 1 and _are_positions(x)]
            if counting:
                stack.positions = "learned positions"
            tokens = max(lookups, key=lambda n: (n not in counting, lookups[n].table.shape[0]))
            is_fixed = stack.positions == "sinusoids"
            if scales_logits and state[tokens] == 1:
                self.ledger.holds("EMB-1")
                self.ledger.chooses("embedding_gain", "logits")
            else:
                judge_gain(lookups[tokens], state[tokens], is_fixed, tokens.place, self.ledger)
            knows_order = stack.positions or any(x.rotary or x.bias for x in stack.sights)
            is_certain = all(x.is_sound for x in stack.sights) and not self.ledger.unknown_parts
            if stack.sights and is_certain and not knows_order:
                message, choice = "nothing tells it the positions", ("position_table", "absent")
                self.ledger.differs(
                    "POS-1", message, tokens.place, "positions-missing", choice=choice
                )

    def _judge_ending(self) -> bool:
        """The last product, and the factors on what any product reads.

        Gives whether the logits are divided by √d_model, as in T5.
        """
        ledger, taps = self.ledger, list(self.cut.taps.values())
        lookups = list(self.cut.lookups.values())
        head = taps[-1] if taps and lookups else None
        if head and (tying := judge_tying(head, lookups, ledger)):
            self.ending.append(tying)
        factor = 1.0
        for view in (*(tap.input for tap in taps), *self.cut.outputs, *self.cut.read_by_cores):
            terms = self.sums.terms(view)
            if len(terms) != 1 or terms.keys() & self.cut.lookups.keys():
                continue
            ((part, own),) = terms.items()
            if head and (view is head.input or part is head.output.node):
                factor *= own
            elif own != 1 and not self._is_entry(part):
                message = f"what a product reads is multiplied by {own:g}"
                choice = "weight_multiplier", abs(own)
                ledger.differs("MOD-1", message, view.node.place, choice=choice, constant=own)
        is_root = bool(head and math.isclose(factor, head.input.width**-0.5, rel_tol=1e-2))
        if head and factor != 1:
            if not is_root:
                message = f"the logits are multiplied by {factor:.4g}"
                choice = "logit_multiplier", abs(factor)
                ledger.differs("MOD-1", message, head.step.place, choice=choice, constant=factor)
            self.ending.append(f"logits times {factor:.4g}")
        for node, activation in self.anatomy.activations.items():
            if activation.function == "cap" and self.cut.cores[node].output in self.cut.outputs:
                ledger.chooses("logit_cap", activation.limit)
                self.ending.append(f"logits capped at {activation.limit:g}")
        for form in dict.fromkeys(self.anatomy.output_forms.values()):
            self.ending.append(f"gives {form.replace('_', '-')}")
            if form == "log_probabilities":
                ledger.chooses("output_form", form)
        return is_root

    def _is_entry(self, part: Node) -> bool:
        """Vectors that enter a stack may be scaled as embeddings are."""
        return ancestors([part]).isdisjoint(self.anatomy.attentions)


def _are_positions(lookup: Lookup) -> bool:
    """Padding and packed documents break the count, but it still rises by 1 in many places."""
    ids = lookup.ids.value.flatten()
    return counts_up(ids) or int((ids.diff() == 1).sum()) > max(4, len(torch.unique(ids)) / 2)


def _window_fault(odd: object, usual: object) -> str:
    is_off_by_one = isinstance(odd, int) and isinstance(usual, int) and abs(odd - usual) == 1
    return "window-off-by-one" if is_off_by_one else ""
