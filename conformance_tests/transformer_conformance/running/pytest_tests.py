"""The same checks as pytest tests."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest

from transformer_conformance.records.settings import Settings
from transformer_conformance.reporting.results import CheckResult, covers, is_stale, test_id
from transformer_conformance.reporting.text import describe
from transformer_conformance.running import overlap
from transformer_conformance.running.examination import Examination, Job
from transformer_conformance.running.runner import Run
from transformer_conformance.running.targets import load_target
from transformer_spec import InputError


@dataclass(frozen=True)
class _Job:
    identity: str
    result: Callable[[], CheckResult]
    objection: Callable[[], str] = str
    """Why its component cannot pass, even if this check does."""
    known_as: str = ""
    """What the key of a known failure is looked for in, if that is more than its id."""


def conformance_tests(
    target: object = None, *, example: object = None, **settings: Any
) -> Callable[..., None]:
    """A parametrised test, one for each check and dtype. Assign it to a name that starts `test`."""
    run = Run(load_target(target, example), Settings(**settings))
    if run.why_empty:
        raise InputError(f"{run.target.name}: {run.why_empty}")
    jobs = [*_observed_jobs(run), *_examined_jobs(run)]
    tests = [(job.identity, partial(_require_a_pass, job, run.settings)) for job in jobs]
    for key in run.settings.known:
        tests.append((f"known-{key}", partial(_require_current, key, jobs, run.settings)))
    if any(item.blocks for item in run.unjudged(())):
        tests.append(("unjudged", partial(_require_all_reached, run)))

    @pytest.mark.parametrize("body", [pytest.param(body, id=name) for name, body in tests])
    def test(body: Callable[[], None]) -> None:
        body()

    return test


def _observed_jobs(run: Run) -> Iterator[_Job]:
    """Only the observation shows which requirements apply, so it is made as tests are collected."""
    for report in (model.report() for model in run.observed):
        objection = _undeclared(report.unexpected, run.settings)
        for check in report.checks:
            result, objects = partial(_same, check), partial(str, objection)
            yield _Job(report.test_id(check), result, objects, report.identity(check))
            objection = ""


def _same(check: CheckResult) -> CheckResult:
    return check


def _examined_jobs(run: Run) -> Iterator[_Job]:
    for examination in run.examinations:
        name, component = examination.name, examination.component.name
        for check, dtype in examination.jobs():
            identity = test_id(name, component, check.requirement, dtype)
            yield _Job(
                identity,
                partial(_result, run, examination, (check, dtype), identity),
                partial(_objection, run, examination) if check.is_formula else str,
            )


def _result(run: Run, examination: Examination, job: Job, identity: str) -> CheckResult:
    models = run.models_around(examination)
    return overlap.beside(examination.result(*job), identity, models, run.settings.known)


def _objection(run: Run, examination: Examination) -> str:
    doubt = examination.entry.unmatched or examination.entry.doubt
    if doubt and not any(model.measured for model in run.models_around(examination)):
        return f"unverified: {doubt}"
    return _undeclared(examination.unexpected, examination.settings)


def _undeclared(variants: tuple[str, ...], settings: Settings) -> str:
    return f"undeclared variants: {', '.join(variants)}" if settings.strict and variants else ""


def _require_a_pass(job: _Job, settings: Settings) -> None:
    result = job.result()
    if result.finding:
        text = "\n".join(describe([result.finding]))
        for key, reason in settings.known.items():
            if covers(key, job.known_as or job.identity):
                pytest.xfail(reason)
        if not result.finding.counts(settings.strict):
            pytest.xfail(text)
        pytest.fail(text, pytrace=False)
    if result.status == "unverified":
        pytest.fail(f"unverified: {result.reason}", pytrace=False)
    if objection := job.objection():
        pytest.fail(objection, pytrace=False)
    if result.status == "not run":
        pytest.skip(result.reason)


def _require_current(key: str, jobs: list[_Job], settings: Settings) -> None:
    named = [(job.known_as or job.identity, job) for job in jobs]
    results = [(identity, job.result()) for identity, job in named if covers(key, identity)]
    if is_stale(key, results, settings.is_partial):
        pytest.fail(f"{key} is listed as a known failure, and is none", pytrace=False)


def _require_all_reached(run: Run) -> None:
    for examination in run.examinations:
        examination.formula_result()
    events = {event for examination in run.examinations for event in examination.executed}
    events |= {event for model in run.observed for event in model.report().executed}
    if blocking := [f"unverified: {item}" for item in run.unjudged(events) if item.blocks]:
        pytest.fail("\n".join(blocking), pytrace=False)
