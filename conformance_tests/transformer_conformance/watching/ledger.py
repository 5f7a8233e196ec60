"""What the checks have found so far. It holds no tensors, so it can leave the script's process."""

from collections import Counter
from dataclasses import dataclass, field

from transformer_conformance.reporting.cause import Cause
from transformer_conformance.reporting.results import (
    VERDICTS,
    ComponentReport,
    Finding,
    Unjudged,
)


@dataclass
class Ledger:
    passes: Counter[str] = field(default_factory=Counter)
    """How often each requirement was seen to hold."""
    skips: dict[str, str] = field(default_factory=dict)
    findings: dict[tuple[str, str], Finding] = field(default_factory=dict)
    """By requirement and fault."""
    measured: dict[tuple[str, str], str] = field(default_factory=dict)
    """Lines for the report, by component and label."""
    seen: Counter[str] = field(default_factory=Counter)
    """The numbers of updates, passes and decoding steps."""
    unjudged: list[Unjudged] = field(default_factory=list)
    model: list[ComponentReport] = field(default_factory=list)
    device: str = "cpu"
    batches: list[int] = field(default_factory=list)
    """A checksum of each batch that was trained on. It and `weights` are compared across ranks."""
    weights: list[float] = field(default_factory=list)
    rank: int | None = None
    is_closed: bool = False
    """After a check has crashed, the record may have gaps, so no later finding is trusted."""

    def holds(self, requirement: str) -> None:
        self.passes[requirement] += 1

    def skip(self, reason: str, *requirements: str) -> None:
        """It is told only if the requirement is never judged."""
        for requirement in requirements:
            self.skips.setdefault(requirement, reason)

    def fails(self, requirement: str, fault: str, message: str, at: str = "") -> None:
        self._find("fails", requirement, fault, message, at)

    def differs(self, requirement: str, fault: str, message: str, at: str = "") -> None:
        self._find("differs", requirement, fault, message, at)

    def state(self, component: str, label: str, text: str) -> None:
        self.measured[component, label] = text

    def merge(self, other: "Ledger") -> None:
        """Takes the verdicts and measurements of `other`, where it has none of its own."""
        self.passes += other.passes
        self.skips = other.skips | self.skips
        self.measured |= {k: text for k, text in other.measured.items() if k not in self.measured}
        self.unjudged += [item for item in other.unjudged if item not in self.unjudged]
        for key, finding in other.findings.items():
            self._keep(key, finding)

    def _find(self, verdict: str, requirement: str, fault: str, message: str, at: str) -> None:
        finding = Finding(
            requirement=requirement,
            verdict=verdict,
            message=message,
            dtype=None,
            location=at,
            accept=f"--expect {fault}=meant" if verdict == "differs" else "",
            cause=Cause((fault,), ()),
        )
        self._keep((requirement, fault), finding)

    def _keep(self, key: tuple[str, str], finding: Finding) -> None:
        if self.is_closed:
            return
        first = self.findings.get(key, finding)
        self.findings[key] = max(first, finding, key=lambda f: VERDICTS.index(f.verdict))
