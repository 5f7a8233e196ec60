"""The report of a whole run, and its summary as text."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.text import Text

from transformer_conformance.reporting.results import (
    VERDICTS,
    CheckResult,
    ComponentReport,
    Unjudged,
    covers,
    is_stale,
    worst,
)
from transformer_conformance.reporting.text import printable, render_component, styled_verdict
from transformer_spec import SPEC_VERSION
from transformer_spec.protocols import FAMILIES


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
    """The definitions that ran only as a part of another, each with the name of that one."""
    unjudged: tuple[Unjudged, ...] = ()
    """Each definition, parameter or argument that no check reached."""
    reason: str = ""
    """Why nothing was checked, if nothing was."""
    known: Mapping[str, str] = field(default_factory=dict)
    """The reason for each failure that is accepted."""
    partial: bool = False
    """Whether only some components, checks or dtypes were asked for."""

    @property
    def verdict(self) -> str:
        blocked = ["unverified" for item in self.unjudged if item.blocks]
        return worst([*(component.verdict for component in self.components), *blocked])

    @property
    def measured(self) -> tuple[str, ...]:
        """The lines of `ComponentReport.measured`, of all components."""
        return tuple(line for component in self.components for line in component.measured)

    def excuse(self, component: ComponentReport, check: CheckResult) -> str:
        identity = component.identity(check)
        return next((why for key, why in self.known.items() if covers(key, identity)), "")

    @property
    def stale(self) -> list[str]:
        """The known failures that are none."""
        results = [(c.identity(check), check) for c in self.components for check in c.checks]
        return [key for key in self.known if is_stale(key, results, self.partial)]

    @property
    def exit_code(self) -> int:
        for component in self.components:
            for check in component.checks:
                counts = check.finding and check.finding.counts(self.strict)
                if counts and not self.excuse(component, check):
                    return 1
        if self.stale or (
            self.strict and any(c.unexpected and not c.reason for c in self.components)
        ):
            return 1
        if any(c.reason for c in self.components) or any(item.blocks for item in self.unjudged):
            return 2
        return 0 if self.components else 2

    def to_json(self) -> dict[str, Any]:
        run = ("verdict", "reason", "target", "device", "profile", "seed", "strict")
        return {
            "spec_version": SPEC_VERSION,
            **{name: getattr(self, name) for name in run},
            "components": [component.to_json() for component in self.components],
            "absent": list(self.absent),
            "skipped": dict(self.skipped),
            "unjudged": [asdict(item) for item in self.unjudged],
            "known": dict(self.known),
            "stale": self.stale,
        }

    def __str__(self) -> str:
        return render(self).plain


def render(report: Report) -> Text:
    parts = [*map(render_component, report.components), render_summary(report)]
    return Text("\n").join(parts)


def render_summary(report: Report) -> Text:
    verdicts = Counter(component.verdict for component in report.components)
    statuses = Counter(c.status for component in report.components for c in component.checks)
    ran = statuses["passed"] + statuses["broken"]
    lines = [
        ", ".join(f"{verdicts[v]} {v}" for v in VERDICTS if verdicts[v]) or report.reason,
        f"{ran} checks ran and {statuses.total() - ran} did not; "
        f"profile {report.profile}, seed {report.seed}, on {report.device}",
    ]
    present = {component.component for component in report.components}
    kindred = {name for family in FAMILIES if present & family.keys() for name in family}
    if absent := [name for name in report.absent if name in kindred]:
        lines.append(f"absent: {', '.join(absent)}")
    for key, reason in report.known.items():
        lines.append(
            f"STALE: {key} ({reason}) is listed as a known failure, and is none; remove the entry"
            if key in report.stale
            else f"known: {key} ({reason})"
        )
    alike = defaultdict(list)
    for name, reason in report.skipped.items():
        alike[reason].append(name.rpartition(":")[2])
    lines += [f"{reason}: {', '.join(names)}" for reason, names in alike.items()]
    lines += _unjudged_lines(report.target, report.unjudged)
    head = Text.assemble(f"\n{printable(report.target)}: ", styled_verdict(report.verdict, 0))
    return Text("\n").join([head, *(Text(printable(f"  {line}")) for line in lines)])


def _unjudged_lines(target: str, unjudged: Iterable[Unjudged]) -> Iterator[str]:
    """One line for each reason, those that make the run unverified first."""
    alike = defaultdict(list)
    for item in sorted(unjudged, key=lambda item: not item.blocks):
        name = item.name if item.kind == "statement" else item.name.removeprefix(f"{target}:")
        alike[item.blocks, item.reason].append(name)
    for (blocks, reason), names in alike.items():
        yield f"{'UNJUDGED' if blocks else 'unjudged'}: {', '.join(names)}: {reason}"
