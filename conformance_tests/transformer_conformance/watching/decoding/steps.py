"""Successive passes, seen as the steps of one decoding loop."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from transformer_conformance.watching.padding import Padding, find_padding
from transformer_conformance.watching.recording.calls import Call, shared_calls
from transformer_conformance.watching.recording.passes import Entry, Product, is_random
from transformer_conformance.watching.recording.tape import Tape


@dataclass(eq=False)
class Step:
    entry: Entry
    given: Tensor
    """The ids, with two axes. Which of them counts positions shows only in the next step."""
    tape: Tape
    operand: Tensor
    states: Tensor | None
    call: Call | None
    """The innermost call that holds the lookup and the layers."""
    head_call: Call | None
    """Only if the script calls the head apart from them."""
    is_random: bool
    has_gradient: bool

    @classmethod
    def of(cls, entry: Entry, head: Product) -> "Step | None":
        if entry.ids is None or entry.ids.ndim > 2 or not head.tape:
            return None
        call, head_call = _calls(entry, head)
        states = head.states.get(entry.ids.shape)
        return cls(
            entry=entry,
            given=_two_axes(entry.ids),
            tape=head.tape,
            operand=head.operand.detach(),
            states=None if states is None else states.detach(),
            call=call,
            head_call=head_call,
            is_random=is_random(entry, head),
            has_gradient=head.output.requires_grad,
        )

    def last_logits(self) -> Tensor:
        """(batch, vocabulary), if the batch comes first."""
        logits = self.tape.logits
        return logits.reshape(len(self.given), -1, logits.shape[-1])[:, -1].float().cpu().clone()

    @property
    def checks_drafts(self) -> bool:
        """In speculative decoding, the logits are compared with the last tokens that went in."""
        arguments = tree_leaves([arguments for _, arguments, _ in self.tape.operations])
        return any(
            0 < (count := x.numel() // len(self.given)) < self.given.shape[1]
            and x.flatten().tolist() == self.given[:, -count:].flatten().tolist()
            for x in arguments
            if isinstance(x, Tensor) and not x.is_floating_point()
        )

    @cached_property
    def padding(self) -> Padding | None:
        """If the batch comes first."""
        companions = [_two_axes(companion) for companion in self.entry.companions]
        return find_padding(self.given, companions, len(self.entry.table))


def _calls(entry: Entry, head: Product) -> tuple[Call | None, Call | None]:
    around = shared_calls(entry.calls, head.calls)
    depth = len(around)
    is_in_one = any(call.is_forward for call in around)
    if not is_in_one and min(len(entry.calls), len(head.calls)) > depth:
        first, last = entry.calls[depth], head.calls[depth]
        others = [calls[depth] for calls in head.calls_between if len(calls) > depth]
        others = [call for call in others if not call.is_same(last)]
        if all(map(first.is_same, others)) and len(last.values) == 1:
            return first, last
    return around[-1] if around else None, None


def _two_axes(ids: Tensor) -> Tensor:
    return ids.cpu().reshape(-1, ids.shape[-1] if ids.ndim else 1)


@dataclass(frozen=True)
class Link:
    """How a step follows from the one before it."""

    is_cached: bool
    """Whether it is given only the new token."""
    is_time_first: bool
    choosers: Tensor
    """For each sample of the earlier step, the position that the new token comes after."""


def link(before: Step, after: Step) -> Link | None:
    if before.entry.table is not after.entry.table:
        return None
    for is_time_first in (False, True):
        old, new = (step.given.T if is_time_first else step.given for step in (before, after))
        last = torch.full((len(old),), old.shape[1] - 1)
        if new.shape[1] == old.shape[1] + 1 and _rows_among(new[:, :-1], old):
            return Link(False, is_time_first, last)
        if new.shape == old.shape and new.shape[1] > 2 and before.tape.has_choices:
            if torch.equal(new[:, :-1], old[:, 1:]) and not torch.equal(new, old):
                return Link(False, is_time_first, last)  # A window that slides.
            if (written := _written(old, new)) is not None:
                return Link(False, is_time_first, written - 1)
    old, new = before.given, after.given
    if new.shape == (len(old), 1) and not before.checks_drafts:
        return Link(True, False, torch.full((len(old),), old.shape[1] - 1))
    return None


def _written(old: Tensor, new: Tensor) -> Tensor | None:
    """Where each row of a buffer got its new token: at the start of a long run of blanks."""
    blanks = (old == old[:, -1:]).flip(1).cummin(1).values.sum(1)
    places = old.shape[1] - blanks
    is_only_change = torch.equal(new != old, torch.arange(old.shape[1]) == places[:, None])
    return places if is_only_change and (blanks > 3).all() and (places > 0).all() else None


def _rows_among(rows: Tensor, others: Tensor) -> bool:
    """Beams change places, and finished samples leave."""
    return bool((rows[:, None] == others).all(-1).any(-1).all())
