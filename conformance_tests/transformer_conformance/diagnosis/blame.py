"""The cause of each of one component's findings, and the part that is to blame for it."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from transformer_conformance.diagnosis.examined import Examined
from transformer_conformance.diagnosis.experiments import Experiments
from transformer_conformance.diagnosis.fault_search import Diagnosis, diagnose
from transformer_conformance.diagnosis.probes import Explanation, probe
from transformer_conformance.faults import FAULTS
from transformer_conformance.harness.candidate import EVALUATION, Candidate, Instance, Path
from transformer_conformance.harness.case_search import Counterexample
from transformer_conformance.harness.component import Check
from transformer_conformance.harness.trial import Forgiving, Trial
from transformer_conformance.oracle.evaluation import Oracle
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import DTYPES, Array
from transformer_conformance.records.exceptions import Raised, Uninformative, Violation
from transformer_conformance.reporting.cause import Cause
from transformer_conformance.reporting.results import Finding
from transformer_spec.variants import Choices

_TRIES, _SMALL = 4, 64
_FOLLOWS = {"MSK-5": "MSK-4"}
"""For a law about gradients, the law about outputs that the same faults break."""


class _Impersonation(Trial):
    """A trial that runs a faulty reference in place of the implementation."""

    def __init__(self, faulty: Explanation, candidate: Candidate, *rest: Any) -> None:
        super().__init__(candidate, *rest)
        self._faulty = Oracle(candidate.component.formula, faulty.choices, faulty.faults)

    def run(self, case: Case, path: Path = EVALUATION) -> Array:
        return self._faulty.output(case)

    def instance(self, case: Case) -> Instance:
        raise Uninformative("the reference has outputs alone")

    def is_repeatable(self, path: Path) -> bool:
        return True


class Blame:
    def __init__(self, examination: Examined) -> None:
        self._examination = examination
        self._diagnoses: dict[str, Diagnosis] = {}

    @property
    def choices(self) -> Choices:
        """Its variants. If its output is wrong, these are the ones found with the faults."""
        found = (diagnosis.choices for diagnosis in self._diagnoses.values())
        return next(found, self._examination.choices)

    def cause(
        self, candidate: Candidate, check: Check, dtype: str | None, example: Counterexample
    ) -> Cause | None:
        """The faults that broke this check, and the parts that hold them, if any are found."""
        with candidate.library.seeded(0):
            faults = self._faults(candidate, check, dtype, example)
        inner = list(self._findings_of_parts())
        if faults:
            homes = [
                next((part for part, f in inner if f.cause and fault in f.cause.faults), "")
                for fault in faults
            ]
            if all(homes):
                return Cause(faults, tuple(dict.fromkeys(homes)))
            return Cause(faults, (), tuple(itertools.compress(faults, homes)))
        # With no name for the fault, a part that breaks in the same way still takes the blame.
        formulas = {part.formula_result().requirement for part in self._shown_parts().values()}
        for part, finding in inner:
            alike = finding.requirement == check.requirement and finding.dtype == dtype
            unnamed = finding.requirement in formulas and finding.counts(strict=False)
            if (alike and not check.is_formula) or (
                check.is_formula and unnamed and not finding.cause
            ):
                return Cause((), (part,))
        return None

    def of_formula(self) -> Diagnosis:
        """The variants and the faults that explain its output in the main dtype."""
        formula = self._examination.formula_result()
        return self._diagnoses.get(formula.requirement, Diagnosis(self._examination.choices))

    def _shown_parts(self) -> dict[str, Examined]:
        return {name: part for name, part in self._examination.parts().items() if part.shown}

    def _findings_of_parts(self) -> Iterator[tuple[str, Finding]]:
        """Each finding of a part, with the part's name, from the innermost part outwards."""
        for name, part in self._shown_parts().items():
            yield from ((part.entry.name or name, finding) for finding in part.report().findings)

    def _faults(
        self, candidate: Candidate, check: Check, dtype: str | None, example: Counterexample
    ) -> tuple[str, ...]:
        if example.violation.fault:
            return (example.violation.fault,)
        examination, raised = self._examination, isinstance(example.violation, Raised)
        compares = check.telling and dtype == examination.main_dtype and not candidate.unmatched
        if compares and (found := self._diagnose(candidate, check, dtype)):
            self._diagnoses[check.requirement] = found
            if not raised:
                return found.ids
        elif check.is_formula or candidate.unmatched:
            found = None
        else:
            found = self.of_formula()
        if found and found.faults and not raised and self._explains(candidate, check, dtype, found):
            return found.ids
        known = found.explanation() if found else Explanation(examination.choices)
        seen = Experiments(examination, candidate, check, dtype, example, known)
        own = found.ids if found and compares else ()
        for fault in FAULTS.values():
            with suppress(Violation, Uninformative, ValueError, IndexError, KeyError):
                if any(sign(seen) for sign in fault.signs):
                    return (fault.id, *own)
        return own

    def _explains(
        self, candidate: Candidate, check: Check, dtype: str | None, found: Diagnosis
    ) -> bool:
        """Whether the reference, given the faults of the formula, breaks this law too."""
        examination, checks = self._examination, self._examination.component.checks
        check = next((c for c in checks if c.requirement == _FOLLOWS.get(check.requirement)), check)
        if check.after_formula or check.is_formula:
            return False
        with suppress(ValueError, IndexError):
            outcome = examination.explore(
                candidate,
                check,
                dtype,
                Explanation(found.choices),
                False,
                partial(_Impersonation, found.explanation()),
            )
            return bool(outcome.broken)
        return False

    def _diagnose(self, candidate: Candidate, check: Check, dtype: str | None) -> Diagnosis | None:
        """Faults that explain the outputs, confirmed by running the check against them."""
        examination = self._examination
        # In half precision, several faults could fit the same outputs.
        precise = DTYPES[candidate.library.dtypes[0]]
        make_trial = partial(probe, candidate, examination.choices, precise, {})
        parts = [part.diagnosis() for part in examination.parts().values()]
        for _ in range(_TRIES):
            found = diagnose(candidate, check, make_trial, examination.choices, parts)
            if not found:
                break
            try:
                outcome = examination.explore(
                    candidate, check, dtype, found.explanation(), False, Forgiving
                )
            except (ValueError, IndexError):  # A fault may not fit other shapes at all.
                break
            if not outcome.broken:
                return found if outcome.cases else None
            # The sizes that refute it may tell two similar faults apart.
            picks = outcome.broken.picks.items()
            sizes = {name: [x] for name, x in picks if type(x) is int and x <= _SMALL}
            check = replace(check, telling=[*check.telling, {**check.telling[0], **sizes}])
        return None
