"""`observe`: from a live model and one call to a component's report."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn

from transformer_conformance.harness.target_code import quiet
from transformer_conformance.libraries import load_library
from transformer_conformance.observing.calls import Call
from transformer_conformance.observing.declarations import configured_factors
from transformer_conformance.observing.ledger import Departure, Ledger
from transformer_conformance.observing.observation import Observation, materialise_lazy_parameters
from transformer_conformance.observing.subject import Subject
from transformer_conformance.observing.tracing.graph import Place
from transformer_conformance.observing.tracing.stretch import NotReplayable
from transformer_conformance.records.exceptions import Raised, Unverifiable
from transformer_conformance.records.settings import Settings
from transformer_conformance.records.target_component import TargetModel
from transformer_conformance.reporting.cause import Cause
from transformer_conformance.reporting.results import (
    CheckResult,
    ComponentReport,
    Finding,
    Unjudged,
)
from transformer_spec import InputError
from transformer_spec.requirements import requirements
from transformer_spec.variants import VARIANTS, Choice

_SHOWN_PLACES = 3


def observe(entry: TargetModel, settings: Settings) -> tuple[ComponentReport, list[Unjudged]]:
    """The model comes back as it was. Another dtype or device is judged on a copy."""
    model, example = entry.model.module, entry.model.example
    call = Call.of(model, example)
    if not any(x.ndim for x in call.tensors.values()):
        raise InputError("the example holds no tensor for the model to read")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InputError("the model is on the meta device, so it has no weights to compute with")
    dtypes: Sequence[str | None] = settings.dtypes or [None]
    results = [
        _observe(entry, *_converted(model, call, dtype, settings.device), settings)
        for dtype in dict.fromkeys(dtypes)
    ]
    checks = tuple(check for report, _ in results for check in report.checks)
    return replace(results[0][0], checks=checks), results[0][1]


def _dtype_of(model: nn.Module) -> str:
    dtypes = (x.dtype for x in model.parameters() if x.is_floating_point())
    return str(next(dtypes, "float32")).removeprefix("torch.")


def _converted(
    model: nn.Module, call: Call, dtype: str | None, device: str | None
) -> tuple[nn.Module, Call]:
    is_there = not device or all(str(x.device).startswith(device) for x in model.parameters())
    if is_there and dtype in (None, _dtype_of(model)):
        return model, call
    load_library("torch", device)  # It says why a device cannot be used.
    wanted = getattr(torch, dtype) if dtype else None
    tensors = {
        name: x.to(device=device, dtype=wanted if x.is_floating_point() else None)
        for name, x in call.tensors.items()
    }
    return copy.deepcopy(model).to(device=device, dtype=wanted), call.changed(tensors)


def _observe(
    entry: TargetModel, model: nn.Module, call: Call, settings: Settings
) -> tuple[ComponentReport, list[Unjudged]]:
    component, is_published = entry.component, entry.model.is_published
    report = ComponentReport(
        component=component, target=entry.target, name=entry.name, conventions=entry.conventions
    )
    ledger = Ledger(settings.expected(component), is_published, configured_factors(model))
    subject = Subject(model)
    try:
        materialise_lazy_parameters(model, call)
        with quiet(), subject.on_loan(settings.seed):
            observation = Observation(subject, call, ledger)
            observation.judge()
            measured = observation.measured()
    except Raised as raised:
        reason = f"called with the example, it {raised.message} ({raised.detail})"
        return _unverified(report, reason), []
    except (Unverifiable, NotReplayable) as error:
        return _unverified(report, f"it could not be cut into parts: {error}"), []
    except (ValueError, LookupError, RuntimeError, AttributeError) as error:
        return _unverified(report, f"the suite could not go on: {error!r}"), []

    dtype = _dtype_of(model)
    _judge_declared_variants(ledger)
    checks = [
        x for x in _results(ledger, dtype) if x.requirement in (settings.checks or [x.requirement])
    ]
    variants = _variants(ledger)
    report = replace(
        report,
        measured=tuple(measured),
        variants=variants,
        unexpected=tuple(variant for variant in variants if variant not in ledger.expected),
        checks=tuple(checks),
    )
    if not checks:
        report = _unverified(report, "no check that was asked for applies to this model")
    return report, [] if settings.checks else ledger.unjudged


def _unverified(report: ComponentReport, reason: str) -> ComponentReport:
    check = CheckResult(requirement="MOD-1", dtype=None, status="unverified", reason=reason)
    return replace(report, checks=(check,))


def _variants(ledger: Ledger) -> dict[str, Choice]:
    """Each variant's commonest value other than the spec's."""
    found = {}
    for name, variant in VARIANTS.items():
        values = (
            value for value, _ in ledger.choices[name].most_common() if value != variant.default
        )
        if (value := next(values, None)) is not None:
            found[name] = value
    return found


def _judge_declared_variants(ledger: Ledger) -> None:
    for name, declared in ledger.expected.items():
        measured = list(ledger.choices[name])
        if measured and not any(ledger.is_declared(name, value) for value in measured):
            ledger.breaks("GEN-10", f"{name} is declared as {declared}, and is {measured[0]}", None)
        elif measured:
            ledger.holds("GEN-10")


def _results(ledger: Ledger, dtype: str) -> Iterator[CheckResult]:
    """One for each requirement; a broken one has one for each distinct finding."""
    alike: dict[str, dict[object, list[Departure]]] = defaultdict(lambda: defaultdict(list))
    for departure in ledger.departures:
        kind = departure.faults or departure.message.partition(" by ")[0]
        alike[departure.requirement][departure.verdict, kind].append(departure)
    for requirement in requirements():
        shares = ledger.passes.get(requirement, [])
        result = CheckResult(
            requirement=requirement, dtype=dtype, status="passed", cases=len(shares)
        )
        if requirement in alike:
            for departures in alike[requirement].values():
                finding = _finding(departures, dtype)
                yield replace(result, status="broken", cases=len(departures), finding=finding)
        elif shares:
            yield replace(result, budget_used=max(x for x in shares if math.isfinite(x)))
        elif requirement in ledger.not_run:
            yield replace(result, status="not run", reason=ledger.not_run[requirement])
    if ledger.unknown_parts and not ledger.is_declared("other_parts", "present"):
        parts = "; ".join(
            f"{what} at {_places(at) or 'the top'}" for what, at in ledger.unknown_parts.items()
        )
        reason = (
            f"the spec has no part like these, so only the laws reach them: {parts}. "
            "To accept that: --expect other_parts=present"
        )
        yield CheckResult(requirement="MOD-1", dtype=dtype, status="unverified", reason=reason)


def _finding(departures: Sequence[Departure], dtype: str) -> Finding:
    first, accept = departures[0], ""
    if first.choice:
        name, value = first.choice
        accept = (
            f"--expect {name}={value:.6g}"
            if isinstance(value, float)
            else f"--expect {name}={value}"
        )
    elif first.verdict == "differs":
        accept = f'[tool.tspec.known] {first.requirement} = "why it is meant"'
    return Finding(
        requirement=first.requirement,
        verdict=first.verdict,
        message=": ".join(filter(None, [first.message, first.detail])),
        dtype=dtype,
        note=first.note,
        location=_places(departure.place for departure in departures),
        accept=accept,
        cause=Cause(first.faults, ()) if first.faults else None,
    )


def _places(places: Iterable[Place | None]) -> str:
    distinct = list(dict.fromkeys(filter(None, (str(place or "") for place in places))))
    more = [f"and {len(distinct) - _SHOWN_PLACES} more"] if len(distinct) > _SHOWN_PLACES else []
    return "; ".join(distinct[:_SHOWN_PLACES] + more)
