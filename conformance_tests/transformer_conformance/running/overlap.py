"""A part is judged alone, and inside the model that ran it. The report says each thing once."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from transformer_conformance.reporting.cause import Cause
from transformer_conformance.reporting.results import CheckResult, ComponentReport, Finding, covers


def beside(
    check: CheckResult, identity: str, models: Sequence[ComponentReport], known: Iterable[str]
) -> CheckResult:
    """A part's result, given the models that ran it. Their calls were seen, and its own guessed."""
    compared = [model for model in models if model.measured]
    if not compared:
        return check
    reason = f"it is compared inside {compared[0].name}"
    if check.status == "unverified":
        return replace(check, status="not run", reason=reason)
    finding = check.finding
    if not finding or finding.verdict != "differs":
        return check
    faults = finding.cause.faults if finding.cause else ()
    for model in compared:
        differing = [f for f in model.findings if f.verdict == "differs"]
        if any(not faults or _faults([f.cause]) & set(faults) for f in differing):
            return replace(check, finding=replace(finding, cause=Cause(faults, (model.name,))))
    # Whether such a choice is a mistake depends on the code around the part, which was measured.
    is_listed = any(covers(key, identity) for key in known)
    if faults and not is_listed and not any(model.findings for model in compared):
        return replace(check, status="not run", reason=reason, finding=None)
    return check


def part_beside(
    part: ComponentReport, models: Sequence[ComponentReport], known: Collection[str]
) -> ComponentReport | None:
    """None if it could not be judged alone, and the models say all that there is to say."""
    if not any(model.measured for model in models):
        return part
    checks = tuple(beside(check, part.test_id(check), models, known) for check in part.checks)
    settled = replace(part, checks=checks, doubt="")
    is_whole = not part.reason and len(settled.findings) == len(part.findings)
    return settled if is_whole or settled.findings else None


def model_beside(model: ComponentReport, parts: Sequence[ComponentReport]) -> ComponentReport:
    """The innermost part that shows a fault takes the blame. `parts` are innermost first."""
    checks = []
    for check in model.checks:
        finding = check.finding
        if finding:
            faults = finding.cause.faults if finding.cause else ()
            homes = (p.name for p in parts if any(_shows(finding, f) for f in p.findings))
            if home := next(homes, ""):
                check = replace(check, finding=replace(finding, cause=Cause(faults, (home,))))
        checks.append(check)
    return replace(model, checks=tuple(checks))


def _shows(of_model: Finding, of_part: Finding) -> bool:
    """What only differs in both is told in the model, where one line accepts it."""
    if of_part.verdict != "fails" and not of_part.verdict == of_model.verdict == "fragile":
        return False
    if of_model.cause:
        return bool(_faults([of_model.cause]) & _faults([of_part.cause]))
    return of_model.requirement == of_part.requirement


def _faults(causes: Iterable[Cause | None]) -> set[str]:
    return {fault for cause in causes if cause for fault in cause.faults}
