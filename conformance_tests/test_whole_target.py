"""With these two, pytest passes only where `tspec verify` exits 0. This file runs last."""

import pytest

from transformer_conformance.reporting.report import render_summary
from transformer_conformance.reporting.text import render_component


def test_every_other_requirement_holds(target):
    """Those that have results, and that no earlier test of this session has judged."""
    if not target.unjudged:
        pytest.skip("earlier tests have judged every result")
    target.satisfies(*target.unjudged)


def test_the_whole_target_was_checked_and_passes(target):
    """This also fails on code that could not be checked, and on a known failure that is stale."""
    report = target.report
    if report.exit_code:
        unverified = [render_component(part) for part in report.components if part.reason]
        texts = [*unverified, render_summary(report)]
        pytest.fail("\n".join(text.plain for text in texts), pytrace=False)
