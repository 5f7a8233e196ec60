"""Results as text. What the target says goes in as plain text, never as markup."""

from collections import defaultdict
from collections.abc import Iterator

from rich.text import Text

from transformer_conformance.faults import FAULTS
from transformer_conformance.reporting.results import VERDICTS, ComponentReport, Finding
from transformer_spec.requirements import requirements

_COLOURS = ("green", "cyan", "yellow", "magenta", "red", "bold red")
_STYLES = dict(zip(VERDICTS, _COLOURS, strict=True))


def render_component(report: ComponentReport) -> Text:
    ran = [check for check in report.checks if check.status in ("passed", "broken")]
    counts = f"{len(ran)} checks, {sum(check.cases for check in ran):,} cases"
    head = Text.assemble(f"{report.component:<21} ", styled_verdict(report.verdict, 11))
    if report.name:
        head.append(f"{printable(report.target)}  ", "bold")
    head.append(counts, "dim")
    return Text("\n").join([head, *(Text(printable(f"  {line}")) for line in details(report))])


def styled_verdict(verdict: str, width: int) -> tuple[str, str]:
    return f"{verdict.upper() if verdict == 'fails' else verdict:<{width}}", _STYLES[verdict]


def details(report: ComponentReport) -> Iterator[str]:
    yield from report.measured
    if report.name:
        labels = {"built": "built as", "called": "called as"}
        for key in ("built", "called", "weights", "kernel", "accepts"):
            if text := report.conventions.get(key):
                yield f"{labels.get(key, key):<10} {text}"
    if report.findings and "called" not in report.conventions and report.conventions:
        yield f"called as  {report.conventions['call']}"
    if report.variants:
        yield "variants   " + ", ".join(f"{name}={v}" for name, v in report.variants.items())
    if report.reason:
        first, *code = report.reason.split("\n")
        yield from (f"because    {first}", *(f"{'':<13}{line}" for line in code))
    findings = sorted(report.findings, key=_lesser)
    causes = {f.message: f.cause for f in reversed(findings) if f.cause}
    alike, inherited = defaultdict(list), defaultdict(list)
    for finding in findings:
        cause = finding.cause or causes.get(finding.message)
        if cause and cause.through:
            inherited[cause].append(finding)
        else:
            alike[cause or finding.message].append(finding)
    for findings in alike.values():
        yield from describe(findings)
    for cause, findings in inherited.items():
        names = ", ".join(dict.fromkeys(finding.requirement for finding in findings))
        faults = f" [{', '.join(cause.faults)}]" if cause.faults else ""
        yield f"through    {', '.join(cause.through)}{faults}: {findings[0].verdict} {names}"
    skipped = defaultdict(list)
    for check in report.checks:
        if (
            check.status == "not run"
            and check.reason != report.reason
            and not check.reason.startswith("in other dtypes")
        ):
            skipped[check.reason].append(check.requirement)
    if skipped:
        parts = (f"{', '.join(dict.fromkeys(names))}: {why}" for why, names in skipped.items())
        yield f"not run    {'; '.join(parts)}"


def _lesser(finding: Finding) -> tuple[int, bool, bool]:
    """A component's own formula says more than the laws that follow from it."""
    level, general = (
        requirements()[finding.requirement].level,
        finding.requirement[:3] in ("GEN", "MSK"),
    )
    severity = VERDICTS.index(finding.verdict)
    return -severity, level != "MUST", general and finding.requirement != "GEN-7"


def describe(findings: list[Finding]) -> Iterator[str]:
    """Findings that say the same thing, or have the same cause, are told once."""
    first = findings[0]
    yield f"{first.requirement:<10} {first.message}"
    others = [f.requirement for f in findings if f.requirement != first.requirement]
    places = dict.fromkeys(finding.location for finding in findings if finding.location)
    rows = [(first.verdict, first.note), *(("at", place) for place in places)]
    cause = next((finding.cause for finding in findings if finding.cause), None)
    for fault in (FAULTS[n] for n in cause.faults if n not in cause.told) if cause else ():
        rows += [("cause", f"{fault.cause} [{fault.id}]"), ("remedy", fault.remedy)]
    rows += [("beside", f"its parts' {', '.join(cause.told)}")] if cause and cause.told else []
    rows += [("also in", ", ".join(dict.fromkeys(others)))]
    rows += [("smallest", first.smallest), ("replay", first.replay), ("accept", first.accept)]
    yield from (f"{'':<10} {label:<9}{text}" for label, text in rows if text)


def printable(line: str) -> str:
    """An exception's text may hold escape codes that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
