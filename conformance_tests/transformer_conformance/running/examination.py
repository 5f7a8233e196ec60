"""One component of one target: binding it, naming its variants and running its checks."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from transformer_conformance.checks import COMPONENTS, needs
from transformer_conformance.diagnosis.blame import Blame
from transformer_conformance.diagnosis.fault_search import Diagnosis
from transformer_conformance.diagnosis.probes import Explanation
from transformer_conformance.diagnosis.variant_search import identify
from transformer_conformance.discovery.execution import Event, recording
from transformer_conformance.faults import MAY_BE_MEANT
from transformer_conformance.harness.candidate import Candidate
from transformer_conformance.harness.case_search import Counterexample, Exploration, explore
from transformer_conformance.harness.component import Check
from transformer_conformance.harness.draw import Draw
from transformer_conformance.harness.target_code import quiet, step
from transformer_conformance.harness.trial import Forgiving, Trial
from transformer_conformance.libraries.base import Library
from transformer_conformance.oracle.evaluation import Oracle
from transformer_conformance.records.dtypes import DTYPES, judged_as
from transformer_conformance.records.exceptions import (
    NoSuchSetting,
    Raised,
    Unverifiable,
    Violation,
)
from transformer_conformance.records.settings import PROFILES, Settings
from transformer_conformance.records.target_component import TargetComponent
from transformer_conformance.reporting.cause import Cause
from transformer_conformance.reporting.failing_case import grid_of, inputs_of
from transformer_conformance.reporting.results import (
    CheckResult,
    ComponentReport,
    Finding,
    test_id,
)
from transformer_conformance.running.replay import replay
from transformer_conformance.running.targets import Target
from transformer_conformance.running.tasks import Finish, Outcome
from transformer_spec.requirements import requirements
from transformer_spec.variants import VARIANTS, Choices

Job = tuple[Check, str | None]
"""A check and a dtype; None where the component takes no arrays."""


class Examination:
    """Everything is done on first use and once, so that pytest can ask for one job at a time."""

    def __init__(
        self,
        entry: TargetComponent,
        target: Target,
        library: Library,
        settings: Settings,
        finish: Finish,
    ) -> None:
        self.entry, self.target, self.library = entry, target, library
        self.component = component = COMPONENTS[entry.component]
        self.settings, self.expected = settings, settings.expected(component.name)
        self.siblings: Mapping[str, Examination] = {}
        """The target's other components that bear on it, whether asked for or not."""
        self.shown = False
        """Whether the report will hold all of its checks."""
        self.executed: set[Event] = set()
        """The calls into the target's files that its checks have made so far."""
        self.blame = Blame(self)
        self.label = f"{entry.target} {entry.component}"
        self.outcome: Outcome | None = None
        self._finish = finish
        self._results: dict[tuple[str, str | None], CheckResult] = {}

        asked = tuple(dict.fromkeys(settings.dtypes or entry.dtypes))
        if component.dtypes and asked and not set(asked) & set(component.dtypes):
            asked = (component.dtypes[0],)  # A half-precision model still has a float32 optimiser.
        self._claimed = asked or library.dtypes[:1]
        tried = sorted(asked, key=list(DTYPES).index) or library.dtypes
        usable = [name for name in tried if component.dtypes is None or name in component.dtypes]
        self._dtypes: list[str | None] = [*usable] or [None]
        self.main_dtype = self._dtypes[0]

    @property
    def name(self) -> str:
        """Of the definition, or of one adapter among several."""
        several = len(self.target.adapters) > 1
        return self.entry.target.rpartition(":")[2] if several else self.entry.name

    def jobs(self) -> list[Job]:
        wanted = self.settings.checks
        checks = [c for c in self.component.checks if not wanted or c.requirement in wanted]
        if not (self.expected and self.expected.keys() & self.choices.keys()):
            checks = [c for c in checks if not c.only_if_declared]
        checks = [c for c in checks if not c.features or self._takes(c.features)]
        if not (self.library.runs_kernels or (wanted and isinstance(self.entry.make, Exception))):
            checks = [c for c in checks if not c.only_for_kernels]
        if not (wanted or self.settings.profile == "thorough"):
            checks = [c for c in checks if not c.only_if_thorough]
        claimed: list[str | None] = [dtype for dtype in self._dtypes if dtype in self._claimed]
        dtypes = {"main": self._dtypes[:1], "claimed": claimed, "every": self._dtypes}
        return [(check, dtype) for check in checks for dtype in dtypes[check.dtypes]]

    def _takes(self, features: Sequence[str]) -> bool:
        return isinstance(self._candidate, Candidate) and self._candidate.takes(*features)

    def examine(self) -> Outcome:
        """Runs all of its jobs in this process, unless it has an outcome already."""
        if not self.outcome:
            self.outcome = Outcome(self._report(), self.diagnosis() if self.shown else None)
        return self.outcome

    def report(self) -> ComponentReport:
        return self.examine().report

    def _report(self) -> ComponentReport:
        results = tuple(self.result(*job) for job in self.jobs())
        return ComponentReport(
            component=self.component.name,
            target=self.entry.target,
            name=self.name,
            doubt=self.entry.unmatched or self.entry.doubt,
            conventions=self._conventions(),
            variants=self.departures,
            unexpected=self.unexpected,
            checks=results,
            executed=frozenset(self.executed),
        )

    def result(self, check: Check, dtype: str | None) -> CheckResult:
        key = check.requirement, dtype
        if key not in self._results:
            try:
                files = self.target.files if dtype == self.main_dtype else ()
                with quiet(), step(f"checking {self.label}"), recording(files, self.executed):
                    self._results[key] = self._run(check, dtype)
            except Violation as violation:
                self._results[key] = self._cannot_start(check, dtype, violation)
            except Exception as error:
                # Whatever goes wrong outside the target's own code is no evidence against it.
                own = isinstance(error, Unverifiable)
                reason = str(error) if own else f"the suite could not go on: {error!r}"
                self._results[key] = CheckResult(
                    requirement=key[0], dtype=dtype, status="unverified", reason=reason
                )
        return self._results[key]

    @property
    def departures(self) -> Choices:
        choices = {n: v for n, v in self.blame.choices.items() if n not in self.component.implied}
        return {n: value for n, value in choices.items() if value != VARIANTS[n].default}

    @property
    def unexpected(self) -> tuple[str, ...]:
        return tuple(name for name in self.departures if name not in self.expected)

    @property
    def choices(self) -> Choices:
        try:
            return self._identified
        except Exception:  # Each check meets the same error, and reports it.
            return {}

    @cached_property
    def _identified(self) -> Choices:
        if not isinstance(self._candidate, Candidate):
            return {}
        given = {}
        for name, others in self.component.inherits.items():
            default = VARIANTS[name].default
            found = (self._given_by(o).get(name, default) for o in others if o in self.siblings)
            fallback = self.entry.settled.get(name, self.expected.get(name, default))
            given[name] = next((value for value in found if value != default), fallback)
        # Close variants are told apart best in a precise dtype, whichever is to be judged.
        dtypes = [DTYPES[self.library.dtypes[0]], judged_as(self.main_dtype)]
        with quiet(), step(f"identifying {self.label}"), self.library.seeded(0):
            return identify(self._candidate, dtypes, given, self.expected)

    def _given_by(self, name: str) -> Choices:
        """A sibling's variants, behind its faults too, unless those depend on this component."""
        sibling = self.siblings[name]
        if self.component.name in sibling.component.parts:
            return sibling.choices
        self._finish([sibling] if sibling.shown else [], ())
        return sibling.diagnosis().choices

    @cached_property
    def _candidate(self) -> Candidate | Exception:
        try:
            with quiet(), step(f"building {self.label}"), self.library.seeded(0):
                thrifty = self.library.compiles and self.settings.profile != "thorough"
                return Candidate(
                    self.component, self.entry, self.library, self.settings.held, thrifty
                )
        except Exception as error:
            return error

    def _own_gap(self, violation: Violation) -> str:
        """A setting that the suite failed to supply is no fault of the code."""
        if not isinstance(error := violation.__cause__, NoSuchSetting):
            return ""
        return f"{error}; pin it among {self.entry.name}.arguments, under [tool.tspec.bind]"

    def _cannot_start(self, check: Check, dtype: str | None, violation: Violation) -> CheckResult:
        """It cannot be built, or it ends the process. One check reports that."""
        if gap := self._own_gap(violation):
            return CheckResult(
                requirement=check.requirement, dtype=dtype, status="unverified", reason=gap
            )
        first = next((job for job in self.jobs() if job[0].is_formula), self.jobs()[0])
        if (check, dtype) != first:
            reason = f"{first[0].requirement} must hold first"
            return CheckResult(
                requirement=check.requirement, dtype=dtype, status="not run", reason=reason
            )
        cause = Cause((violation.fault,), ()) if violation.fault else None
        dtype = None if isinstance(self.entry.make, Exception) else dtype
        finding = self._finding(check, dtype, Counterexample(violation, {}, (0, 0)), cause)
        return CheckResult(
            requirement=check.requirement, dtype=dtype, status="broken", finding=finding
        )

    def _run(self, check: Check, dtype: str | None) -> CheckResult:
        candidate, requirement = self._candidate, check.requirement
        if isinstance(candidate, Exception):
            raise candidate
        if reason := self._obstacle(candidate, check, dtype):
            return self._behind_the_known_faults(candidate, check, dtype, reason) or CheckResult(
                requirement=requirement, dtype=dtype, status="not run", reason=reason
            )

        # A crash that GEN-1 reports would hide what the other checks can find at other sizes.
        shape = [job for job in self.jobs() if job[0].requirement == "GEN-1" != requirement]
        crashes = any(self.result(*job).finding for job in shape)
        # Code whose parameters are not understood may rightly have limits on its sizes.
        kind = Forgiving if crashes or (self.entry.unmatched and self.component.fields) else Trial
        found = self.explore(candidate, check, dtype, Explanation(self._identified), kind=kind)
        example = found.broken or found.excused
        if example and (gap := self._own_gap(example.violation)):
            raise Unverifiable(gap)
        status = "broken" if example else "passed" if found.cases else "not run"
        is_main_formula = check.is_formula and dtype == self.main_dtype
        if status == "not run" and is_main_formula and not crashes:
            status = "unverified"
        # Finding the cause may run other checks, and those may ask for this result.
        result = self._results[requirement, dtype] = CheckResult(
            requirement=requirement,
            dtype=dtype,
            status=status,
            cases=found.cases,
            budget_used=0.0 if example else found.worst,
            reason="" if example or found.cases else found.uninformative,
            finding=self._finding(check, dtype, example) if example else None,
        )
        if not example:
            return result
        cause = self.blame.cause(candidate, check, dtype, example)
        doubtful = is_main_formula or isinstance(example.violation, Raised)
        if found.broken and doubtful and self.entry.tentative and not cause:
            raise Unverifiable(self.entry.tentative)
        if found.broken and cause and (choices := self.blame.choices) != self._identified:
            # Its variants showed only behind the fault. Under the wrong ones, the smallest input
            # may be one at which the variants differ, and the fault cannot show.
            again = self.explore(candidate, check, dtype, Explanation(choices), kind=kind)
            example = again.broken or example
        return replace(result, finding=self._finding(check, dtype, example, cause))

    def _behind_the_known_faults(
        self, candidate: Candidate, check: Check, dtype: str | None, obstacle: str
    ) -> CheckResult | None:
        """A second fault, found against a reference that has been given the formula's own."""
        formula = self._formula
        if dtype != self.main_dtype or obstacle != f"{formula.requirement} must hold first":
            return None
        # A fault changes a formula, and not the backward formula that the reference has for it.
        if needs.gradients in check.needs or not (known := self.diagnosis()).faults:
            return None
        try:
            found = self.explore(candidate, check, dtype, known.explanation(), kind=Forgiving)
        except (ValueError, IndexError, TypeError):  # A fault may not fit this check's cases.
            return None
        if not found.broken:
            return None
        result = CheckResult(
            requirement=check.requirement, dtype=dtype, status="broken", cases=found.cases
        )
        self._results[check.requirement, dtype] = result
        cause = self.blame.cause(candidate, check, dtype, found.broken)
        return replace(result, finding=self._finding(check, dtype, found.broken, cause))

    def explore(
        self,
        candidate: Candidate,
        check: Check,
        dtype: str | None,
        explanation: Explanation,
        shrink: bool = True,
        kind: Callable[..., Trial] = Trial,
    ) -> Exploration:
        oracle = Oracle(self.component.formula, explanation.choices, explanation.faults)

        def make_trial(draw: Draw) -> Trial:
            return kind(candidate, oracle, judged_as(dtype), draw, self.expected)

        job = f"{self.settings.seed} {self.component.name} {check.requirement} {dtype}"
        return explore(
            check, make_trial, PROFILES[self.settings.profile], zlib.crc32(job.encode()), shrink
        )

    def parts(self) -> dict[str, "Examination"]:
        """The innermost first. Those that the report shows have their outcomes."""
        parts = {n: self.siblings[n] for n in self.component.parts if n in self.siblings}
        self._finish([part for part in parts.values() if part.shown], ())
        return parts

    def diagnosis(self) -> Diagnosis:
        """Its variants and its faults, for a component that is built from it."""
        return (self.outcome and self.outcome.diagnosis) or self.blame.of_formula()

    @property
    def _formula(self) -> Check:
        checks: Sequence[Check] = self.component.checks
        return next(check for check in checks if check.is_formula)

    def formula_result(self) -> CheckResult:
        formula = self._formula
        for result in self.outcome.report.checks if self.outcome and self.shown else ():
            if (result.requirement, result.dtype) == (formula.requirement, self.main_dtype):
                return result
        return self.result(formula, self.main_dtype)

    def _obstacle(self, candidate: Candidate, check: Check, dtype: str | None) -> str | None:
        """Why running this job would say nothing new, or nothing true."""
        if candidate.unmatched and not (check.weight_free and dtype == self.main_dtype):
            return "GEN-7 must hold first" if candidate.flaw else "its weights are not matched"
        for need in check.needs:
            if reason := need(candidate, self._identified):
                return reason
        main = self.main_dtype
        if dtype != main and self.result(check, main).status == "unverified":
            return f"in other dtypes, being unverified in {main}"
        if dtype != main and self._is_broken(check, main):
            return f"in other dtypes, being broken in {main}"
        for earlier, _ in self.jobs():
            if earlier.requirement in check.after and self.result(earlier, main).finding:
                return f"{earlier.requirement} must hold first"
        presumes = check.after_formula or (self.entry.tentative and not check.weight_free)
        if candidate.unmatched or check.is_formula or not presumes:
            return None
        formula = self._formula
        if self.formula_result().status in ("unverified", "not run"):
            return f"{formula.requirement} must hold first"
        if check.after_formula and self._is_broken(formula, dtype):
            where = "" if self._is_broken(formula, main) else f" in {dtype}"
            return f"{formula.requirement} must hold first{where}"
        return None

    def _is_broken(self, check: Check, dtype: str | None) -> bool:
        """In `dtype` or in the main one, and with no excuse."""
        findings = (self.result(check, name).finding for name in (self.main_dtype, dtype))
        return any(finding and not finding.excused for finding in findings)

    def _finding(
        self, check: Check, dtype: str | None, example: Counterexample, cause: Cause | None = None
    ) -> Finding:
        violation, note = example.violation, ""
        if violation.excuse:
            note = violation.excuse
        elif requirements()[check.requirement].level == "SHOULD":
            note = "the requirement is a SHOULD"
        elif dtype and dtype not in self._claimed:
            note = f"nobody asked for {dtype}; with --dtype {dtype} it counts"
        verdict, accept = "fragile" if note else "fails", ""
        if not note and self._may_be_meant(check, dtype, violation, cause):
            identity = test_id(self.name, self.component.name, check.requirement)
            verdict = "differs"
            accept = f'"{identity}" = "WHY", under [tool.tspec.known] in pyproject.toml'
        picks = ", ".join(f"{label}={value}" for label, value in example.picks.items())
        return Finding(
            requirement=check.requirement,
            verdict=verdict,
            location=self.entry.location,
            accept=accept,
            message=violation.message,
            dtype=dtype,
            smallest=": ".join(part for part in (picks, violation.detail) if part),
            replay=replay(self.target, self.settings, self.entry, check.requirement, dtype),
            note=note,
            cause=cause,
            excused=bool(violation.excuse),
            inputs=inputs_of(example.case),
            errors=grid_of(example.errors),
        )

    def _may_be_meant(
        self, check: Check, dtype: str | None, violation: Violation, cause: Cause | None
    ) -> bool:
        """An adapter declares its code to be the spec's. Code that was only found does not."""
        if not self.entry.name:
            return False
        if cause and cause.faults:
            return MAY_BE_MEANT.issuperset(cause.faults)
        if cause and any(part.report().verdict == "fails" for part in self._blamed(cause)):
            return False
        is_finite = violation.errors is not None and ": it holds" not in violation.message
        return check.is_formula and dtype == self.main_dtype and is_finite

    def _blamed(self, cause: Cause) -> list["Examination"]:
        return [part for part in self.parts().values() if part.entry.name in cause.through]

    @property
    def ignored_keywords(self) -> tuple[str, ...]:
        """Those of an adapter's functions that the suite never passes."""
        if self.entry.name or not isinstance(self._candidate, Candidate):
            return ()
        return self._candidate.ignored

    def _conventions(self) -> dict[str, object]:
        candidate = self._candidate
        if not isinstance(candidate, Candidate):
            return dict(self.entry.conventions)
        interface = candidate.interface
        return {
            **self.entry.conventions,
            "call": f"({', '.join([*interface.positional, *sorted(interface.keywords)])})",
            "fields": sorted(candidate.fields),
            "dtypes": [name for name in self._dtypes if name],
        }
