"""Cached steps, against one full pass over the same tokens."""

from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch import Tensor

from transformer_conformance.watching.decoding.rerun import (
    CannotRerun,
    coarse_unit,
    distance,
    is_close,
    require_repeatable,
    rerun,
)
from transformer_conformance.watching.decoding.steps import Step
from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.recording.tape import Function

_EARLY_STEPS, _MOST_BEAMS, _ROUNDINGS = 6, 16, 4
_TOP = (torch.topk, Tensor.topk)


@dataclass(frozen=True)
class CachedStep:
    tokens: Tensor
    """(batch, 1)"""
    logits: Tensor
    arguments: list[Tensor | None]
    """The tensors among the call's arguments that could hold one item for each position."""
    parents: Tensor | None
    """(batch, batch): whether a search took this row's token from that row, if there is one."""

    @classmethod
    def of(cls, before: Step, step: Step) -> "CachedStep":
        arguments = [
            value.clone() if isinstance(value, Tensor) and value.ndim in (1, 2) else None
            for value in (step.call.values if step.call else ())
        ]
        return cls(step.given, step.last_logits(), arguments, _parents(before, step.given[:, 0]))


def _parents(step: Step, tokens: Tensor) -> Tensor | None:
    """Read from a top-k over the candidates of several rows, if the script takes one."""
    width, rows = step.tape.logits.shape[-1], len(tokens)
    if rows == 1 or not any(function in _TOP for function, _, _ in step.tape.operations):
        return None
    allowed = torch.zeros(rows, rows, dtype=torch.bool)

    def noted(function: Function, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if function in _TOP and args[0].numel() == rows * width and args[0].shape[-1] > width:
            best = result[1].cpu().reshape(-1, result[1].shape[-1])
            beams = rows // len(best)
            for row, token in enumerate(tokens):
                own = best[row // beams]
                allowed[row, row // beams * beams + own[own % width == token] // width] = True
        return result

    step.tape.replay(step.tape.logits, noted)
    return allowed | ~allowed.any(1, True) if allowed.any() else None


class Cache:
    def __init__(self, ledger: Ledger, first: Step, steps: list[CachedStep]) -> None:
        self.ledger, self.first, self.steps = ledger, first, steps
        self._gaps: list[float] = []
        """At each step, its distance from the full pass, in units of what rounding causes."""

    def judge(self) -> None:
        """The first steps, and the last one, where a window or a limit is likeliest to show."""
        if self.first.padding and not self.first.padding.is_left:
            raise CannotRerun("the prompts are padded on the right")
        require_repeatable(self.first)
        history, has_moved = self.first.given, False
        for index, step in enumerate(self.steps):
            has_moved |= step.parents is not None
            if index < _EARLY_STEPS or (index == len(self.steps) - 1 and not has_moved):
                found = self._history(history, step, may_move=has_moved or index < _EARLY_STEPS)
                if found is None:
                    return
                has_moved |= not torch.equal(found[:, :-1], history)
                history = found
            else:
                history = torch.cat([history, step.tokens], 1)
        # Half precision hides a small mistake in any one step, and a routing tie can upset one.
        if len(self._gaps) > 2 and (gap := median(self._gaps)) > _ROUNDINGS:
            message = f"cached steps are off a full pass by {gap:.0f} times what rounding causes"
            self._explain(history, message)

    def _history(self, before: Tensor, step: CachedStep, may_move: bool) -> Tensor | None:
        """The tokens whose full pass gives the step's logits. None after a finding."""
        rows, ledger, at = len(before), self.ledger, self.first.entry.line
        same = torch.cat([before, step.tokens], 1)
        full = self._full_pass(same).last_logits()
        matches = torch.diag(is_close(step.logits, full, self.first))
        allowed = torch.ones_like(matches) if step.parents is None else step.parents
        if may_move and rows > 1 and not (matches & allowed).any(1).all():
            if rows > _MOST_BEAMS and (step.parents is not None or matches.any()):
                raise CannotRerun(f"more than {_MOST_BEAMS} rows may have changed places")
            for parent in range(min(rows, _MOST_BEAMS)):
                ids = torch.cat([before[parent].expand_as(before), step.tokens], 1)
                logits = self._full_pass(ids).last_logits()
                matches[:, parent] = is_close(step.logits, logits, self.first)
        if not matches.any(1).all():
            message = (
                f"at {same.shape[1]} tokens, a cached step's logits are off a full pass's "
                f"by {float(distance(step.logits, full).max()):.2g} of their spread"
            )
            self._explain(same, message)
            return None
        if not (matches & allowed).any(1).all():
            message = "a beam goes on from one hypothesis, with the cache of another"
            ledger.fails("STEP-4", "cache-not-reordered", message, at)
            return None
        ledger.holds("STEP-1")
        if coarse_unit(self.first.entry) and matches.diagonal().all():
            rounding = distance(self._full_pass(same, shake=True).last_logits(), full)
            rounding = rounding.clamp(min=coarse_unit(self.first.entry) / 4)
            self._gaps.append(float((distance(step.logits, full) / rounding).median()))
        if step.parents is not None and before.shape[1] > self.first.given.shape[1]:
            ledger.holds("STEP-4")
        parents = ((matches & allowed) * (1 + torch.eye(rows))).argmax(1)
        return torch.cat([before[parents], step.tokens], 1)

    def _explain(self, ids: Tensor, departure: str) -> None:
        """A full pass is a fair standard only if it is causal, and the same at every length."""
        first, at = self.first, self.first.entry.line
        other = ids.clone()
        other[:, -1] = (ids[:, -1] + 1) % len(first.entry.table)
        full = self._full_pass(ids)
        if not _starts_alike(full, self._full_pass(other), ids.shape[1] - 1):
            is_causal_alone = False
            with suppress(CannotRerun):
                alone = rerun(first, ids, None), rerun(first, other, None)
                is_causal_alone = _starts_alike(*alone, ids.shape[1] - 1)
            if not is_causal_alone or first.given.shape[1] == 1:
                raise CannotRerun("the first call is not causal, so it is no standard for the rest")
            message = "the prompt's tokens see later ones when a cache is given, and only then"
            self.ledger.fails("STEP-1", "prefill-unmasked", message, at)
        elif not _starts_alike(full, first, first.given.shape[1]):
            text = f"{departure}, since the positions depend on the length"
            self.ledger.state("decoding", "cache", text)
        else:
            self.ledger.fails("STEP-1", "decoding-differs", departure, at)

    def _full_pass(self, ids: Tensor, shake: bool = False) -> Step:
        first = self.first
        count = ids.shape[1] - first.given.shape[1]
        try:
            return rerun(first, ids, lambda i, value: self._extended(i, value, count), shake)
        except CannotRerun:
            # The call may hold a cache or a mask of a fixed size, which the tokens can do without.
            alone = rerun(first, first.given, None)
            if first.padding or not is_close(alone.last_logits(), first.last_logits(), first).all():
                raise
            if first.given.shape[1] == 1:  # That says nothing of a mask.
                raise
            return rerun(first, ids, None, shake)

    def _extended(self, index: int, value: Any, count: int) -> Any:
        """A mask or the positions of the prompt, with `count` more items."""
        length = self.first.given.shape[1]
        if not isinstance(value, Tensor) or value.shape[-1:] != (length,):
            return value
        if value.ndim > 2 or value.shape == (length, length) != self.first.given.shape:
            return _longer_mask(value, count) if value.shape[-2] == length > 1 else value
        later = [step.arguments[index] for step in self.steps[:count]]
        if length > 1 and _counts_up(value):  # The script's own positions may be the mistake.
            return torch.cat([value, value[..., -1:] + torch.arange(1, count + 1).to(value)], -1)
        if later[-1] is not None and later[-1].shape[-1] == length + count:
            return later[-1]
        if all(part is not None and part.shape[-1] == 1 for part in later):
            return torch.cat([value, *(part for part in later if part is not None)], -1)
        return value


def _longer_mask(mask: Tensor, count: int) -> Tensor:
    """A new query sees what the last one saw, and the new keys up to its own."""
    length = mask.shape[-1]
    index = torch.arange(length + count, device=mask.device)
    old = index.clamp(max=length - 1)
    is_new_and_later = (index > index[:, None]) & (index >= length)
    return torch.where(is_new_and_later, mask[..., :1, -1:], mask[..., old[:, None], old])


def _counts_up(value: Tensor) -> bool:
    return not value.is_floating_point() and bool((value.long().diff()[..., -1] == 1).all())


def _starts_alike(one: Step, other: Step, length: int) -> bool:
    """Whether the states of the first positions are the same in both passes."""
    if one.states is None or other.states is None:
        raise CannotRerun("the states before the head were not seen")
    ours, theirs = (
        step.states[:, :length].float() for step in (one, other) if step.states is not None
    )
    alike = is_close(ours, theirs, one).cpu()
    if one.padding and one.padding.is_left:
        alike |= one.padding.runs[:, :length]
    return bool(alike.all())
