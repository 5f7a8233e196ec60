"""One component of one target: binding it, naming its variants and running its checks."""

import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial

import numpy as np

from transformer_conformance.candidate import Candidate
from transformer_conformance.component import Check, Component
from transformer_conformance.diagnose import Diagnosis, diagnose
from transformer_conformance.draw import Draw
from transformer_conformance.dtypes import DTYPES, FLOAT32, DType
from transformer_conformance.explore import Counterexample, Exploration, explore
from transformer_conformance.findings import Unverifiable, Violation
from transformer_conformance.identify import identify
from transformer_conformance.libraries.base import Library
from transformer_conformance.oracle.evaluation import Oracle
from transformer_conformance.probes import Explanation, probe
from transformer_conformance.replay import replay
from transformer_conformance.report import Cause, CheckResult, ComponentReport, Finding
from transformer_conformance.settings import PROFILES, Settings
from transformer_conformance.targets import Target
from transformer_conformance.trial import Trial
from transformer_spec.requirements import requirements
from transformer_spec.variants import VARIANTS, Choices

Job = tuple[Check, str | None]
"""A check and a dtype; None where the component takes no arrays."""


class Examination:
    """Everything is done on first use and once, so that pytest can ask for one job at a time."""

    def __init__(
        self,
        component: Component,
        target: Target,
        library: Library,
        settings: Settings,
        siblings: Mapping[str, "Examination"],
    ) -> None:
        """`siblings` are the target's components, whether the user asked for them or not."""
        assert target.adapter
        self.component, self.target, self.library = component, target, library
        self.settings, self.expected = settings, settings.expected(component.name)
        self._entry, self._siblings = target.adapter.components[component.name], siblings
        self._diagnoses: dict[str, Diagnosis] = {}
        self._results: dict[tuple[str, str | None], CheckResult] = {}

        asked = tuple(dict.fromkeys(settings.dtypes or target.adapter.dtypes))
        if component.dtypes and asked and not set(asked) & set(component.dtypes):
            asked = (component.dtypes[0],)  # A half-precision model still has a float32 optimiser.
        self._claimed = asked or library.dtypes[:1]
        tried = sorted(asked, key=list(DTYPES).index) or library.dtypes
        usable = [name for name in tried if component.dtypes is None or name in component.dtypes]
        self._dtypes: list[str | None] = [*usable] or [None]

    def jobs(self) -> list[Job]:
        wanted = self.settings.checks
        checks = [c for c in self.component.checks if not wanted or c.requirement in wanted]
        if not (self.expected and self.expected.keys() & self.choices.keys()):
            checks = [c for c in checks if not c.only_if_declared]
        claimed: list[str | None] = [dtype for dtype in self._dtypes if dtype in self._claimed]
        dtypes = {"main": self._dtypes[:1], "claimed": claimed, "every": self._dtypes}
        return [(check, dtype) for check in checks for dtype in dtypes[check.dtypes]]

    def report(self) -> ComponentReport:
        results = tuple(self.result(*job) for job in self.jobs())
        return ComponentReport(
            component=self.component.name,
            target=self.target.name,
            conventions=self._conventions(),
            variants=self.departures,
            unexpected=self.unexpected,
            checks=results,
        )

    def result(self, check: Check, dtype: str | None) -> CheckResult:
        key = check.requirement, dtype
        if key not in self._results:
            try:
                with _quiet():
                    self._results[key] = self._run(check, dtype)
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
        """Under a wrong formula, the variants show only once the faults are known."""
        choices = next((found.choices for found in self._diagnoses.values()), self.choices)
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
            found = (
                self._siblings[o].choices.get(name, default) for o in others if o in self._siblings
            )
            fallback = self.expected.get(name, default)
            given[name] = next((value for value in found if value != default), fallback)
        # Close variants are told apart best in a precise dtype, whichever is to be judged.
        dtypes = [DTYPES[self.library.dtypes[0]], _judged_as(self._dtypes[0])]
        with _quiet(), self.library.seeded(0):
            return identify(self._candidate, dtypes, given, self.expected)

    @cached_property
    def _candidate(self) -> Candidate | Exception:
        try:
            with _quiet(), self.library.seeded(0):
                return Candidate(self.component, self._entry, self.library)
        except Exception as error:
            return error

    def _run(self, check: Check, dtype: str | None) -> CheckResult:
        candidate, requirement = self._candidate, check.requirement
        if isinstance(candidate, Violation):
            finding = self._finding(check, self._dtypes[0], Counterexample(candidate, {}, (0, 0)))
            return CheckResult(
                requirement=requirement, dtype=dtype, status="broken", finding=finding
            )
        if isinstance(candidate, Exception):
            raise candidate
        if reason := self._obstacle(candidate, check, dtype):
            return CheckResult(
                requirement=requirement, dtype=dtype, status="not run", reason=reason
            )

        found = self._explore(candidate, check, dtype, Explanation(self._identified))
        example = found.broken or found.excused
        # In half precision, several faults could fit the same outputs.
        precise = _judged_as(dtype).roundoff == FLOAT32.roundoff
        if found.broken and check.telling and precise and dtype == self._dtypes[0]:
            with suppress(ValueError, IndexError):  # A fault may not fit these shapes at all.
                self._diagnose(candidate, check, dtype)
        status = "broken" if example else "passed" if found.cases else "not run"
        if status == "not run" and check.is_formula and dtype == self._dtypes[0]:
            status = "unverified"
        return CheckResult(
            requirement=requirement,
            dtype=dtype,
            status=status,
            cases=found.cases,
            budget_used=0.0 if example else found.worst,
            reason="" if example or found.cases else found.uninformative,
            finding=self._finding(check, dtype, example) if example else None,
        )

    def _explore(
        self, candidate: Candidate, check: Check, dtype: str | None, explanation: Explanation
    ) -> Exploration:
        oracle = Oracle(self.component.formula, explanation.choices, explanation.faults)

        def make_trial(draw: Draw) -> Trial:
            return Trial(candidate, oracle, _judged_as(dtype), draw, self.expected)

        job = f"{self.settings.seed} {self.component.name} {check.requirement} {dtype}"
        return explore(check, make_trial, PROFILES[self.settings.profile], zlib.crc32(job.encode()))

    def _diagnose(self, candidate: Candidate, check: Check, dtype: str | None) -> None:
        """A diagnosis stands only if the check passes against a reference with those faults."""
        make_trial = partial(probe, candidate, self.choices, _judged_as(dtype), {})
        parts = [part.as_part() for part in self._parts().values()]
        with self.library.seeded(0):
            found = diagnose(candidate, check, make_trial, self.choices, parts)
        if found and not self._explore(candidate, check, dtype, found.explanation()).broken:
            self._diagnoses[check.requirement] = found

    def _parts(self) -> dict[str, "Examination"]:
        return {
            name: self._siblings[name] for name in self.component.parts if name in self._siblings
        }

    def as_part(self) -> Diagnosis:
        """Its variants and its faults, for a component that is built from it."""
        formula = next(check for check in self.component.checks if check.is_formula)
        self.result(formula, self._dtypes[0])
        return self._diagnoses.get(formula.requirement, Diagnosis(self.choices))

    def _cause(self, requirement: str) -> Cause | None:
        if not (found := self._diagnoses.get(requirement)):
            return None
        shown = [] if self.settings.checks else self.settings.components or self._siblings
        blamed = {name: part.as_part().ids for name, part in self._parts().items() if name in shown}
        # `parts` lists the innermost first.
        homes = [
            next((name for name, ids in blamed.items() if id_ in ids), "") for id_ in found.ids
        ]
        return Cause(found.ids, tuple(dict.fromkeys(homes)) if all(homes) else ())

    def _obstacle(self, candidate: Candidate, check: Check, dtype: str | None) -> str | None:
        """Why running this job would say nothing new, or nothing true."""
        for need in check.needs:
            if reason := need(candidate, self._identified):
                return reason
        main = self._dtypes[0]
        if dtype != main and self._is_broken(check, main):
            return f"in other dtypes, being broken in {main}"
        for formula in self.component.checks:
            if check.after_formula and formula.is_formula and self._is_broken(formula, dtype):
                where = "" if self._is_broken(formula, main) else f" in {dtype}"
                return f"{formula.requirement} must hold first{where}"
        return None

    def _is_broken(self, check: Check, dtype: str | None) -> bool:
        """In `dtype` or in the main one, and with no excuse."""
        findings = (self.result(check, name).finding for name in (self._dtypes[0], dtype))
        return any(finding and not finding.excused for finding in findings)

    def _finding(self, check: Check, dtype: str | None, example: Counterexample) -> Finding:
        violation, note = example.violation, ""
        if violation.excuse:
            note = violation.excuse
        elif requirements()[check.requirement].level == "SHOULD":
            note = "the requirement is a SHOULD"
        elif dtype and dtype not in self._claimed:
            note = f"nobody asked for {dtype}; with --dtype {dtype} it counts"
        picks = ", ".join(f"{label}={value}" for label, value in example.picks.items())
        return Finding(
            requirement=check.requirement,
            verdict="fragile" if note else "fails",
            message=violation.message,
            dtype=dtype,
            smallest=": ".join(part for part in (picks, violation.detail) if part),
            replay=replay(
                self.target, self.settings, self.component.name, check.requirement, dtype
            ),
            note=note,
            cause=self._cause(check.requirement) if dtype == self._dtypes[0] else None,
            excused=bool(violation.excuse),
        )

    def _conventions(self) -> dict[str, object]:
        candidate = self._candidate
        if not isinstance(candidate, Candidate):
            return {}
        interface = candidate.interface
        return {
            "call": f"({', '.join([*interface.positional, *sorted(interface.keywords)])})",
            "fields": sorted(candidate.fields),
            "dtypes": [name for name in self._dtypes if name],
        }


def _judged_as(dtype: str | None) -> DType:
    """A component that takes no arrays has the budget of float32."""
    return DTYPES[dtype] if dtype else FLOAT32


@contextmanager
def _quiet() -> Iterator[None]:
    """Hard inputs make correct code warn, and a caller's filters must not turn that to failure."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield
