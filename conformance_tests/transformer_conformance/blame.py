"""The cause of each of one component's findings, and the part that is to blame for it."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from transformer_conformance.candidate import Candidate
from transformer_conformance.cause import Cause
from transformer_conformance.component import Check
from transformer_conformance.diagnose import Diagnosis, diagnose
from transformer_conformance.dtypes import FLOAT32, judged_as
from transformer_conformance.explore import Counterexample
from transformer_conformance.probes import probe
from transformer_spec.variants import Choices

if TYPE_CHECKING:
    from transformer_conformance.examination import Examination


class Blame:
    def __init__(self, examination: Examination) -> None:
        self._examination = examination
        self._diagnoses: dict[str, Diagnosis] = {}

    @property
    def choices(self) -> Choices:
        """Under a wrong formula, the variants show only once the faults are known."""
        found = (diagnosis.choices for diagnosis in self._diagnoses.values())
        return next(found, self._examination.choices)

    def cause(
        self, candidate: Candidate, check: Check, dtype: str | None, example: Counterexample
    ) -> Cause | None:
        """Called once for each check that breaks."""
        examination = self._examination
        # In half precision, several faults could fit the same outputs.
        precise = judged_as(dtype).roundoff == FLOAT32.roundoff
        if dtype != examination.main_dtype or example.violation.excuse:
            return None
        if check.telling and precise:
            with suppress(ValueError, IndexError):  # A fault may not fit these shapes at all.
                self._diagnose(candidate, check, dtype)
        if not (found := self._diagnoses.get(check.requirement)):
            return None
        parts = examination.parts()
        blamed = {name: part.blame.as_part().ids for name, part in parts.items() if part.shown}
        # `parts` lists the innermost first.
        homes = [
            next((name for name, ids in blamed.items() if id_ in ids), "") for id_ in found.ids
        ]
        return Cause(found.ids, tuple(dict.fromkeys(homes)) if all(homes) else ())

    def as_part(self) -> Diagnosis:
        """Its variants and its faults, for a component that is built from it."""
        formula = self._examination.formula_result()
        return self._diagnoses.get(formula.requirement, Diagnosis(self._examination.choices))

    def _diagnose(self, candidate: Candidate, check: Check, dtype: str | None) -> None:
        """A diagnosis stands only if the check passes against a reference with those faults."""
        examination = self._examination
        make_trial = partial(probe, candidate, examination.choices, judged_as(dtype), {})
        parts = [part.blame.as_part() for part in examination.parts().values()]
        with candidate.library.seeded(0):
            found = diagnose(candidate, check, make_trial, examination.choices, parts)
        if found and not examination.explore(candidate, check, dtype, found.explanation()).broken:
            self._diagnoses[check.requirement] = found
