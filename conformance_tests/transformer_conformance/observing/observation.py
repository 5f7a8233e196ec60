"""One model, from its example to a full ledger."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from types import FrameType

from torch import nn

from transformer_conformance.observing import declarations
from transformer_conformance.observing.accounting import (
    account_for_arguments,
    account_for_parameters,
    methods_never_run,
)
from transformer_conformance.observing.calls import Call
from transformer_conformance.observing.description import describe, structural_variants
from transformer_conformance.observing.example import Example, Padded
from transformer_conformance.observing.laws import generating, independence, paths
from transformer_conformance.observing.laws.outputs import Outputs
from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.anatomy import Anatomy
from transformer_conformance.observing.parts.architecture import Architecture, Stack
from transformer_conformance.observing.subject import Subject
from transformer_conformance.observing.tracing.cutting import Cut
from transformer_conformance.observing.tracing.graph import Graph, Place, ancestors
from transformer_conformance.observing.tracing.stretch import NotReplayable
from transformer_conformance.records.exceptions import Raised, Unverifiable


class Observation:
    """Use it while the subject is on loan."""

    def __init__(self, subject: Subject, call: Call, ledger: Ledger) -> None:
        self.subject, self.model, self.ledger = subject, subject.model, ledger
        self._has_declarations = declarations.is_from_transformers(self.model)
        if self._has_declarations:
            call = declarations.with_attention_mask(self.model, call)
        self.example = Example(subject, call)
        ledger.has_several_samples = not self.example.axes.batch
        self._ran: set[object] = set()
        with _noting_calls(self._ran):
            self.cut = Cut(subject.record(self.example.call))
        if not any(view and view.node.is_live for view in self.cut.graph.results):
            raise Unverifiable("no tensor in its result is computed from the example by PyTorch")
        self.padded = self.example.own_padding()
        self.anatomy = Anatomy(self.cut, self.padded.marks if self.padded else {}, ledger)
        self.outputs = Outputs(subject, self.cut)
        self._graphs: list[Graph] = [self.cut.graph]

    def judge(self) -> None:
        ledger = self.ledger
        self.anatomy.judge_all()
        self.architecture = architecture = Architecture(self.anatomy)
        with self._reading("the masks"):
            architecture.judge_masks(self._why_causal)
        with self._reading("the wiring"):
            architecture.judge_the_rest()
            for variant, value in structural_variants(architecture):
                ledger.chooses(variant, value)
            if self._has_declarations:
                declarations.judge_configuration(self.model, architecture, ledger)
        if paths.is_repeatable(self.outputs, self.example, ledger):
            self._hold_to_the_laws()
        account_for_parameters(self.anatomy, self.outputs, self.example)
        account_for_arguments(self.model, self.example.given, self._graphs, ledger)
        ledger.unjudged += methods_never_run(self.model, self._ran)

    def measured(self) -> list[str]:
        """The lines with which a report opens."""
        sizes = {name: x.numel() for name, x in self.model.named_parameters()}
        compared = sum(size for name, size in sizes.items() if name in self.ledger.compared)
        coverage = f"{_count(compared)} of {_count(sum(sizes.values()))} parameters"
        if lengths := [max(x.form.allowed.shape) for x in self.anatomy.attentions.values()]:
            coverage += f", on {max(lengths)} positions"
        lines = [f"measured   {line}" for line in describe(self.architecture)]
        lines.append(f"compared   {coverage}")
        if filled := self.subject.filled:
            lines.append(f"note       {len(filled)} blank parameters held random values")
        return lines

    def _why_causal(self, place: Place) -> str:
        if self.ledger.is_declared("stacks", "decoder_only"):
            return "it is declared to be a decoder"
        if self._has_declarations and declarations.declares_causal(self.model, place):
            return "the module declares is_causal"
        return ""

    def _hold_to_the_laws(self) -> None:
        outputs, example, ledger = self.outputs, self.example, self.ledger
        with self._law("GEN-5"):
            paths.paths_agree(outputs, example, outputs.recorded, ledger)
        sequence, stack = self._last_sequence()
        is_causal = self._judge_causality(sequence, stack)
        with self._law("MSK-2"):
            self._judge_padding(sequence, is_causal)
        if example.axes.batch:
            with self._law("GEN-6"):
                has_experts = any(core.is_routed for core in self.cut.cores.values())
                independence.samples_are_apart(outputs, example, self.padded, has_experts, ledger)
        else:
            ledger.not_run["GEN-6"] = "the example cannot be taken apart into samples"
        with self._law("GEN-8"):
            paths.gradients_arrive(outputs, example, self.anatomy)
        if self._has_declarations:
            self._judge_generating(sequence, is_causal)

    def _last_sequence(self) -> tuple[str, Stack]:
        """The argument that the output's positions stand for, and the stack that reads it."""
        number, contents = (
            self.architecture.parts.stack_of(self.outputs.view.node),
            self.example.contents,
        )
        is_alone = len(contents) == 1 == len(self.architecture.stacks)
        name = next(iter(self._arguments_of(number)), contents[0] if is_alone else "")
        return name, self.architecture.stacks[number]

    def _arguments_of(self, stack: int, cut: Cut | None = None) -> list[str]:
        origins = (node for node in (cut or self.cut).sources if node.order == stack)
        names = {node.argument for node in ancestors(origins)}
        return [name for name in self.example.contents if name in names]

    def _judge_causality(self, sequence: str, stack: Stack) -> bool:
        """Without an attention to say so, a model is taken to be causal if it behaves so."""
        ledger = self.ledger
        is_meant = stack.is_causal or ledger.is_declared("stacks", "decoder_only")
        stacks = self.architecture.stacks
        readers = [n for n, x in stacks.items() if x.sights and sequence in self._arguments_of(n)]
        if not sequence or (stack.sights and not is_meant) or ledger.is_broken("MSK-4"):
            return is_meant
        if len(readers) > 1:  # The encoder reads it too, and may see all of it.
            return is_meant
        found = independence.later_positions_leak(self.outputs, self.example, sequence)
        if found and found[0] and is_meant:
            ledger.breaks("MSK-4", *found)
        elif found and not found[0]:
            ledger.holds("MSK-4")
            with self._law("MSK-4"):
                found = independence.later_positions_leak(
                    self.outputs, self.example, sequence, True
                )
                if found and found[0] and not ledger.unknown_parts:
                    message = f"in training mode, {found[0]}"
                    ledger.breaks("MSK-4", message, found[1], "causality-on-one-path")
            return True
        return is_meant

    def _judge_padding(self, sequence: str, is_causal: bool) -> None:
        """A second call, since padding often takes another path. Only its masks are new."""
        architecture, example, ledger = self.architecture, self.example, self.ledger
        is_one_decoder = is_causal and len(example.contents) == 1
        if not self.padded:
            for padded in example.with_padding([sequence] if is_causal else []):
                self.padded, architecture = padded, self._masks_under(padded)
                if any(stack.hides_padding for stack in architecture.stacks.values()):
                    break
        attending = {number: x for number, x in architecture.stacks.items() if x.sights}
        must_hide = {n: x for n, x in attending.items() if is_one_decoder or not x.is_causal}
        obeying = [number for number, stack in must_hide.items() if stack.hides_padding]
        hidden = [name for n in obeying for name in self._arguments_of(n, architecture.cut)]
        is_declared = self._has_declarations and "attention_mask" in example.padding_masks
        others = (self._arguments_of(n, architecture.cut) for n in attending if n not in obeying)
        if not (self.padded and sequence and (hidden or is_declared)):
            ledger.not_run["MSK-2"] = "the example shows no padding that it obeys"
        elif not hidden or set(hidden).isdisjoint(chain(*others)):
            enter = self._padding_leak if hidden or not attending else ledger.differs
            independence.padding_is_not_read(
                self.outputs,
                example,
                self.padded,
                hidden or example.contents[:1],
                sequence,
                enter,
                ledger,
            )

    def _padding_leak(self, requirement: str, message: str, place: Place | None) -> None:
        """Parts that mix positions without attention often read the padding by design."""
        if self.ledger.unknown_parts or self.architecture.mixes_outside_attention:
            choice = "padding_reach", "outside_attention"
            self.ledger.differs(requirement, message, place, choice=choice)
        else:
            self.ledger.breaks(requirement, message, place)

    def _masks_under(self, padded: Padded) -> Architecture:
        ledger = Ledger(self.ledger.expected, self.ledger.is_published, self.ledger.constants)
        graph = self.subject.record(padded.call)
        self._graphs.append(graph)
        anatomy = Anatomy(Cut(graph), padded.marks, ledger)
        anatomy.judge_attentions()
        architecture = Architecture(anatomy)
        architecture.judge_masks(self._why_causal)
        self.ledger.add_news(ledger)
        return architecture

    def _judge_generating(self, sequence: str, is_causal: bool) -> None:
        outputs, ledger, ids = self.outputs, self.ledger, self.example.call.tensors.get("input_ids")
        with self._law("GEN-5"):
            real = self.example.real_positions(self.padded, sequence) if self.padded else None
            generating.back_ends_agree(outputs, (self.padded or self.example).call, real, ledger)
        if ids is None or not is_causal or not declarations.generates(self.model):
            return
        with self._law("MOD-2"):
            generating.steps_equal_the_full_pass(outputs, ids, ledger)
        if len(self.architecture.stacks) == 1 and "MOD-2" in ledger.passes:
            if not ledger.unknown_parts:  # The law is about a cache of keys and values.
                with self._law("LLM-2"):
                    generating.chunks_equal_the_full_pass(outputs, ids, ledger)
            with self._law("MOD-3"):
                generating.a_padded_prompt_gives_the_same(outputs, ids, ledger)

    @contextmanager
    def _law(self, requirement: str) -> Iterator[None]:
        """A model need not accept calls other than its example."""
        with self._reading(requirement):
            try:
                yield
            except Raised as raised:
                reason = f"on the call that tests it, it {raised.message[:90]}"
                self.ledger.not_run[requirement] = reason

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        """What goes wrong in the suite's own code is no evidence against the model."""
        try:
            yield
        except (NotReplayable, ValueError, LookupError, RuntimeError, AttributeError) as error:
            self.ledger.cannot_judge(
                f"a form on which the suite cannot judge {what} ({error!r})", None
            )


@contextmanager
def _noting_calls(codes: set[object]) -> Iterator[None]:
    def note(frame: FrameType, *_: object) -> None:
        codes.add(frame.f_code)

    outer = sys.getprofile()
    if outer is None:  # Otherwise a profiler has the hook.
        sys.setprofile(note)
    try:
        yield
    finally:
        if outer is None:
            sys.setprofile(None)


def _count(number: int) -> str:
    units = ((10**9, "B"), (10**6, "M"))
    return next(
        (f"{number / size:.3g}{unit}" for size, unit in units if number >= size), f"{number:,}"
    )


def materialise_lazy_parameters(model: nn.Module, call: Call) -> None:
    """They get their shapes in the first call, as they would in the user's."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        arguments, keywords, _ = call.copied()
        model(*arguments, **keywords)
