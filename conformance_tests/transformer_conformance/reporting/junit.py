"""A report as JUnit XML: one test suite for each component, and one case for each check."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from transformer_conformance.reporting.report import Report
from transformer_conformance.reporting.results import CheckResult, ComponentReport
from transformer_conformance.reporting.text import describe, printable


def to_junit(report: Report) -> str:
    """It has a failure or an error exactly when the exit status is not 0."""
    root = Element("testsuites", name="tspec")
    for component in report.components:
        suite = SubElement(root, "testsuite", name=printable(component.label))
        for check in component.checks:
            _case(suite, component.test_id(check), *_outcome(report, component, check))
        if component.reason and not any(c.status == "unverified" for c in component.checks):
            _case(suite, "verified", "error", component.reason)
        if report.strict and component.unexpected and not component.reason:
            _case(suite, "variants", "failure", f"undeclared: {', '.join(component.unexpected)}")
        if component.measured:
            SubElement(suite, "system-out").text = "\n".join(map(printable, component.measured))
    if report.unjudged:
        suite = SubElement(root, "testsuite", name="unjudged")
        for item in report.unjudged:
            outcome = "error" if item.blocks else "skipped"
            _case(suite, f"{item.kind} {item.name}", outcome, item.reason)
    if report.stale or not report.components:
        suite = SubElement(root, "testsuite", name="run")
        for key in report.stale:
            _case(suite, f"known-{key}", "failure", "it is listed as a known failure, and is none")
        if not report.components:
            _case(suite, "verified", "error", report.reason)
    for element in (*root, root):
        for count, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(count, str(len(element.findall(f".//{tag}"))))
    for suite in root:  # Jenkins's schema allows this count on a suite, and not on the root.
        suite.set("skipped", str(len(suite.findall(".//skipped"))))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode") + "\n"


def _outcome(report: Report, component: ComponentReport, check: CheckResult) -> tuple[str, ...]:
    if not (finding := check.finding):
        return {"passed": "", "not run": "skipped", "unverified": "error"}[
            check.status
        ], check.reason
    text = "\n".join(map(printable, describe([finding])))
    if reason := report.excuse(component, check):
        return "skipped", f"known failure: {reason}", text
    counts = finding.counts(report.strict)
    return "failure" if counts else "skipped", f"{finding.verdict}: {finding.message}", text


def _case(suite: Element, name: str, outcome: str, message: str = "", text: str = "") -> None:
    case = SubElement(suite, "testcase", classname=suite.attrib["name"], name=printable(name))
    if outcome:
        SubElement(case, outcome, message=printable(message)).text = text
