"""Experiments on a broken check, for the signs of a fault."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transformer_conformance.diagnosis.examined import Examined
from transformer_conformance.diagnosis.probes import Explanation, probe
from transformer_conformance.faults.fault import Form
from transformer_conformance.harness.candidate import Candidate
from transformer_conformance.harness.case_search import Counterexample
from transformer_conformance.harness.component import Check
from transformer_conformance.harness.draw import Regime
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.dtypes import FLOAT32, judged_as
from transformer_conformance.records.exceptions import Uninformative, Violation


class Experiments:
    """Follow-up experiments on a broken check. `Evidence` documents the methods."""

    def __init__(
        self,
        examination: Examined,
        candidate: Candidate,
        check: Check,
        dtype: str | None,
        example: Counterexample,
        known: Explanation,
    ) -> None:
        """`known` holds the variants, and the faults that are already diagnosed."""
        self.requirement, self.violation, self.candidate = (
            check.requirement,
            example.violation,
            candidate,
        )
        self.picks: Mapping[str, Any] = example.picks
        self.is_precise = judged_as(dtype).roundoff == FLOAT32.roundoff
        self._examination, self._check, self._dtype, self._known = examination, check, dtype, known

    def passes(self, regime: Regime, form: Form = ()) -> bool:
        alike = {label: [pick] for label, pick in self.picks.items() if type(pick) is not int}
        only = self._check.regimes[0] if len(self._check.regimes) == 1 else {}
        check = replace(self._check, regimes=[{**only, **alike, **regime}], effort=2)
        return self._passes(
            check, self._dtype, replace(self._known, faults=self._known.faults + form)
        )

    def matches(self, regime: Regime, form: Form) -> bool:
        if self.candidate.unmatched:
            return False
        formula = next(check for check in self._examination.component.checks if check.is_formula)
        explanation = replace(self._known, faults=self._known.faults + form)
        return self._passes(replace(formula, regimes=[regime]), self._dtype, explanation)

    def runs(self, regime: Regime) -> bool:
        trial = self.trial(regime)
        try:
            trial.run(trial.case())
        except (Violation, Uninformative):
            return False
        return True

    def holds(self, *requirements: str) -> bool:
        examination = self._examination
        checks = [c for c in examination.component.checks if c.requirement in requirements]
        return not any(examination.result(c, examination.main_dtype).finding for c in checks)

    def holds_in_float32(self) -> bool:
        return self._passes(self._check, "float32", self._known)

    def trial(self, regime: Regime) -> Trial:
        return probe(self.candidate, self._known.choices, judged_as(self._dtype), {}, regime)

    def _passes(self, check: Check, dtype: str | None, explanation: Explanation) -> bool:
        found = self._examination.explore(self.candidate, check, dtype, explanation, shrink=False)
        return bool(found.cases) and not found.broken
