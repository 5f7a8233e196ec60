"""The files that a command writes its report to."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from transformer_spec import InputError
from transformer_spec.report_file import check_report_path

if TYPE_CHECKING:
    from transformer_conformance.reporting.report import Report

Json = Annotated[Path | None, Option("--json", help="Also write the report here, as JSON.")]
Junit = Annotated[Path | None, Option("--junit", help="Also write it as JUnit XML.")]
Html = Annotated[Path | None, Option("--html", help="Also write it as a web page.")]

JUNIT_MARK, HTML_MARK = '<testsuites name="tspec"', '<meta name="generator" content="tspec"'


@dataclass(frozen=True)
class Outputs:
    """It refuses a bad path when it is made, before any work."""

    json: Path | None
    junit: Path | None
    html: Path | None

    def __post_init__(self) -> None:
        given = [path.resolve() for path in (self.json, self.junit, self.html) if path]
        if len(set(given)) < len(given):
            raise InputError("--json, --junit and --html each need a file of their own")
        check_report_path(self.json, '"spec_version":')
        check_report_path(self.junit, JUNIT_MARK)
        check_report_path(self.html, HTML_MARK)

    def write(self, report: "Report") -> None:
        from transformer_conformance.reporting.html_page import to_html
        from transformer_conformance.reporting.junit import to_junit

        if self.json:
            self.json.write_text(json.dumps(report.to_json(), indent=2) + "\n", encoding="utf-8")
        for path, convert in ((self.junit, to_junit), (self.html, to_html)):
            if path:
                path.write_text(convert(report), encoding="utf-8")
