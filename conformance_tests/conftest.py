"""Verifies the target once, as `tspec verify` does, and lets each test judge its requirements."""

from pathlib import Path

import pytest

from transformer_conformance.records.settings import Settings, declarations
from transformer_conformance.reporting.text import describe, printable
from transformer_conformance.running.workers import Limits, Workers
from transformer_spec import InputError
from transformer_spec.requirements import requirements


def pytest_addoption(parser):
    parser.addoption("--target", help="what `tspec verify` takes; by default, the bundled model")


@pytest.fixture(scope="session")
def target(request):
    name = request.config.getoption("--target")
    try:
        # The bundled model has to conform outright. Yours has its project's declarations.
        declared = declarations(Path("pyproject.toml")) if name else {"strict": True}
        with Workers(name, Settings(**declared), Limits()) as workers:
            return Target(workers.report())
    except (InputError, OSError) as error:
        pytest.exit(str(error), returncode=2)


class Target:
    def __init__(self, report):
        self.report = report
        self.unjudged = {check.requirement for _, check in self._checks()}
        """The requirements that have results, and that no test has asked about yet."""

    def satisfies(self, *names):
        """Ends the test with what Hypothesis found for these requirements, in every component."""
        assert requirements().keys() >= set(names), "the spec has no such requirement"
        self.unjudged -= set(names)
        if not self.report.components:
            pytest.fail(printable(f"nothing was checked: {self.report.reason}"), pytrace=False)
        checks = [(part, check) for part, check in self._checks() if check.requirement in names]
        failures, tolerated = [], []
        for part, check in checks:
            if check.status == "unverified":
                failures.append(f"{part.label} is unverified: {check.reason}")
            elif finding := check.finding:
                excused = self.report.excuse(part, check) or not finding.counts(self.report.strict)
                lines = [f"{part.label}: {finding.verdict}", *describe([finding])]
                (tolerated if excused else failures).extend(lines)
        if failures:
            pytest.fail("\n".join(map(printable, failures)), pytrace=False)
        if tolerated:
            pytest.xfail("\n".join(map(printable, tolerated)))
        if not any(check.status == "passed" for _, check in checks):
            pytest.skip(
                printable(checks[0][1].reason)
                if checks
                else "it concerns none of the components that were checked"
            )

    def _checks(self):
        return [(part, check) for part in self.report.components for check in part.checks]
