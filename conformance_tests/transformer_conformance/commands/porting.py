"""`tspec vectors` and `tspec diff`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from transformer_conformance.commands.options import Expect, Names, Strict, assignments
from transformer_conformance.reporting.files import Html, Json, Junit, Outputs
from transformer_spec import InputError


def vectors(
    folder: Annotated[Path, Argument(help="The vectors: a new folder, unless --judge is given.")],
    judge: Annotated[Path | None, Option(metavar="OUTPUTS", help="Judge this folder.")] = None,
    component: Annotated[Names, Option(metavar="NAME", help="Only this component.")] = None,
    check: Annotated[Names, Option(metavar="ID", help="Only this requirement.")] = None,
    dtype: Annotated[str | None, Option(help="What the port computes in; float32.")] = None,
    seed: Annotated[int | None, Option(min=0, help="The same seed gives the same cases.")] = None,
    expect: Expect = None,
    strict: Strict = False,
    json_file: Json = None,
    junit: Junit = None,
    html: Html = None,
) -> None:
    """Write test vectors for a port in any language, or judge what it made of them."""
    from rich.console import Console

    from transformer_conformance.porting.judging import judge_vectors
    from transformer_conformance.porting.vectors import write_vectors
    from transformer_conformance.records.settings import Settings
    from transformer_conformance.reporting.report import render

    settings = Settings(
        components=component or (),
        checks=check or (),
        dtypes=[dtype or "float32"],
        seed=seed or 0,
        expect=assignments("expect", expect),
        strict=strict,
    )
    if not judge:
        if strict or json_file or junit or html:
            raise InputError("--strict and the reports go with --judge")
        print(f"wrote {write_vectors(folder, settings)} cases to {folder}")
        return
    if dtype or check or seed is not None:
        raise InputError(
            "the vectors are written; leave out --check, --dtype and --seed with --judge"
        )
    outputs = Outputs(json_file, junit, html)
    report = judge_vectors(folder, judge, settings)
    outputs.write(report)
    Console(soft_wrap=True).print(render(report))
    raise typer.Exit(report.exit_code)


def diff(
    model: Annotated[
        str, Argument(help="Weights under the spec's names, a run folder, or file.py:instance.")
    ],
    activations: Annotated[Path | None, Argument(help="What the port computed from them.")] = None,
    heads: Annotated[
        int | None, Option(min=1, help="The original's; needed beside a file of weights.")
    ] = None,
    dtype: Annotated[str | None, Option(help="What it computes in, if not the file's.")] = None,
    expect: Expect = None,
) -> None:
    """Name the first sub-layer at which a port departs from the reference, on its own weights."""
    from transformer_conformance.porting.divergence import compare
    from transformer_conformance.porting.files import read_arrays
    from transformer_conformance.porting.live import diff as diff_live
    from transformer_conformance.records.dtypes import DTYPES
    from transformer_conformance.records.settings import require_known
    from transformer_conformance.running.targets import instance_in
    from transformer_spec.variants import parse_choices

    declared, path = parse_choices(assignments("expect", expect)), Path(model)
    if not activations:
        if dtype or ".py:" not in model:
            raise InputError("give weights and activations, or a live model alone as file.py:name")
        found = diff_live(instance_in(*model.rsplit(":", 1)), heads=heads, expect=declared)
    else:
        weights = read_arrays(path / "model.safetensors" if path.is_dir() else path)
        if not (heads := heads or _heads_of_run(path)):
            raise InputError("the weights do not show the number of heads; give --heads")
        dumped = read_arrays(activations)
        kinds = [x.dtype.name for x in dumped.values() if x.dtype.name in DTYPES] or ["float32"]
        require_known("dtype", [dtype] if dtype else [], DTYPES)
        coarsest = max(kinds, key=lambda name: DTYPES[name].roundoff)
        found = compare(weights, dumped, heads, DTYPES[dtype or coarsest], declared, {})
    print(found)
    raise typer.Exit(found.exit_code)


def _heads_of_run(path: Path) -> int | None:
    try:
        return int(json.loads((path / "config.json").read_bytes())["model"]["heads"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
