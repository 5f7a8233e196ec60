"""The results of checks and of components."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from transformer_conformance.reporting.cause import Cause
from transformer_spec.variants import Choice

VERDICTS = ("conforms", "variant", "fragile", "unverified", "differs", "fails")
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
    """fails, differs or fragile."""
    message: str
    dtype: str | None
    smallest: str = ""
    replay: str = ""
    note: str = ""
    """Why it is only fragile, or only differs."""
    location: str = ""
    """The module's path and the source line, such as `layers.3.attention, model.py:41`."""
    accept: str = ""
    """The line that accepts it where it is meant, such as `--expect name=value`."""
    excused: bool = False
    """Whether the input lay outside the ordinary range."""
    cause: Cause | None = None
    inputs: str = field(default="", repr=False)
    """The smallest case's arrays, and the `errors` of a larger one, for a page."""
    errors: tuple[tuple[float, ...], ...] = field(default=(), repr=False)

    def counts(self, strict: bool) -> bool:
        """Whether it makes the exit status 1, unless it is a known failure."""
        return strict or self.verdict != "fragile"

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
    part_of: tuple[str, ...] = field(default=(), repr=False)
    """The test ids of a whole model's formula, which a known failure may be listed under."""


@dataclass(frozen=True, kw_only=True)
class Unjudged:
    """Something in the target that no check reached."""

    name: str
    kind: str
    """module, class, function, argument, parameter, statement, cell or file; or something that the
    user named: component, pin or keyword."""
    reason: str
    blocks: bool = False
    """Whether it makes the run unverified, as a module with parameters does."""

    def __str__(self) -> str:
        return f"{self.kind} {self.name}: {self.reason}"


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
    measured: tuple[str, ...] = ()
    """Lines of text on what was measured, such as a model's architecture. Every format prints them
    right under the component's heading, so the first component's lines open the report."""
    conventions: Mapping[str, Any] = field(default_factory=dict)
    """How it was called."""
    variants: Mapping[str, Choice] = field(default_factory=dict)
    """Its departures from the spec's choices."""
    unexpected: tuple[str, ...] = ()
    """Those of them that the user has not declared."""
    checks: tuple[CheckResult, ...] = ()
    executed: frozenset[Any] = field(default=frozenset(), repr=False)
    """The calls into the target's files that its checks made, as `discovery.execution` has them."""

    @property
    def label(self) -> str:
        return f"{self.component} {self.target}" if self.name else self.component

    def test_id(self, check: CheckResult) -> str:
        return test_id(self.name, self.component, check.requirement, check.dtype)

    def identity(self, check: CheckResult) -> str:
        """What the key of a known failure is looked for in."""
        return "--".join([self.test_id(check), *check.part_of])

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
            "measured": list(self.measured),
            "conventions": dict(self.conventions),
            "variants": dict(self.variants),
            "findings": [finding.to_json() for finding in self.findings],
            "checks": [
                {n: v for n, v in vars(c).items() if n not in ("finding", "part_of")}
                for c in self.checks
            ],
        }
