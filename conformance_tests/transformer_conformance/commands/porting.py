"""`tspec vectors` and `tspec diff`."""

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
    port: Annotated[
        str,
        Argument(help="file.py:instance, hf:NAME, a run folder, or a safetensors file."),
    ],
    original: Annotated[
        str | None,
        Argument(help="The model that it was ported from, or the activations of the weights."),
    ] = None,
    write: Annotated[
        Path | None, Option(metavar="FILE", help="Write one model's activations to a new file.")
    ] = None,
    heads: Annotated[
        int | None, Option(min=1, help="The original's; needed beside a file of weights.")
    ] = None,
    dtype: Annotated[str | None, Option(help="What it computes in, if not the file's.")] = None,
    expect: Expect = None,
) -> None:
    """Name the first sub-layer at which a port departs from its original, or from the reference."""
    from transformer_conformance.porting import forms
    from transformer_spec.variants import parse_choices

    declared = parse_choices(assignments("expect", expect))
    if write:
        if original or heads or dtype or expect:
            raise InputError("--write takes one model, the original, and no other option")
        print(f"wrote {forms.write_activations(port, write)} arrays to {write}")
        return
    if original and forms.is_a_model(original):
        if heads or expect:
            raise InputError("the original shows its heads and variants; leave those options out")
        compared = forms.against_the_original(port, original, dtype)
        print(compared)
        raise typer.Exit(compared.exit_code)
    found = forms.against_the_reference(port, original, heads, dtype, declared)
    print(found)
    raise typer.Exit(found.exit_code)
