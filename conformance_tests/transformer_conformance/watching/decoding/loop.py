"""Finds decoding loops among the passes that are not trained on, and judges each when it ends."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from transformer_conformance.watching.decoding.cache import Cache, CachedStep
from transformer_conformance.watching.decoding.choice import judge_position
from transformer_conformance.watching.decoding.draws import NotADraw
from transformer_conformance.watching.decoding.lookahead import judge_lookahead, keeps_its_state
from transformer_conformance.watching.decoding.prompts import judge_padded_prompt
from transformer_conformance.watching.decoding.rerun import CannotRerun
from transformer_conformance.watching.decoding.sampler import judge_sampler
from transformer_conformance.watching.decoding.steps import Link, Step, link
from transformer_conformance.watching.ledger import Ledger

_JUDGED_CHOICES = 3


class Loop:
    """Its ledger counts only if no backward pass follows: training, too, may go step by step."""

    def __init__(self, first: Step) -> None:
        self.first = self.last = first
        self.ledger, self.links, self.cached = Ledger(), list[Link](), list[CachedStep]()
        self._unsteady: tuple[Step, Link] | None = None

    def may_continue(self, ids: Tensor) -> bool:
        """A quick guess, from the shape alone."""
        rows, length = self.last.given.shape
        return ids.shape in ((rows, 1), (rows, length + 1), (rows + 1, length))

    def add(self, step: Step) -> bool:
        """False if the step does not follow from the last one."""
        joint = link(self.last, step)
        if not joint or (self.links and self.links[-1].is_cached != joint.is_cached):
            return False
        if len(self.links) < _JUDGED_CHOICES:
            judge_position(self.ledger, self.last, joint)
            if is_steady := keeps_its_state(self.last, step, joint):
                self.ledger.holds("STEP-6")
            elif is_steady is not None:
                self._unsteady = step, joint
        if not self.links and self.last.tape.draws:
            with self._or_skip("STEP-5"):
                judge_sampler(self.ledger, self.last)
        if joint.is_cached:
            self.cached.append(CachedStep.of(self.last, step))
        self.links.append(joint)
        self.last = step
        return True

    def judge(self, training: Ledger) -> Ledger:
        """`training` is what has been found before the loop."""
        ledger, first = self.ledger, self.first
        if first.is_random:
            message = "tokens are decoded with dropout at work"
            ledger.fails("MODE-2", "evaluation-mode-not-set", message, first.entry.line)
            ledger.skip("dropout is at work", "STEP-1", "STEP-2", "STEP-4", "STEP-6")
            return ledger
        ledger.holds("MODE-2")
        if self._unsteady:
            judge_lookahead(ledger, *self._unsteady, training)
        if not self.links[0].is_time_first:
            with self._or_skip("STEP-2"):
                judge_padded_prompt(ledger, first)
        if self.cached:
            with self._or_skip("STEP-1", "STEP-4"):
                Cache(ledger, first, self.cached).judge()
        return ledger

    @contextmanager
    def _or_skip(self, *requirements: str) -> Iterator[None]:
        try:
            yield
        except (CannotRerun, NotADraw) as obstacle:
            self.ledger.skip(str(obstacle), *requirements)
