"""The same checks as pytest tests."""

from collections.abc import Callable
from typing import Any

import pytest

from transformer_conformance.records.settings import Settings
from transformer_conformance.reporting.results import covers, is_stale, test_id
from transformer_conformance.reporting.text import describe
from transformer_conformance.running.examination import Examination
from transformer_conformance.running.runner import Run
from transformer_spec import InputError


def conformance_tests(target: object = None, **settings: Any) -> Callable[..., None]:
    """A parametrised test, one for each check and dtype. Assign it to a name that starts `test`."""
    run = Run(target, Settings(**settings))
    if run.why_empty:
        raise InputError(f"{run.target.name}: {run.why_empty}")
    jobs = [
        (test_id(e.name, e.component.name, check.requirement, dtype), e, (check, dtype))
        for e in run.examinations
        for check, dtype in e.jobs()
    ]
    parameters = [pytest.param(e, job, id=identity) for identity, e, job in jobs]
    parameters += [pytest.param(None, key, id=f"known-{key}") for key in run.settings.known]

    if any(item.blocks for item in run.unjudged(())):
        parameters.append(pytest.param(None, None, id="unjudged"))

    def require_all_reached() -> None:
        for examination in run.examinations:
            examination.formula_result()
        unjudged = run.unjudged({event for e in run.examinations for event in e.executed})
        if blocking := [f"unverified: {item}" for item in unjudged if item.blocks]:
            pytest.fail("\n".join(blocking), pytrace=False)

    def require_current(key: str) -> None:
        results = [(i, e.result(*job)) for i, e, job in jobs if covers(key, i)]
        if is_stale(key, results, run.settings.is_partial):
            pytest.fail(f"{key} is listed as a known failure, and is none", pytrace=False)

    def test(examination: Examination | None, job: Any) -> None:
        if not examination:
            if job:
                require_current(job)
            else:
                require_all_reached()
            return
        result = examination.result(*job)
        if result.finding:
            text = "\n".join(describe([result.finding]))
            identity = test_id(
                examination.name, examination.component.name, result.requirement, result.dtype
            )
            for key, reason in run.settings.known.items():
                if covers(key, identity):
                    pytest.xfail(reason)
            if not result.finding.counts(run.settings.strict):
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

    parametrised: Callable[..., None] = pytest.mark.parametrize(("examination", "job"), parameters)(
        test
    )
    return parametrised
