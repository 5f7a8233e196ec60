"""The ledgers of a script's processes, as one report."""

from collections.abc import Mapping
from typing import Any

from transformer_conformance.faults import FAULTS
from transformer_conformance.records.settings import Settings
from transformer_conformance.reporting.report import Report
from transformer_conformance.reporting.results import CheckResult, ComponentReport, Unjudged
from transformer_conformance.watching.ledger import Ledger
from transformer_spec import InputError
from transformer_spec.requirements import requirements

_COMPONENTS = {
    "BATCH": "batches",
    "OBJ": "loss",
    "UPD": "update",
    "MODE": "dropout modes",
    "STEP": "decoding",
}
_NEVER_SEEN = {
    "no padding was seen": ("BATCH-4", "BATCH-5", "BATCH-6"),
    "no position predicts the next token": ("BATCH-2",),
    "no positions restart": ("BATCH-7",),
    "one sample, or a batch norm": ("BATCH-3",),
    "one process": ("BATCH-8", "UPD-8"),
    "no tied weights": ("UPD-7",),
    "no validation or decoding ran": ("MODE-2",),
    "no cache was used": ("STEP-1",),
    "no prompt was padded on the left": ("STEP-2",),
    "no beam search with a cache ran": ("STEP-4",),
    "no loop read its earlier tokens again": ("STEP-6",),
    "no token was drawn by PyTorch": ("STEP-5",),
}


def read_settings(options: Mapping[str, Any]) -> tuple[Settings, frozenset[str]]:
    """The settings for the model, and the faults that `expect` declares to be meant."""
    expect = dict(options.get("expect", {}))
    meant = frozenset(name for name in expect if name in FAULTS)
    for name in meant:
        if expect.pop(name) != "meant":
            raise InputError(f"{name} is a fault, not a variant; accept it with {name}=meant")
    return Settings(**{**options, "expect": expect}), meant


def make_report(
    target: str, ledgers: list[Ledger], settings: Settings, meant: frozenset[str], error: str = ""
) -> Report:
    """`error` is how the script crashed, if it did."""
    ledger, *others = sorted(ledgers, key=lambda own: own.rank or 0) or [Ledger()]
    for other in others:
        ledger.merge(other)
    _compare_ranks(ledger, [other for other in others if other.rank])
    _accept(ledger, meant)
    for reason, names in _NEVER_SEEN.items():
        ledger.skip(reason, *names)
    own = [_component(ledger, target, prefix, name) for prefix, name in _COMPONENTS.items()]
    ran = [part for part in own if any(check.status != "not run" for check in part.checks)]
    unjudged = [
        Unjudged(name=part.component, kind="component", reason=_why_idle(ledger, part))
        for part in own
        if part not in ran
    ]
    saw = _saw(ledger, len(ledgers))
    doubt = error or ("" if ran or ledger.model else "no PyTorch model was seen to run")
    status = "unverified" if doubt else "passed"
    run = CheckResult(requirement="RUN-1", dtype=None, status=status, cases=1, reason=doubt)
    script = ComponentReport(
        component="script", target=target, measured=(saw, *_lines(ledger, "script")), checks=(run,)
    )
    return Report(
        target=target,
        device=ledger.device,
        profile=settings.profile,
        seed=settings.seed,
        strict=settings.strict,
        components=(*ledger.model, script, *ran),
        absent=(),
        unjudged=(*ledger.unjudged, *(unjudged if ran or ledger.model else ())),
        reason=doubt,
        known=settings.known,
        partial=True,
    )


def _saw(ledger: Ledger, processes: int) -> str:
    seen = ledger.seen
    parts = [f"{name}: {count:,}" for name, count in sorted(seen.items(), reverse=True) if count]
    parts += [] if seen["updates"] else ["no update"]
    parts += [] if seen["decoding steps"] or seen["cached decoding steps"] else ["no decoding"]
    parts += [f"in the first of {processes} processes"] if processes > 1 else []
    return f"{'saw':<10} {', '.join(parts)}"


def _why_idle(ledger: Ledger, part: ComponentReport) -> str:
    usual = {*_NEVER_SEEN, "it never ran"}
    return next((c.reason for c in part.checks if c.reason not in usual), "it never ran")


def _compare_ranks(first: Ledger, others: list[Ledger]) -> None:
    if others and first.batches:
        if any(other.batches == first.batches for other in others):
            message = f"two processes trained on the same {len(first.batches)} batches"
            first.differs("BATCH-8", "ranks-share-batches", message)
        else:
            first.holds("BATCH-8")
    if others and first.weights:
        if any(other.weights != first.weights for other in others):
            first.differs("UPD-8", "ranks-drift", "the processes end with different weights")
        else:
            first.holds("UPD-8")


def _accept(ledger: Ledger, meant: frozenset[str]) -> None:
    for (requirement, fault), finding in list(ledger.findings.items()):
        if fault in meant and finding.verdict == "differs":
            del ledger.findings[requirement, fault]
            ledger.holds(requirement)
            component = _COMPONENTS[requirement.partition("-")[0]]
            ledger.state(component, "meant", f"{finding.message} [{fault}]")


def _component(ledger: Ledger, target: str, prefix: str, name: str) -> ComponentReport:
    checks = []
    for requirement in requirements():
        if requirement.partition("-")[0] != prefix:
            continue
        found = [f for (broken, _), f in ledger.findings.items() if broken == requirement]
        cases = ledger.passes[requirement]
        common: dict[str, Any] = {"requirement": requirement, "dtype": None}
        checks += [CheckResult(**common, status="broken", cases=1, finding=f) for f in found]
        if not found and cases:
            checks.append(CheckResult(**common, status="passed", cases=cases))
        elif not found:
            reason = ledger.skips.get(requirement, "it never ran")
            checks.append(CheckResult(**common, status="not run", reason=reason))
    lines = _lines(ledger, name)
    return ComponentReport(component=name, target=target, measured=(*lines,), checks=(*checks,))


def _lines(ledger: Ledger, name: str) -> list[str]:
    return [f"{label:<10} {text}" for (own, label), text in ledger.measured.items() if own == name]
