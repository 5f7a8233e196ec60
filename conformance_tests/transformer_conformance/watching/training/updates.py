"""The life of the gradients: made, added up, clipped, used and cleared."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.recording.calls import source_line
from transformer_conformance.watching.training.formula import AdamSteps, Sample, judge_direction
from transformer_conformance.watching.training.loss import Weighing, judge_weights
from transformer_conformance.watching.training.schedule import Schedule


@dataclass
class Round:
    """What has happened since the last update. A parameter is known by its `id`."""

    passes: int = 0
    at: str = ""
    weighings: list[Weighing] = field(default_factory=list)
    batches: set[int] = field(default_factory=set)
    norms: dict[int, float] = field(default_factory=dict)
    """Of each gradient that is not 0, after the latest backward pass."""
    samples: list[Sample] = field(default_factory=list)
    discards: int = 0
    """How often all the gradients were cleared before they had been used."""
    optimisers: list[Optimizer] = field(default_factory=list)


def gradient_norms(parameters: Iterable[Tensor]) -> dict[int, float]:
    """Of the gradients that are there and are not 0."""
    norms = {
        id(p): float(torch.linalg.vector_norm(p.grad.to_dense(), dtype=torch.float64))
        for p in parameters
        if p.grad is not None
    }
    return {key: norm for key, norm in norms.items() if norm != 0}


class Updates:
    """An update is the steps of all optimisers between two passes, or else any change by hand."""

    def __init__(self, ledger: Ledger, parameters: list[Tensor]) -> None:
        self.ledger, self.parameters, self.round = ledger, parameters, Round()
        self.count = 0
        self.with_gradient: set[int] = set()
        self.changed: set[int] = set()
        self._steps: dict[int, tuple[AdamSteps, Schedule]] = {}
        self._optimisers_per_update, self._lossy_updates = 0, 0
        self._used: set[int] = set()
        """The parameters whose gradient went into an update, and has not been seen cleared."""
        self._clipped: dict[int, str] = {}
        """Where each was clipped since its last step; `_clipped_last` if after the last pass."""
        self._clipped_last: set[int] = set()
        self._was_cut = False
        self._replacements = 0
        """How often a new optimiser took over from one that had taken a single step."""

    @property
    def optimisers(self) -> list[Optimizer]:
        return [adam.optimiser for adam, _ in self._steps.values()]

    def before_backward(self) -> None:
        self.notice_update()
        now, present = self.round, gradient_norms(self.parameters)
        self._used &= present.keys()
        if now.norms and not now.norms.keys() & present.keys():
            now.discards += math.isfinite(sum(now.norms.values()))
            now.weighings.clear()
        elif now.passes and self._was_cut and self._clipped_last & present.keys():
            message = "the gradient is clipped, and then another pass is added to it"
            self.ledger.differs("UPD-4", "clipped-each-pass", message, source_line())
        self._clipped_last, self._was_cut = set(), False

    def after_backward(self, weighings: list[Weighing], batch: int) -> None:
        now = self.round
        now.passes, now.at = now.passes + 1, source_line()
        now.weighings += weighings
        now.batches.add(batch)
        now.norms = gradient_norms(self.parameters)
        now.samples = [Sample.of(p) for p in self.parameters if id(p) in now.norms]
        self.with_gradient |= {id(p) for p in self.parameters if p.grad is not None}

    def clipping(self, parameters: list[Tensor], limit: float, norm: float) -> None:
        if not parameters:
            message = "clipping is given no parameters, as by a generator that is used up"
            self.ledger.fails("UPD-4", "clipping-idle", message, source_line())
        self._clipped |= dict.fromkeys(map(id, parameters), source_line())
        self._clipped_last |= set(map(id, parameters))
        self._was_cut |= norm > limit
        if math.isfinite(limit):
            self.ledger.state("update", "clipping", f"to a norm of {limit:g}")
        else:  # That only measures the norm.
            self._clipped.clear()

    def before_step(self, optimiser: Optimizer) -> None:
        parameters = [p for group in optimiser.param_groups for p in group["params"]]
        # A fused optimiser removes the loss scale itself, and skips the step after an overflow.
        scale = getattr(optimiser, "grad_scale", None)
        scale = 1.0 if scale is None else float(scale)
        if getattr(optimiser, "found_inf", 0):
            return
        if id(optimiser) not in self._steps:
            self._count_replacement(parameters)
            self._steps[id(optimiser)] = AdamSteps(optimiser), Schedule(optimiser)
        adam, schedule = self._steps[id(optimiser)]
        adam.before(scale)
        schedule.note_step(self.round.passes)
        self.round.optimisers.append(optimiser)
        norms = {key: norm / scale for key, norm in gradient_norms(parameters).items()}
        keys, at = set(map(id, parameters)), source_line()
        made = {key: norm for key, norm in self.round.norms.items() if key in keys}
        if made and not norms:
            message = "the gradients are cleared between the backward pass and the step"
            self.ledger.fails("UPD-3", "gradients-cleared-early", message, at)
        elif not math.isfinite(sum(norms.values())):
            self.ledger.fails(
                "UPD-5", "not-finite", "the step uses a gradient that is not finite", at
            )
        elif made:
            self._judge_clearing(set(made), at)
            self._judge_clipping(keys, math.hypot(*made.values()), math.hypot(*norms.values()), at)
        elif not norms and self.count and not self.with_gradient & keys:
            message = "the optimiser steps, and none of its parameters has ever had a gradient"
            self.ledger.differs("UPD-3", "step-without-gradients", message, at)

    def after_step(self, optimiser: Optimizer) -> None:
        if optimiser in self.round.optimisers:
            self._steps[id(optimiser)][0].after(self.ledger, source_line())
            self._clipped_last -= {id(p) for g in optimiser.param_groups for p in g["params"]}
            if len(self.round.optimisers) == self._optimisers_per_update:
                self.notice_update()

    def notice_update(self) -> None:
        """Ends the round, if an optimiser has stepped or the parameters have changed."""
        now = self.round
        changed = [sample for sample in now.samples if sample.change.any()]
        if not now.optimisers and len(changed) <= len(now.samples) // 10:
            return  # A lookup with a norm limit changes its table, and that is no update.
        keys = {id(sample.parameter) for sample in changed}
        self.changed |= keys
        if not now.optimisers:
            self._judge_clearing(keys, now.at)
            self._judge_clipping(keys, 0, 0, now.at)
        if changed and not self.count:
            self._judge_first(changed)
        if now.weighings:
            judge_weights(self.ledger, now.weighings, now.at)
        self._lossy_updates += now.discards > 0 and len(now.batches) > 1
        self.count, self._optimisers_per_update = self.count + 1, len(now.optimisers)
        self.round = Round(at=now.at)

    def finish(self, processes: int) -> None:
        self.notice_update()
        ledger, now = self.ledger, self.round
        if not self.count and now.discards > 1:
            message = f"gradients were made and cleared {now.discards} times, and nothing moved"
            ledger.differs("UPD-3", "never-stepped", message, now.at)
        elif not self.count and now.weighings:
            judge_weights(ledger, now.weighings, now.at)
        if self._lossy_updates == self.count > 1:
            message = "in each update, the gradients of earlier passes are cleared before the step"
            ledger.fails("UPD-3", "gradients-cleared-early", message, now.at)
        if 1 < self.count <= self._replacements + 1:
            message = "each update is the first step of a new optimiser, so no moment builds up"
            ledger.differs("UPD-5", "optimiser-made-anew", message, now.at)
        for _, schedule in reversed(self._steps.values()):
            schedule.judge(ledger, processes, "")
        if self.count:
            ledger.skip(
                "only the step's direction is judged: the spec has no such formula", "UPD-5"
            )
            ledger.skip("the update is made by hand", "UPD-6")
            ledger.skip("clip_grad_norm_ is not called", "UPD-4")
            ledger.skip("it takes two updates", "UPD-3")

    def _count_replacement(self, parameters: list[Tensor]) -> None:
        for adam, schedule in self._steps.values():
            old = adam.optimiser.state
            if len(schedule.rates) == 1 and any(old.get(parameter) for parameter in parameters):
                self._replacements += 1
                return

    def _judge_first(self, changed: list[Sample]) -> None:
        if rate := judge_direction(self.ledger, changed, self.round.at):
            self.ledger.holds("UPD-5")
            text = f"plain gradient descent; the first is {rate:.3g} times the unclipped gradient"
            self.ledger.state("update", "step", text)

    def _judge_clearing(self, keys: set[int], at: str) -> None:
        if stale := keys & self._used:
            message = f"{len(stale)} of {len(keys)} gradients still hold those of the last update"
            self.ledger.fails("UPD-3", "gradients-not-cleared", message, at)
        elif self.count:
            self.ledger.holds("UPD-3")
        self._used |= keys

    def _judge_clipping(self, keys: set[int], made: float, used: float, at: str) -> None:
        """`made` and `used` are the gradient's norm after the backward pass and at the step."""
        places = {key: self._clipped.pop(key) for key in keys & self._clipped.keys()}
        # The labels' weights add up to the loss scale, so this is the norm of the true gradient.
        scale = sum(one.weight * one.tokens for one in self.round.weighings)
        if scale >= 64 and used < min(0.02, made / scale / 30):
            message = f"the step gets a gradient of norm {used:.2g}, where it is {made / scale:.2g}"
            self.ledger.fails("UPD-4", "clipped-before-unscaling", message, at)
        elif places and not places.keys() & self._clipped_last:
            message = "clipping does not come between the last backward pass and the step"
            self.ledger.fails("UPD-4", "clipping-idle", message, next(iter(places.values())))
        elif places:
            self.ledger.holds("UPD-4")
