"""A whole model in a run. It is judged by observing a call, where other components are examined."""

from dataclasses import replace

from transformer_conformance.checks import COMPONENTS
from transformer_conformance.discovery.execution import Event, recording
from transformer_conformance.harness.target_code import step
from transformer_conformance.records.exceptions import Violation
from transformer_conformance.records.settings import Settings
from transformer_conformance.records.target_component import TargetModel
from transformer_conformance.reporting.results import (
    CheckResult,
    ComponentReport,
    Finding,
    Unjudged,
)
from transformer_conformance.running.replay import replay
from transformer_conformance.running.targets import Target
from transformer_conformance.running.tasks import Outcome
from transformer_spec import InputError


class Observed:
    """It has as much of an `Examination` as a run and its workers need."""

    def __init__(self, entry: TargetModel, target: Target, settings: Settings) -> None:
        self.entry, self.target, self.settings = entry, target, settings
        self.component = COMPONENTS[entry.component]
        self.label = f"{entry.target} {entry.component}"
        self.outcome: Outcome | None = None

    def examine(self) -> Outcome:
        if not self.outcome:
            try:
                with step(f"observing {self.label}"):
                    self.outcome = self._observe()
            except Violation as violation:  # An earlier worker ended in it.
                self.outcome = Outcome(self._ending(violation), None)
        return self.outcome

    def report(self) -> ComponentReport:
        return self.examine().report

    def _observe(self) -> Outcome:
        report, unjudged = self._judged()
        checks = tuple(map(self._with_replay, report.checks))
        return Outcome(replace(report, checks=checks), None, tuple(unjudged))

    def _judged(self) -> tuple[ComponentReport, list[Unjudged]]:
        return self._observed(self.entry, self.settings)

    def _observed(
        self, entry: TargetModel, settings: Settings
    ) -> tuple[ComponentReport, list[Unjudged]]:
        from transformer_conformance.observing.judging import observe  # It needs PyTorch.

        executed: set[Event] = set()
        with recording(self.target.files, executed):
            try:
                report, unjudged = observe(entry, settings)
            except (InputError, Violation):
                raise
            except Exception as error:  # It is no evidence against the target.
                reason = f"the suite could not go on: {error!r}"
                check = CheckResult(
                    requirement="MOD-1", dtype=None, status="unverified", reason=reason
                )
                report, unjudged = _report(entry, check), []
        return replace(report, executed=frozenset(executed)), unjudged

    def _with_replay(self, check: CheckResult) -> CheckResult:
        if not check.finding:
            return check
        is_cast = self.settings.dtypes or check.finding.verdict == "fragile"
        dtype = check.dtype if is_cast else None
        line = replay(self.target, self.settings, self.entry, check.requirement, dtype)
        return replace(check, finding=replace(check.finding, replay=line))

    def _ending(self, violation: Violation) -> ComponentReport:
        finding = Finding(
            requirement="GEN-1", verdict="fails", message=violation.message, dtype=None
        )
        check = CheckResult(requirement="GEN-1", dtype=None, status="broken", finding=finding)
        return _report(self.entry, check)


def _report(entry: TargetModel, check: CheckResult) -> ComponentReport:
    return ComponentReport(
        component=entry.component,
        target=entry.target,
        name=entry.name,
        conventions=entry.conventions,
        checks=(check,),
    )
