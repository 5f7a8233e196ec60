"""The same checks as pytest tests."""

from collections.abc import Callable
from typing import Any

import pytest

from transformer_conformance.examination import Examination, Job
from transformer_conformance.render import describe
from transformer_conformance.runner import Run
from transformer_conformance.settings import Settings
from transformer_spec import InputError


def conformance_tests(target: object = None, **settings: Any) -> Callable[..., None]:
    """A parametrised test, one for each check and dtype. Assign it to a name that starts `test`."""
    run = Run(target, Settings(**settings))
    if run.why_empty:
        raise InputError(f"{run.target.name}: {run.why_empty}")
    parameters = [
        pytest.param(
            examination,
            (check, dtype),
            id="-".join(
                filter(
                    None,
                    [examination.entry.name, examination.component.name, check.requirement, dtype],
                )
            ),
        )
        for examination in run.examinations
        for check, dtype in examination.jobs()
    ]

    @pytest.mark.parametrize(("examination", "job"), parameters)
    def test(examination: Examination, job: Job) -> None:
        result = examination.result(*job)
        if result.finding:
            text = "\n".join(describe([result.finding]))
            if result.finding.verdict == "fragile" and not run.settings.strict:
                pytest.xfail(text)
            pytest.fail(text, pytrace=False)
        if result.status == "unverified":
            pytest.fail(f"unverified: {result.reason}", pytrace=False)
        if job[0].is_formula and (doubt := examination.entry.unmatched or examination.entry.doubt):
            pytest.fail(f"unverified: {doubt}", pytrace=False)
        if run.settings.strict and examination.unexpected and job[0].is_formula:
            pytest.fail(f"undeclared variants: {', '.join(examination.unexpected)}", pytrace=False)
        if result.status == "not run":
            pytest.skip(result.reason)

    return test
