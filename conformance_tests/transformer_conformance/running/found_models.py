"""A model that was found in a file. The suite built it, so no verdict may rest on a guess."""

import re
from contextlib import suppress
from dataclasses import replace

from transformer_conformance.assembling.models import Found
from transformer_conformance.checks import COMPONENTS
from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.harness.target_code import quiet
from transformer_conformance.records.exceptions import Unverifiable, Violation
from transformer_conformance.records.settings import Settings
from transformer_conformance.reporting.cause import Cause
from transformer_conformance.reporting.results import (
    CheckResult,
    ComponentReport,
    Finding,
    Unjudged,
    test_id,
)
from transformer_conformance.running.observed import Observed
from transformer_conformance.running.targets import Target

FORMULAS = {c.requirement for part in COMPONENTS.values() for c in part.checks if c.is_formula}
_WHOLE_FORMULAS = {"transformer": "MOD-1", "rotary_decoder": "LLM-1"}
_TRIANGLES = {"tril", "triu", "generate_square_subsequent_mask"}
"""PyTorch's own names, which no author chooses."""


class FoundModel(Observed):
    def __init__(self, found: Found, target: Target, settings: Settings) -> None:
        super().__init__(found.assembly.entry(found.definition, found.component), target, settings)
        self.found = found

    def _judged(self) -> tuple[ComponentReport, list[Unjudged]]:
        found, settings = self.found, replace(self.settings, checks=())
        with found.assembly.scope(), quiet():
            report, unjudged = self._in_each_dtype(settings)
        if report.measured:
            report = _with_causality(report, found.definition, settings)
            report = self._without_guesses(replace(report, checks=(*report.checks, *self._drops())))
        checks = [self._with_former_ids(c) for c in report.checks if self._is_asked_for(c)]
        executed = report.executed | found.assembly.executed
        # The accounting of the file lists its functions, with those that other checks ran left out.
        own = [x for x in unjudged if self.target.named or x.kind not in ("function", "argument")]
        own += [x for x in unjudged if x not in own and x.name in found.assembly.example]
        report = replace(report, checks=tuple(checks), executed=executed)
        return report, [] if self.settings.checks else own

    def _is_asked_for(self, check: CheckResult) -> bool:
        """The formula of the whole is those of all its parts."""
        asked = set(self.settings.checks)
        asked |= FORMULAS | {"MOD-5"} if asked & set(_WHOLE_FORMULAS.values()) else set()
        return not asked or check.requirement in asked or check.status == "unverified"

    def _with_former_ids(self, check: CheckResult) -> CheckResult:
        name = self.entry.name
        ids = (test_id(name, *pair, check.dtype) for pair in _WHOLE_FORMULAS.items())
        return replace(check, part_of=tuple(ids)) if check.requirement in FORMULAS else check

    def _in_each_dtype(self, settings: Settings) -> tuple[ComponentReport, list[Unjudged]]:
        """Unless dtypes are asked for, trouble in half precision only makes it fragile."""
        from transformer_conformance.assembling.laws import cast_breaks  # It needs PyTorch.

        dtypes = settings.dtypes or ["bfloat16"]
        broken = {
            name: error for name in dtypes if (error := cast_breaks(self.found.assembly, name))
        }
        casts = [self._broken("GEN-1", error, name) for name, error in broken.items()]
        usable = [name for name in settings.dtypes if name not in broken]
        report, unjudged = self._observed(self.entry, replace(settings, dtypes=usable))
        if not settings.dtypes:
            if report.measured and not (report.findings or broken):
                casts += self._observed(self.entry, replace(settings, dtypes=dtypes))[0].checks
            casts = [*filter(None, map(_as_unclaimed, casts))]
        return replace(report, checks=(*report.checks, *casts)), unjudged

    def _drops(self) -> list[CheckResult]:
        from transformer_conformance.assembling import laws  # It needs PyTorch.

        results, assembly = [], self.found.assembly
        with suppress(Unverifiable, Violation), quiet():
            if assembly.takes_dropout:
                with assembly.scope():
                    if error := laws.keeps_its_embeddings(assembly):
                        note = "many models drop only their sub-layers"
                        results.append(self._broken("DRP-4", error, "float32", note))
                with (other := self.found.again("no dropout")).scope():
                    if error := laws.still_drops(other):
                        note = "it may be the attention weights, whose rate is their own"
                        results.append(self._broken("GEN-5", error, "float32", note))
        return results

    def _broken(
        self, requirement: str, error: Violation, dtype: str, note: str = ""
    ) -> CheckResult:
        finding = Finding(
            requirement=requirement,
            verdict="fragile" if note else "fails",
            note=note,
            message=error.message,
            dtype=dtype,
            location=self.found.definition.location,
            cause=Cause((error.fault,), ()) if error.fault else None,
        )
        return _result_of(finding)

    def _without_guesses(self, report: ComponentReport) -> ComponentReport:
        """A finding counts only if it comes again when the guesses take other values."""
        found = self.found
        guesses = [*found.assembly.call_guesses, *found.assembly.guesses]
        if not (guesses and report.findings):
            return report
        again: list[Finding] = []
        try:
            if not found.assembly.call_guesses:
                with (other := found.again("other guesses")).scope():
                    entry = other.entry(found.definition, found.component)
                    again = self._observed(entry, replace(self.settings, checks=()))[0].findings
        except (Unverifiable, Violation):
            again = []
        recurring = {(finding.requirement, finding.cause) for finding in again}
        checks = []
        for check in report.checks:
            if check.finding and (check.requirement, check.finding.cause) not in recurring:
                reason = (
                    f"{check.finding.message.partition(': ')[0]}, but {guesses[0]} was a guess; "
                    f"pin {self.entry.name}.arguments.{guesses[0]} under [tool.tspec.bind], or "
                    "build the model yourself and call verify(model, example=...)"
                )
                check = replace(check, status="unverified", reason=reason, finding=None)
            checks.append(check)
        return replace(report, checks=tuple(checks))


def _with_causality(
    report: ComponentReport, definition: Definition, settings: Settings
) -> ComponentReport:
    """A masked language model sees both ways on purpose, unlike one that continues a text."""
    is_declared = settings.expected(report.component).get("stacks")
    if report.variants.get("stacks") != "encoder_only" or is_declared:
        return report
    samples = re.search(r"\[:, -1\b(?s:.*)\b(multinomial|argmax)\(", definition.code)
    if not (samples or _TRIANGLES & definition.all_mentions):
        return report
    evidence = "it chooses a next token" if samples else "its code builds a triangular mask"
    finding = Finding(
        requirement="MSK-4",
        verdict="fails" if samples else "differs",
        message=f"each query sees the later positions, although {evidence}",
        dtype=report.checks[0].dtype,
        location=definition.location,
        accept="" if samples else "--expect stacks=encoder_only",
        cause=Cause(("causality-missing",), ()),
    )
    others = (other for other in report.checks if other.requirement != "MSK-4")
    return replace(report, checks=(*others, _result_of(finding)))


def _result_of(finding: Finding) -> CheckResult:
    requirement, dtype = finding.requirement, finding.dtype
    return CheckResult(
        requirement=requirement, dtype=dtype, status="broken", cases=1, finding=finding
    )


def _as_unclaimed(check: CheckResult) -> CheckResult | None:
    """Only a finding counts, and no output that merely differs, as rounding may make it."""
    if not (finding := check.finding) or finding.verdict == "differs":
        return None
    note = finding.note or f"nobody asked for {check.dtype}; with --dtype {check.dtype} it counts"
    return replace(check, finding=replace(finding, verdict="fragile", note=note))
