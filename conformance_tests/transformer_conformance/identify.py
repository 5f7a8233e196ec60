"""Which named variants an implementation takes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from transformer_conformance.candidate import SAMPLE, Candidate
from transformer_conformance.cases import Case
from transformer_conformance.component import Regime, Search
from transformer_conformance.draw import fixed
from transformer_conformance.dtypes import Array, DType
from transformer_conformance.findings import Uninformative, Violation
from transformer_conformance.oracle.budget import OUTPUT_UNITS
from transformer_conformance.oracle.evaluation import OUTPUT, Oracle
from transformer_conformance.trial import Trial
from transformer_spec.parameters import parameters
from transformer_spec.variants import VARIANTS, Choice, Choices

_CLEARLY_CLOSER = 0.5
"""A departure is named only if it at least halves the distance, which rounding does not do."""
_EXACT_UNITS = 3
_DECADES = [10.0**power for power in range(-12, 3)]


def structural_choices(candidate: Candidate) -> dict[str, Choice]:
    """The variants that follow from which parameters it has."""
    choices: dict[str, Choice] = {}
    names = set(candidate.parameter_names)
    parts = {name.rpartition(".")[0] for name in names}
    for name, parameter in parameters(candidate.component.name, SAMPLE).items():
        if parameter.variant:
            variant, value = parameter.variant
            choices.setdefault(variant, VARIANTS[variant].default)
            lacks = parameter.default and name not in names and name.rpartition(".")[0] in parts
            if lacks or (not parameter.default and name in names):
                choices[variant] = value
    if candidate.component.structure:
        choices |= candidate.component.structure(candidate)
    return choices


def identify(
    candidate: Candidate, dtypes: Sequence[DType], given: Choices, expected: Choices
) -> Choices:
    """The value of each variant that concerns it, probed in the first of `dtypes` that it runs in.

    An `expected` value stays unless the outputs refute it.
    """
    component = candidate.component
    choices = structural_choices(candidate) | dict(given)

    def trial(regime: Regime) -> Trial:
        oracle = Oracle(component.formula, dict(choices))
        return Trial(candidate, oracle, dtype, fixed(regime), expected)

    for dtype in dtypes:  # noqa: B007 (`trial` reads it)
        with suppress(Violation, Uninformative):
            sample = trial({})
            sample.run(sample.case())
            break

    settled = {name for name, value in choices.items() if value != VARIANTS[name].default}
    if component.searches and "matmul_precision" in expected:
        choices["matmul_precision"] = expected["matmul_precision"]
    for search in component.searches:
        if any(need(candidate, choices) for need in search.needs):
            continue
        free = [name for name in search.variants if name not in settled]
        for name in free:
            choices[name] = expected.get(name, VARIANTS[name].default)
            if choices[name] not in _values(name, choices[name]):
                choices[name] = VARIANTS[name].default
        choices |= _Probes(search, trial).explain(dict(choices), free)
    if component.observe:
        with suppress(Violation, Uninformative):  # The checks will report it.
            choices |= component.observe(trial)
    searched = {name for search in component.searches for name in search.variants}
    return {name: v for name, v in choices.items() if name in searched or name not in given}


def _values(name: str, current: Choice) -> Sequence[Choice]:
    """A learned table shows in the parameters, so it is never searched for."""
    return [value for value in VARIANTS[name].values if value != "learned"] or [current]


class _Probes:
    """A few outputs of the implementation, to hold against the reference under each variant."""

    def __init__(self, search: Search, make_trial: Callable[[Regime], Trial]) -> None:
        self._admits = search.admits
        self._seen: list[tuple[Case, Array]] = []
        for regime in search.probes:
            trial = make_trial(regime)
            with suppress(Violation, Uninformative):
                case = trial.case()
                if np.isfinite(output := trial.run(case)).all():
                    self._seen.append((case, output))
        self._candidate, self._dtype = trial.candidate, trial.dtype

    def explain(self, start: Choices, free: Sequence[str]) -> Choices:
        """The choices that reproduce the outputs, or `start` if none do."""
        if not self._seen or self._units(start) <= _EXACT_UNITS:
            return start
        best = start
        for _ in range(2):  # A wrong number can blur a close discrete choice, and the reverse.
            best = self._closest(best, self._alternatives(best, free))
            for name in free:
                if not VARIANTS[name].values:
                    best = self._fit_number(best, name)
            if self._units(best) <= _EXACT_UNITS:
                return best
        options = [best]
        if self._candidate.library.device.startswith("cuda") and self._dtype.name == "float32":
            options.append({**best, "matmul_precision": "tf32"})
        return next((choices for choices in options if self._units(choices) <= OUTPUT_UNITS), start)

    def _alternatives(self, start: Choices, free: Sequence[str]) -> Iterator[Choices]:
        """Those with the fewest changes first."""
        product = itertools.product(*(_values(name, start[name]) for name in free))
        changes = [dict(zip(free, values, strict=True)) for values in product]
        changes.sort(key=lambda change: sum(start[name] != change[name] for name in free))
        return filter(self._admits, ({**start, **change} for change in changes[1:]))

    def _closest(self, best: Choices, others: Iterator[Choices]) -> Choices:
        distance = self._distance(best)
        for choices in others:
            if (other := self._distance(choices)) < _CLEARLY_CLOSER * distance:
                best, distance = choices, other
        return best

    def _fit_number(self, start: Choices, name: str) -> Choices:
        """Gauss-Newton from the best power of ten, then the roundest number that does as well."""

        def at(number: float) -> Choices:
            return {**start, name: number}

        number = min(_DECADES, key=lambda n: self._distance(at(n)))
        for _ in range(5):
            errors = self._errors(at(number))
            slope = (self._errors(at(number * 1.001)) - errors) / (number * 0.001)
            step = float(slope @ errors / (slope @ slope)) if slope.any() else 0.0
            number = max(number - step, number / 10)
        good = self._distance(at(number)) / _CLEARLY_CLOSER + self._dtype.roundoff / 4
        digits = (float(f"{number:.{count}g}") for count in range(1, 9))
        rounded = [float(start[name]), *_DECADES, 0.0, *digits]
        return next((at(n) for n in rounded if self._distance(at(n)) <= good), start)

    def _errors(self, choices: Choices) -> Array:
        """Relative to each probe's size, so that all weigh the same."""
        oracle = Oracle(self._candidate.component.formula, choices)
        return np.concatenate(
            [
                np.nan_to_num(oracle.output(case) - got, nan=1e9).ravel()
                / (np.linalg.norm(got) or 1)
                for case, got in self._seen
            ]
        )

    def _distance(self, choices: Choices) -> float:
        return float(np.linalg.norm(self._errors(choices)))

    def _units(self, choices: Choices) -> float:
        oracle = Oracle(self._candidate.component.formula, choices)
        return max(
            oracle.output_budget(case, self._dtype).worst({OUTPUT: got}).units
            for case, got in self._seen
        )
