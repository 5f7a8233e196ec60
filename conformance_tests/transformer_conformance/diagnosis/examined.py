"""What diagnosis needs from the examination of a component."""

from collections.abc import Callable, Mapping
from typing import Protocol

from transformer_conformance.diagnosis.fault_search import Diagnosis
from transformer_conformance.diagnosis.probes import Explanation
from transformer_conformance.harness.candidate import Candidate
from transformer_conformance.harness.case_search import Exploration
from transformer_conformance.harness.component import Check, Component
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.target_component import TargetComponent
from transformer_conformance.reporting.results import CheckResult, ComponentReport
from transformer_spec.variants import Choices


class Examined(Protocol):
    """`running.examination.Examination` implements and documents it."""

    entry: TargetComponent
    component: Component
    main_dtype: str | None
    shown: bool

    @property
    def choices(self) -> Choices: ...

    def diagnosis(self) -> Diagnosis: ...

    def parts(self) -> Mapping[str, "Examined"]: ...

    def report(self) -> ComponentReport: ...

    def result(self, check: Check, dtype: str | None) -> CheckResult: ...

    def formula_result(self) -> CheckResult: ...

    def explore(
        self,
        candidate: Candidate,
        check: Check,
        dtype: str | None,
        explanation: Explanation,
        shrink: bool = True,
        kind: Callable[..., Trial] = Trial,
    ) -> Exploration: ...
