"""A few outputs of the implementation, to hold against the reference under some explanation."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from transformer_conformance.harness.candidate import Candidate
from transformer_conformance.harness.draw import Regime, fixed
from transformer_conformance.harness.trial import Trial
from transformer_conformance.oracle.evaluation import OUTPUT, Formula, Oracle
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array, DType
from transformer_conformance.records.exceptions import Uninformative, Violation
from transformer_reference.substitution import Replacement
from transformer_spec.variants import VARIANTS, Choice, Choices

CLEARLY_CLOSER = 0.5
"""A variant is named only if it at least halves the distance, which rounding does not do."""

_EQUAL_LENGTHS = {axis: [5] for axis in ("length", "source", "queries", "keys")}
_POWERS = {"rotary_base": range(2, 8), "initial_rate": range(-2, 1), "final_rate": range(-2, 1)}
"""The powers of ten that a number may be near, where they are not those of an eps or a factor."""
_MISFITS = (ValueError, IndexError, KeyError, AttributeError)
"""What the reference raises under a fault that cannot occur in such a case."""


@dataclass(frozen=True)
class Explanation:
    choices: Choices
    faults: tuple[Replacement, ...] = ()

    def choosing(self, changes: Choices) -> "Explanation":
        return replace(self, choices={**self.choices, **changes})


def searchable(name: str, current: Choice) -> Sequence[Choice]:
    """A variant's values to try. Numbers are fitted, and the parameters show a learned table."""
    return [value for value in VARIANTS[name].values if value != "learned"] or [current]


def probe(
    candidate: Candidate, choices: Choices, dtype: DType, expected: Choices, regime: Regime
) -> Trial:
    oracle = Oracle(candidate.component.formula, dict(choices))
    return Trial(candidate, oracle, dtype, fixed(regime), expected)


class Probes:
    def __init__(self, seen: Sequence[tuple[Case, Array]], formula: Formula, dtype: DType) -> None:
        self.seen = [(case, output) for case, output in seen if np.isfinite(output).all()]
        self._formula, self.dtype = formula, dtype

    @classmethod
    def of(cls, regimes: Sequence[Regime], make_trial: Callable[[Regime], Trial]) -> "Probes":
        seen = []
        for regime in regimes:
            # Code that needs its sequences equally long has variants and other faults too.
            for trial in map(make_trial, (regime, {**regime, **_EQUAL_LENGTHS})):
                with suppress(Violation, Uninformative):
                    case = trial.case()
                    seen.append((case, trial.run(case)))
                    break
        return cls(seen, trial.candidate.component.formula, trial.dtype)

    def units(self, explanation: Explanation) -> float:
        """The worst element's error, in units of the budget."""
        oracle = Oracle(self._formula, explanation.choices, explanation.faults)
        budgets = ((oracle.output_budget(case, self.dtype), got) for case, got in self.seen)
        return max(budget.worst({OUTPUT: got}).units for budget, got in budgets)

    def distance(self, explanation: Explanation) -> float:
        """The relative error of an explanation. It is far cheaper than `units`, and ranks them."""
        return float(np.linalg.norm(self._errors(explanation)))

    def first_distance(self, explanation: Explanation) -> float:
        """`distance`, on the first probe alone."""
        return float(np.linalg.norm(self._errors(explanation, 1)))

    def fit_numbers(self, explanation: Explanation, names: Sequence[str]) -> Explanation:
        for name in names:
            if not VARIANTS[name].values:
                explanation = self._fit_number(explanation, name)
        return explanation

    def _fit_number(self, start: Explanation, name: str) -> Explanation:
        """Gauss-Newton from the best power of ten, then the roundest number that does as well."""

        def at(number: float) -> Explanation:
            return start.choosing({name: number})

        decades = [10.0**power for power in _POWERS.get(name, range(-12, 3))]
        number = min(decades, key=lambda n: self.distance(at(n)))
        for _ in range(5):
            errors = self._errors(at(number))
            slope = (self._errors(at(number * 1.001)) - errors) / (number * 0.001)
            step = float(slope @ errors / (slope @ slope)) if slope.any() else 0.0
            number = max(number - step, number / 10)
        good = self.distance(at(number)) / CLEARLY_CLOSER + self.dtype.roundoff / 4
        digits = (float(f"{number:.{count}g}") for count in range(1, 9))
        rounded = [float(start.choices[name]), *decades, 0.0, *digits]
        return next((at(n) for n in rounded if self.distance(at(n)) <= good), start)

    def _errors(self, explanation: Explanation, count: int | None = None) -> Array:
        """Each element's error over the norm of its output, so that all probes weigh the same."""
        oracle = Oracle(self._formula, explanation.choices, explanation.faults)
        try:
            errors = [
                (oracle.output(case) - got) / (np.linalg.norm(got) or 1)
                for case, got in self.seen[:count]
            ]
        except _MISFITS:
            errors = [np.full(got.shape, np.inf) for _, got in self.seen]
        joined: Array = np.concatenate(errors, axis=None)
        return np.nan_to_num(joined, nan=1e9, posinf=1e9, neginf=1e9)
