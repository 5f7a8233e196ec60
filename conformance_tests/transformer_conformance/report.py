"""The result of a run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from transformer_conformance.cause import Cause
from transformer_spec import SPEC_VERSION
from transformer_spec.variants import Choice

VERDICTS = ("conforms", "variant", "fragile", "unverified", "fails")
"""From best to worst."""


def worst(verdicts: Iterable[str]) -> str:
    """Having checked nothing is no pass."""
    return max(verdicts, key=VERDICTS.index, default="unverified")


def test_id(*parts: str | None) -> str:
    """Of a definition's name, the component, the requirement and the dtype."""
    return "-".join(filter(None, parts))


def covers(key: str, identity: str) -> bool:
    """A known failure is listed under any whole parts of a test's id."""
    return f"-{key}-" in f"-{identity}-"


@dataclass(frozen=True, kw_only=True)
class Finding:
    requirement: str
    verdict: str
    """fails or fragile."""
    message: str
    dtype: str | None
    smallest: str = ""
    replay: str = ""
    note: str = ""
    """Why it is only fragile."""
    excused: bool = False
    """Whether the input lay outside the ordinary range."""
    cause: Cause | None = None
    inputs: str = field(default="", repr=False)
    """The smallest case's arrays, and the `errors` of a larger one, for a page."""
    errors: tuple[tuple[float, ...], ...] = field(default=(), repr=False)

    def to_json(self) -> dict[str, Any]:
        own = {
            name: value
            for name, value in vars(self).items()
            if name not in ("cause", "inputs", "errors")
        }
        return own | (self.cause.to_json() if self.cause else {})


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    """One check in one dtype. `status` is passed, broken, not run or unverified."""

    requirement: str
    dtype: str | None
    status: str
    cases: int = 0
    budget_used: float = 0.0
    reason: str = ""
    finding: Finding | None = None


def is_stale(key: str, results: Iterable[tuple[str, CheckResult]], partial: bool) -> bool:
    statuses = {result.status for identity, result in results if covers(key, identity)}
    return "broken" not in statuses and ("passed" in statuses or not partial)


@dataclass(frozen=True, kw_only=True)
class ComponentReport:
    component: str
    target: str
    name: str = ""
    """The class or function that was bound. An adapter's component has none."""
    doubt: str = ""
    """What binding left open."""
    conventions: Mapping[str, Any] = field(default_factory=dict)
    """How it was called."""
    variants: Mapping[str, Choice] = field(default_factory=dict)
    """Its departures from the spec's choices."""
    unexpected: tuple[str, ...] = ()
    """Those of them that the user has not declared."""
    checks: tuple[CheckResult, ...] = ()

    @property
    def label(self) -> str:
        return f"{self.component} {self.target}" if self.name else self.component

    def test_id(self, check: CheckResult) -> str:
        return test_id(self.name, self.component, check.requirement, check.dtype)

    @property
    def findings(self) -> list[Finding]:
        return [check.finding for check in self.checks if check.finding]

    @property
    def reason(self) -> str:
        """Why it could not be verified, if it could not."""
        blocked = [check for check in self.checks if check.status == "unverified"]
        if not blocked and all(check.status == "not run" for check in self.checks):
            blocked = list(self.checks)
        return blocked[0].reason if blocked else self.doubt

    @property
    def verdict(self) -> str:
        own = "unverified" if self.reason else "variant" if self.unexpected else "conforms"
        return worst([own, *(finding.verdict for finding in self.findings)])

    def to_json(self) -> dict[str, Any]:
        return {
            "component": self.component,
            "target": self.target,
            "verdict": self.verdict,
            "reason": self.reason,
            "conventions": dict(self.conventions),
            "variants": dict(self.variants),
            "findings": [finding.to_json() for finding in self.findings],
            "checks": [{n: v for n, v in vars(c).items() if n != "finding"} for c in self.checks],
        }


@dataclass(frozen=True, kw_only=True)
class Report:
    target: str
    device: str
    profile: str
    seed: int
    strict: bool
    components: tuple[ComponentReport, ...]
    absent: tuple[str, ...]
    skipped: Mapping[str, str] = field(default_factory=dict)
    """The definitions that were not examined, each with the reason."""
    reason: str = ""
    """Why nothing was checked, if nothing was."""
    known: Mapping[str, str] = field(default_factory=dict)
    """The reason for each failure that is accepted."""
    partial: bool = False
    """Whether only some components, checks or dtypes were asked for."""

    @property
    def verdict(self) -> str:
        return worst(component.verdict for component in self.components)

    def excuse(self, component: ComponentReport, check: CheckResult) -> str:
        identity = component.test_id(check)
        return next((why for key, why in self.known.items() if covers(key, identity)), "")

    @property
    def stale(self) -> list[str]:
        """The known failures that are none."""
        results = [(c.test_id(check), check) for c in self.components for check in c.checks]
        return [key for key in self.known if is_stale(key, results, self.partial)]

    @property
    def exit_code(self) -> int:
        for component in self.components:
            for check in component.checks:
                counts = check.finding and (self.strict or check.finding.verdict == "fails")
                if counts and not self.excuse(component, check):
                    return 1
        if self.stale or (
            self.strict and any(c.unexpected and not c.reason for c in self.components)
        ):
            return 1
        return 2 if not self.components or any(c.reason for c in self.components) else 0

    def to_json(self) -> dict[str, Any]:
        run = ("verdict", "reason", "target", "device", "profile", "seed", "strict")
        return {
            "spec_version": SPEC_VERSION,
            **{name: getattr(self, name) for name in run},
            "components": [component.to_json() for component in self.components],
            "absent": list(self.absent),
            "skipped": dict(self.skipped),
            "known": dict(self.known),
            "stale": self.stale,
        }

    def __str__(self) -> str:
        from transformer_conformance.render import render

        return render(self).plain
