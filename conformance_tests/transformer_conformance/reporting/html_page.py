"""A report as one HTML page, with no script and nothing to fetch. All text enters as text."""

import math
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from transformer_conformance.reporting.report import Report, render_summary
from transformer_conformance.reporting.results import VERDICTS, ComponentReport, Finding
from transformer_conformance.reporting.text import details, printable

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1em; }
body > details { border-top: 1px solid #d6d3d1; padding: .5rem 0; }
h1, summary, pre { overflow-wrap: anywhere; }
pre { font-size: 13px; white-space: pre-wrap; background: #f5f5f4; padding: .6rem; }
summary { cursor: pointer; }
h3 { font-size: 1rem; margin-bottom: .3rem; }
.verdict { display: inline-block; min-width: 6em; margin-right: .6em; border-radius: 4px; }
.verdict { color: #fff; text-align: center; }
.conforms { background: #15803d; } .variant { background: #0e7490; }
.fragile { background: #a16207; } .unverified { background: #7e22ce; }
.differs { background: #c2410c; } .fails { background: #b91c1c; }
table { border-collapse: collapse; }
td { width: 12px; height: 12px; padding: 0; border: 1px solid #fff; }
figure { margin: 0; overflow-x: auto; } figcaption { color: #57534e; font-size: 13px; }
"""
_LEGEND = (
    "Errors in a failing case: grey within the budget, red beyond it, and darkest from a million "
    "times on. Columns are the last axis, and rows all the others."
)


def to_html(report: Report) -> str:
    page = Element("html", lang="en")
    head, body = SubElement(page, "head"), SubElement(page, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="generator", content="tspec")
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", f"{report.target}: {report.verdict}")
    SubElement(head, "style").text = _STYLE
    _labelled(SubElement(body, "h1"), report.verdict, report.target)
    _add(body, "pre", *render_summary(report).plain.strip().splitlines()[1:])
    for component in sorted(report.components, key=lambda c: -VERDICTS.index(c.verdict)):
        _component(body, component)
    return f"<!doctype html>\n{ElementTree.tostring(page, 'unicode', method='html')}\n"


def _component(body: Element, component: ComponentReport) -> None:
    shown = component.measured or component.verdict not in ("conforms", "variant")
    section = SubElement(body, "details", {"open": ""} if shown else {})
    _labelled(SubElement(section, "summary"), component.verdict, component.label)
    broken = {finding.requirement for finding in component.findings}
    passed = (
        c.requirement
        for c in component.checks
        if c.status == "passed" and c.requirement not in broken
    )
    _add(section, "pre", *details(component), f"holds      {', '.join(dict.fromkeys(passed))}")
    for finding in component.findings:
        if finding.inputs or finding.errors:
            _finding(section, finding)


def _finding(section: Element, finding: Finding) -> None:
    _add(section, "h3", f"{finding.requirement} in {finding.dtype}: {finding.message}")
    if finding.errors:
        figure = SubElement(section, "figure")
        table = SubElement(figure, "table")
        for errors in finding.errors:
            row = SubElement(table, "tr")
            for error in errors:
                shade = 75 - 7.5 * math.log10(min(max(error, 1), 1e6))
                colour = "#e7e5e4" if error <= 1 else f"hsl(0 75% {shade:.0f}%)"
                SubElement(row, "td", style=f"background: {colour}", title=f"{error:.3g} × budget")
        _add(figure, "figcaption", _LEGEND)
    if finding.inputs:
        smallest = SubElement(section, "details")
        _add(smallest, "summary", "The smallest failing input")
        _add(smallest, "pre", *finding.inputs.splitlines())


def _labelled(parent: Element, verdict: str, text: str) -> None:
    badge = SubElement(parent, "span", {"class": f"verdict {verdict}"})
    badge.text, badge.tail = verdict, printable(text)


def _add(parent: Element, tag: str, *lines: str) -> None:
    SubElement(parent, tag).text = "\n".join(map(printable, lines))
