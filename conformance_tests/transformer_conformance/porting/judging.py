"""Judging a folder of outputs against stored test vectors."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from transformer_conformance.checks import COMPONENTS
from transformer_conformance.harness.target_code import quiet
from transformer_conformance.oracle.budget import describe_element
from transformer_conformance.porting.explaining import account_for
from transformer_conformance.porting.files import read_arrays
from transformer_conformance.porting.vectors import FORMAT_VERSION, MANIFEST
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import DTYPES, Array, DType
from transformer_conformance.records.settings import Settings, require_known
from transformer_conformance.reporting.cause import Cause
from transformer_conformance.reporting.failing_case import grid_of, inputs_of
from transformer_conformance.reporting.report import Report
from transformer_conformance.reporting.results import CheckResult, ComponentReport, Finding
from transformer_spec import Config, InputError
from transformer_spec.variants import VARIANTS, Choices, parse_choices


@dataclass(frozen=True)
class _Vector:
    id: str
    component: str
    requirement: str
    case: Case
    expected: Array
    tolerance: Array
    variants: Choices
    """Those that it was written for."""

    def errors(self, got: Array) -> Array:
        """As multiples of the tolerance."""
        errors = np.nan_to_num(np.abs(got - self.expected) / self.tolerance, nan=np.inf)
        return np.where(np.isinf(self.tolerance), 0.0, errors)


def judge_vectors(folder: Path, outputs: Path, settings: Settings) -> Report:
    if not outputs.is_dir():
        raise InputError(f"{outputs}: no such folder")
    dtype, vectors = _read(folder)
    present = list(dict.fromkeys(vector.component for vector in vectors))
    require_known("component in these vectors", settings.components, present)
    reports = []
    with quiet():
        for name in settings.components or present:
            own = [vector for vector in vectors if vector.component == name]
            reports.append(_judge(own, outputs, dtype, settings.expected(name)))
    return Report(
        target=str(outputs),
        device="files",
        profile="vectors",
        seed=0,
        strict=settings.strict,
        components=tuple(reports),
        absent=(),
        reason="" if reports else f"{folder} holds no cases",
    )


def _read(folder: Path) -> tuple[DType, list[_Vector]]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_text(encoding="utf-8-sig"))
        if manifest["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"its format is version {manifest['format_version']}, "
                f"and this release reads up to version {FORMAT_VERSION}"
            )
        return DTYPES[manifest["dtype"]], [_vector(folder, r) for r in manifest["cases"]]
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is no manifest of test vectors: {cause}") from error


def _vector(folder: Path, record: Mapping[str, Any]) -> _Vector:
    stored = read_arrays(folder / f"{record['id']}.safetensors")
    arrays = {name: x.astype(float) if x.dtype.kind == "f" else x for name, x in stored.items()}
    axes = {name: tuple(names) for name, names in record["axes"].items()}
    output_axes, inputs = axes.pop("output"), {name: arrays[f"input.{name}"] for name in axes}
    inputs |= record.get("numbers", {})
    case = Case(
        {name: inputs.pop(name) for name in record["arguments"]},
        axes,
        output_axes,
        inputs | record["settings"],
        Config(**record["config"]),
        {n.removeprefix("weight."): x for n, x in arrays.items() if n.startswith("weight.")},
    )
    tolerance = arrays["tolerance"]
    if np.isinf(tolerance).any():
        case = replace(case, real_queries=lambda _: np.isfinite(tolerance[..., 0]))
    component = COMPONENTS[record["component"]].name
    variants = parse_choices(record.get("variants", {}))
    return _Vector(
        record["id"],
        component,
        record["requirement"],
        case,
        arrays["expected"],
        tolerance,
        variants,
    )


def _output(vector: _Vector, outputs: Path) -> Array:
    path = outputs / f"{vector.id}.safetensors"
    got = read_arrays(path).get("output")
    if got is None or got.shape != vector.expected.shape:
        found = "no tensor named output" if got is None else f"an output of shape {got.shape}"
        raise InputError(f"{path} holds {found}; expected one of shape {vector.expected.shape}")
    return vector.case.judged(got.astype(float))


def _judge(
    vectors: Sequence[_Vector], outputs: Path, dtype: DType, expected: Choices
) -> ComponentReport:
    component, seen, problems = COMPONENTS[vectors[0].component], [], []
    for vector in vectors:
        try:
            seen.append((vector, _output(vector, outputs)))
        except InputError as error:
            problems.append(str(error))
    worst = max((float(vector.errors(got).max()) for vector, got in seen), default=0.0)
    result = CheckResult(
        requirement=vectors[0].requirement,
        dtype=dtype.name,
        status="passed" if seen else "unverified",
        cases=len(seen),
        budget_used=min(worst, 1.0),
        reason="" if seen else f"no output is usable: {problems[0]}",
    )
    written = vectors[0].variants
    choices, checks, expected = dict(written), [result], {**written, **expected}
    if worst > 1:
        pairs = [(vector.case, got) for vector, got in seen]
        own = {
            n: v for n, v in expected.items() if any(n in s.variants for s in component.searches)
        }
        found = account_for(component, component.formula, pairs, dtype, {**written, **own})
        choices = dict(found.choices) if found else choices
        if not found or found.faults:
            finding = _finding(seen, dtype, Cause(found.ids, ()) if found else None)
            result = replace(result, requirement=finding.requirement, finding=finding)
            checks = [replace(result, status="broken", budget_used=0.0)]
    if checks[0].status == "passed":
        checks += _as_declared(component.name, choices, expected, dtype)
    departures = {name: v for name, v in choices.items() if v != VARIANTS[name].default}
    return ComponentReport(
        component=component.name,
        target=str(outputs),
        doubt=f"{len(problems)} of {len(vectors)} outputs are unusable: {problems[0]}"
        if problems
        else "",
        variants=departures,
        unexpected=tuple(name for name in departures if name not in expected),
        checks=tuple(checks),
    )


def _as_declared(name: str, choices: Choices, expected: Choices, dtype: DType) -> list[CheckResult]:
    for variant in (v for search in COMPONENTS[name].searches for v in search.variants):
        value = choices.get(variant, VARIANTS[variant].default)
        if expected.get(variant, value) != value:
            message = f"has {variant}={value}, not {expected[variant]} as declared"
            finding = Finding(
                requirement="GEN-10", verdict="fails", message=message, dtype=dtype.name
            )
            return [
                CheckResult(
                    requirement="GEN-10", dtype=dtype.name, status="broken", finding=finding
                )
            ]
    return []


def _finding(seen: Sequence[tuple[_Vector, Array]], dtype: DType, cause: Cause | None) -> Finding:
    wrong = [(vector, got) for vector, got in seen if vector.errors(got).max() > 1]
    first = [pair for pair in wrong if pair[0].requirement == wrong[0][0].requirement]
    vector, got = min(first, key=lambda pair: pair[1].size)
    errors = vector.errors(got)
    index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    return Finding(
        requirement=vector.requirement,
        verdict="fails",
        message=f"{len(wrong)} of {len(seen)} outputs differ from the reference",
        dtype=dtype.name,
        smallest=f"{vector.id}: {describe_element(index, got[index], vector.expected[index])}",
        cause=cause,
        inputs=inputs_of(vector.case),
        errors=grid_of(errors),
    )
