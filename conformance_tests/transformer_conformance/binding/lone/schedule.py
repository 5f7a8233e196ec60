"""A warm-up that is followed by a decay: a function of the step, or a PyTorch scheduler."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from inspect import Parameter
from typing import Any

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.attempts import Binding, Failures
from transformer_conformance.binding.entries import entry_for
from transformer_conformance.binding.lone.ways import Way, is_required, usual, ways
from transformer_conformance.binding.recipe import Subject, Value
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.records.exceptions import Raised

_WARMUP, _TOTAL, _PEAK = 10, 50, 0.003
_FLOOR_SHARE = 0.1
_ROLES = ("step", "warmup", "total", "peak", "floor")

Rates = Callable[[int], float]


def schedule_bindings(failures: Failures) -> Iterator[Binding]:
    subject = failures.subject
    definition = subject.definition
    if definition.is_module or subject.library.name == "jax":
        return
    has_optimizer = any(
        hints.size_roles(n, subject.kind) == ("optimizer",) for n in definition.mentions
    )
    method = "step" if has_optimizer and definition.is_class else ""
    values = _values(_WARMUP, _TOTAL, _PEAK, has_optimizer) | {"step": 1}
    for way in ways(failures, partial(_options, subject), values, method):
        try:
            with target_code():
                rates = _rates(way, _WARMUP, _TOTAL, _PEAK)
                curve = np.array([rates(step) for step in range(_TOTAL)])
        except Raised as error:
            failures.note(way, error)
            continue
        taken = way.recipe.taken
        is_told = taken & {"warmup", "warmup_share"} and taken & {"total", "decay_steps"}
        if is_told and _warms_up_and_decays(curve, "cos" in definition.all_mentions):
            yield _binding(way, curve)


def _options(subject: Subject, parameter: Parameter) -> Sequence[Value | None]:
    roles = hints.size_roles(parameter.name, subject.kind)
    if hints.is_flag(parameter) or hints.matches(hints.CONFIG, parameter.name):
        return usual(subject, parameter)
    if roles == ("step",) and parameter.default is None:
        return [None, "step"]
    if roles == ("floor",) and not parameter.default:
        return [None]
    return roles or (_ROLES if is_required(parameter) else [None])


def _values(warmup: int, total: int, peak: float, with_optimizer: bool) -> dict[str, Any]:
    values = {"warmup": warmup, "total": total, "peak": peak, "floor": _FLOOR_SHARE * peak}
    values |= {"warmup_share": warmup / total, "decay_steps": total - warmup}
    values |= {"floor_share": _FLOOR_SHARE}
    return values | ({"optimizer": _optimizer(peak)} if with_optimizer else {})


def _optimizer(rate: float) -> Any:
    import torch

    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=rate)


def _rates(way: Way, warmup: int, total: int, peak: float) -> Rates:
    """By the step, counted from 0."""
    values = _values(warmup, total, peak, way.takes("optimizer"))
    if not way.takes("optimizer"):
        if way.takes("step"):
            return lambda step: float(way.run(**values, step=step))
        made = way.run(**values)  # It gives the function of the step.
        return lambda step: float(made(step))
    groups, is_told = values["optimizer"].param_groups, way.takes("step")
    built = way.build(**values)
    # A function that is not told the step makes a scheduler.
    scheduler = None if way.method or is_told else built.call(way.roles, {})
    rates = []
    for step in range(total):
        if is_told:
            built.call(way.roles, {name: step for name, r in way.roles.items() if r == "step"})
        rates.append(float(groups[0]["lr"]))
        if scheduler:
            scheduler.step()
        elif not is_told:
            built.call(way.roles, {})
    if not is_told and rates[0] == peak:  # It sets the rate just before each update.
        rates = [*rates[1:], float(groups[0]["lr"])]
    return rates.__getitem__


def _warms_up_and_decays(curve: Any, has_cosine: bool) -> bool:
    """Other decays than a cosine or a straight line are no mistakes, so they are left alone."""
    rising, falling = curve[: _WARMUP - 1], curve[_WARMUP + 1 : _TOTAL // 2 + 1]
    if not (np.isfinite(curve).all() and np.all(np.diff(rising) > 0) and curve.min() >= 0):
        return False
    is_straight = np.allclose(np.diff(falling, 2), 0, atol=1e-6 * curve.max())
    peaks_in_time = abs(int(curve[: _TOTAL // 2].argmax()) - _WARMUP) <= 2
    return bool(peaks_in_time and np.all(np.diff(falling) < 0) and (has_cosine or is_straight))


def _binding(way: Way, curve: Any) -> Binding:
    rates = cache(partial(_rates, way))
    is_told_the_peak = way.takes("optimizer") or "peak" in way.recipe.taken

    @cache
    def own_peak() -> float:
        """That of a multiplier, or of code with a rate of its own: where a long warm-up ends."""
        return float(f"{rates(10**7, 10**8, _PEAK)(10**7 - 1):.5g}")

    def make(step: int, warmup: int, total: int, peak: float) -> float:
        rate = rates(warmup, total, peak)(step)
        return rate if is_told_the_peak else rate * peak / own_peak()

    called = f"{way}{'; through an optimiser' * way.takes('optimizer')}"
    if has_floor := bool(way.recipe.taken & {"floor", "floor_share"}):
        called += f"; given a floor of {_FLOOR_SHARE} times the peak"
    entry = entry_for(way.recipe, "rate_schedule", make, called)
    # Under the right roles it reaches the peak, falls until the end, and is then at its floor.
    misses_peak = is_told_the_peak and not 0.85 < curve.max() / _PEAK < 1.15
    ends_early = not np.all(np.diff(curve[_WARMUP + 1 : -1]) < 0)
    above_floor = int(20 * abs(curve[-1] / curve.max() - _FLOOR_SHARE * has_floor))
    return Binding(entry, way.recipe, 20 * (misses_peak + ends_early) + above_floor)
