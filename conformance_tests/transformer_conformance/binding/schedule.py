"""The learning rate: a function of the step, a scheduler, or a wrapper around an optimiser."""

import inspect
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from transformer_conformance.binding.attempts import Binding, Failures, NoComponent, best
from transformer_conformance.binding.entries import entry_for
from transformer_conformance.binding.hints import Fixed
from transformer_conformance.binding.recipe import (
    PROBE,
    Built,
    Recipe,
    Subject,
    Value,
    assignments,
    describe,
    parameters_of,
    recipes,
)
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.records.exceptions import Raised, Uninformative

_MOST_UPDATES, _FIRST_RATE = 1000, 1.0
_METHODS = (r"step\w*", r"(?!_)\w*update\w*", r"__call__", r"(get_)?(rate|lr|learning_rate)")


@dataclass(frozen=True)
class _Way:
    recipe: Recipe
    roles: Mapping[str, Value]
    """Those of a function. A class is called by one of its methods."""
    first: int
    """The number that the code gives to the first update."""
    method: int = 0
    """Which of a class's methods advances it, counted from the likeliest."""

    def rates(self, d_model: int, warmup: int, step: int) -> Iterator[float]:
        """From update number `step` on, if it can start there, or else from the first."""
        optimizer = _optimizer() if "optimizer" in self._all_roles else None
        extra = {
            "parameters": _parameters() if self.is_driven else None,
            "warmup": warmup,
            "optimizer": optimizer,
            "step": step - 1 + self.first,
        }
        built = self.recipe.build(replace(PROBE, d_model=d_model), **extra)
        schedule = built.module if built.module is not None else built.call(self.roles, {})
        if "step" in self.roles.values():
            yield float(schedule)
        elif "parameters" in self._all_roles:  # It is an optimiser, which sets its own rate.
            for number in range(1, _MOST_UPDATES + 1):
                self._advance(built, schedule, number)
                yield schedule.param_groups[0]["lr"]
        elif optimizer is None:
            yield float(self._advance(built, schedule, step))
        else:
            yield from self._driven(built, schedule, optimizer)

    @property
    def _all_roles(self) -> list[Value]:
        return [*self.recipe.arguments.values(), *self.roles.values()]

    @property
    def is_driven(self) -> bool:
        return "optimizer" in self._all_roles or "parameters" in self._all_roles

    def _driven(self, built: Built, schedule: Any, optimizer: Any) -> Iterator[float]:
        set_at_once = (
            hasattr(schedule, "last_epoch") or optimizer.param_groups[0]["lr"] != _FIRST_RATE
        )
        for step in range(1, _MOST_UPDATES + 1):
            if set_at_once and hasattr(schedule, "last_epoch"):
                optimizer.step()
            before = optimizer.param_groups[0]["lr"]
            self._advance(built, schedule, step)
            after = optimizer.param_groups[0]["lr"]
            yield optimizer.used.pop() if optimizer.used else before if set_at_once else after

    def _advance(self, built: Built, schedule: Any, step: int) -> Any:
        names = [n for p in _METHODS for n in dir(schedule) if re.fullmatch(p, n)]
        methods = [m for name in dict.fromkeys(names) if callable(m := getattr(schedule, name))]
        method = (methods or [schedule])[self.method]
        method = schedule if inspect.isfunction(schedule) else method
        wanted = [p for p in parameters_of(method) if p.default is p.empty or not self.is_driven]
        roles = {p.name: Fixed(step - 1 + self.first) for p in wanted[:1]}
        return replace(built, function=method).call(roles, {})


def bind_schedule(subject: Subject) -> Binding:
    failures = Failures(subject)
    return best(failures, _bindings(failures))


def _bindings(failures: Failures) -> Iterator[Binding]:
    subject, definition = failures.subject, failures.subject.definition
    around = definition.file.read_text(errors="replace") if definition.file else definition.code
    for recipe in recipes(subject, warmup=10):
        own = [] if definition.is_class else recipe.build(PROBE, warmup=10).parameters()
        for roles, guessed in assignments(subject, own):
            way = _Way(recipe, roles, 1)
            # Counting from 0 is a convention only where something shows that a caller does so.
            from_zero = way.is_driven or re.search(r"LambdaLR|(0|zero)[- ](based|indexed)", around)
            for method, first in itertools.product(
                range(3 if definition.is_class else 1), (1, 0) if from_zero else (1,)
            ):
                try:
                    yield _bind(replace(way, first=first, method=method))
                except Raised as error:
                    failures.note(recipe, error, recipe.guessed + guessed)


def _bind(way: _Way) -> Binding:
    @cache
    def driven(d_model: int, warmup: int) -> list[float]:
        return list(way.rates(d_model, warmup, 1))

    def make(step: int, d_model: int, warmup: int) -> float:
        if not way.is_driven:
            return next(way.rates(d_model, warmup, step))
        if step > _MOST_UPDATES:
            raise Uninformative(f"an optimiser is run for {_MOST_UPDATES:,} updates at most")
        return driven(d_model, warmup)[step - 1]

    with target_code():
        first, second = (make(step, PROBE.d_model, 10) for step in (1, 2))
    if not {"d_model", "warmup"} <= way.recipe.taken:
        raise NoComponent("a schedule that does not take d_model and the warm-up")
    if way.is_driven and first == second == _FIRST_RATE:
        raise Raised("leaves the optimiser's rate as it was")
    called = "through an optimiser" if way.is_driven else f"({describe(way.roles) or 'step'})"
    called += "" if way.first else "; counts from 0"
    entry = entry_for(way.recipe, "learning_rate", make, called)
    return Binding(entry, way.recipe, not math.isclose(second, 2 * first, rel_tol=1e-5))


def _parameters() -> list[Any]:
    import torch

    return [torch.zeros(1, requires_grad=True)]


def _optimizer() -> Any:
    """One that notes the rate of each update."""
    import torch

    class Noting(torch.optim.Optimizer):
        def step(self, closure: Any = None) -> Any:
            self.used = [self.param_groups[0]["lr"]]

    optimizer = Noting(_parameters(), {"lr": _FIRST_RATE})
    optimizer.used = []
    return optimizer
