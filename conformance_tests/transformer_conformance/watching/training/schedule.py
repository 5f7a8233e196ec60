"""The learning rate: a few updates cannot tell schedules apart, so a copy is stepped ahead."""

import copy
import gc
import inspect
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.training.rate_function import arithmetic_functions, rates_from

T = TypeVar("T")
_MOST_STEPS, _PAST_PEAK = 200_000, 200
_LONG_WARM_UP = 50
"""A warm-up of more steps than this is not counted in epochs."""


def instances(kind: type[T]) -> list[T]:
    kinds: list[type] = [kind]
    for known in kinds:
        kinds += known.__subclasses__()
    exact = set(kinds)
    return [value for value in gc.get_objects() if type(value) in exact]


def rate_of(optimiser: Optimizer) -> float:
    return max(float(group.get("lr") or 0) for group in optimiser.param_groups)


class Schedule:
    """It is made just before an optimiser's first step."""

    def __init__(self, optimiser: Optimizer) -> None:
        self.optimiser, self.rates = optimiser, list[float]()
        self._scheduler = _scheduler_of(optimiser)
        self._copy = _detached(self._scheduler) if self._scheduler else None
        self._functions = [] if self._scheduler else arithmetic_functions()
        self._clock: list[tuple[int, int]] = []
        """At each update, the scheduler's count, and the passes that the update was made of."""

    def note_step(self, passes: int) -> None:
        self.rates.append(rate_of(self.optimiser))
        if self._scheduler:
            self._clock.append((self._scheduler.last_epoch, passes))

    def judge(self, ledger: Ledger, processes: int, at: str) -> None:
        if any(group.get("lr") is None for group in self.optimiser.param_groups):
            ledger.skip("the optimiser chooses its own rate", "UPD-6")
            return
        used = ", ".join(f"{rate:.3g}" for rate in self.rates[:5])
        ledger.state("update", "rate", used + (", ..." if len(self.rates) > 5 else ""))
        if len(self.rates) > 2 and not any(self.rates):
            message = f"the rate is 0 in all {len(self.rates)} updates"
            ledger.fails("UPD-6", "scheduler-not-stepped", message, at)
        elif self._copy:
            self._judge_ahead(ledger, _past_the_peak(_stepped(self._copy)), processes, at)
        elif coming := rates_from(self._functions, self.rates):
            self._judge_ahead(ledger, _past_the_peak(coming), processes, at)
        elif 0 < self.rates.index(max(self.rates)) < len(self.rates) - 3:
            self._judge_ahead(ledger, self.rates, processes, at)  # The run itself got that far.
        else:
            ledger.skip("no schedule was found to step ahead", "UPD-6")

    def _judge_ahead(self, ledger: Ledger, rates: list[float], processes: int, at: str) -> None:
        peak = max(rates)
        top = rates.index(peak)
        ledger.state(
            "update",
            "schedule",
            f"peak {peak:.3g} at its step {top + 1:,}; {rates[-1]:.3g} at step {len(rates):,}",
        )
        base = max(float(group.get("initial_lr", 0)) for group in self.optimiser.param_groups)
        strides = [(b[0] - a[0], b[1]) for a, b in zip(self._clock, self._clock[1:], strict=False)]
        is_whole = self._clock and self._clock[0][0] <= 1 and 0 < top < len(rates) - 1
        if is_whole and base < 0.05 and peak < 0.05 * base:
            message = (
                f"the rate peaks at {peak:.3g}: the schedule's {peak / base:.3g} times {base:g}"
            )
            ledger.differs("UPD-6", "rate-multiplied", message, at)
        elif cliff := _cliff(rates, top):
            message = f"the rate drops by {cliff:.1%} in the step after the warm-up"
            ledger.differs("UPD-6", "decay-clock-wrong", message, at)
        elif strides and top > _LONG_WARM_UP and not any(stride for stride, _ in strides):
            message = f"the scheduler stands still, {top:,} steps before the end of its warm-up"
            ledger.differs("UPD-6", "scheduler-not-stepped", message, at)
        elif strides and all(stride == passes not in (1, processes) for stride, passes in strides):
            message = f"the scheduler takes {strides[0][0]} steps in an update, one for each pass"
            ledger.differs("UPD-6", "scheduler-stepped-each-pass", message, at)
        else:
            ledger.holds("UPD-6")


def _cliff(rates: list[float], top: int) -> float:
    """The share of the peak that is lost in one step, if the next step loses far less.

    A fall straight to the floor is none: that run ends within its warm-up. Nor is a warm-up that
    overshoots by one step.
    """
    falls = [a - b for a, b in zip(rates[top : top + 3], rates[top + 1 :], strict=False)]
    if top < 3 or len(falls) < 3:
        return 0
    peak = rates[top]
    first, second = falls[:2] if falls[0] > 1e-9 * peak else falls[1:]  # The peak may last a step.
    is_overshoot = math.isclose(first, peak - rates[top - 1], rel_tol=0.1)
    is_steep = first > 5e-4 * peak and first > 10 * second > 0
    return first / peak if is_steep and not is_overshoot else 0


def _scheduler_of(optimiser: Optimizer) -> LRScheduler | None:
    """Only if there is exactly one, not counting the parts of a sequence."""
    own = [s for s in instances(LRScheduler) if _sets_rates_of(s, optimiser)]
    parts = [part for scheduler in own for part in getattr(scheduler, "_schedulers", ())]
    own = [s for s in own if s not in parts and not isinstance(s, ReduceLROnPlateau)]
    return own[0] if len(own) == 1 and hasattr(own[0], "last_epoch") else None


def _sets_rates_of(scheduler: LRScheduler, optimiser: Optimizer) -> bool:
    """It may have been given a wrapper of the optimiser, as under Accelerate."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    return groups is optimiser.param_groups


def _detached(scheduler: LRScheduler) -> LRScheduler:
    """A copy that sets the rates of an optimiser with no parameters."""
    stand_in = object.__new__(Optimizer)
    stand_in.defaults = scheduler.optimizer.defaults
    stand_in.param_groups = [
        copy.deepcopy({**group, "params": []}) for group in scheduler.optimizer.param_groups
    ]
    # Copying a bound method would copy its owner, which may be the whole model.
    methods = filter(inspect.ismethod, getattr(scheduler, "lr_lambdas", ()))
    kept: dict[int, object] = {id(method): method for method in methods}
    return copy.deepcopy(scheduler, {id(scheduler.optimizer): stand_in, **kept})


def _stepped(scheduler: LRScheduler) -> Iterator[float]:
    while True:
        yield rate_of(scheduler.optimizer)
        scheduler.step()


def _past_the_peak(coming: Iterable[float]) -> list[float]:
    rates, top = list[float](), 0
    # Some refuse to go past their last step, and a scheduler warns that nothing was updated.
    with suppress(ValueError, ArithmeticError, AssertionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for rate in coming:
            rates.append(rate)
            top = len(rates) - 1 if rate > rates[top] else top
            has_fallen = top and rate < rates[top] / 2 and len(rates) > top + 3
            if has_fallen or len(rates) >= min(2 * top + _PAST_PEAK, _MOST_STEPS):
                break
    return rates
