"""`tspec verify`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from transformer_spec import InputError
from transformer_spec.report_file import check_report_path

Names = list[str] | None


def verify(
    target: Annotated[
        str | None,
        Argument(help="A file, notebook, folder or module, with :Name or without; or torch.nn."),
    ] = None,
    component: Annotated[Names, Option(metavar="NAME", help="Only this component.")] = None,
    check: Annotated[Names, Option(metavar="ID", help="Only this requirement.")] = None,
    dtype: Annotated[Names, Option(metavar="D", help="Only this dtype, which must hold.")] = None,
    device: Annotated[str | None, Option(help="cpu (the default) or cuda.")] = None,
    profile: Annotated[str, Option(help="quick, standard or thorough.")] = "standard",
    seed: Annotated[int, Option(help="The same seed gives the same cases.")] = 0,
    expect: Annotated[Names, Option(metavar="NAME=VALUE", help="Declare a variant.")] = None,
    strict: Annotated[bool, Option("--strict", help="Exit 1 on variant and fragile too.")] = False,
    timeout: Annotated[float, Option(min=0.1, help="Seconds after which a call has hung.")] = 30,
    json_file: Annotated[Path | None, Option("--json", help="Also write the report here.")] = None,
) -> None:
    """Check an implementation against the spec; by default, the bundled PyTorch model.

    This runs the target's code with your rights.
    """
    from transformer_conformance.settings import Settings, declarations
    from transformer_conformance.worker import Worker

    check_report_path(json_file, "spec_version")
    # The bundled model is not the user's, so their project's declarations are not about it.
    expected, pins = declarations(Path("pyproject.toml")) if target else ({}, {})
    for item in expect or ():
        name, equals, expected[name] = item.partition("=")
        if not equals:
            raise InputError(f"--expect takes NAME=VALUE, not {item!r}")
    settings = Settings(
        components=component or (),
        checks=[name.upper() for name in check or ()],
        dtypes=dtype or (),
        device=device,
        profile=profile,
        seed=seed,
        expect=expected,
        strict=strict,
        bind=pins,
    )
    with Worker(target, settings) as worker:
        # These load while the worker starts.
        from rich.console import Console

        from transformer_conformance.render import render_component, render_summary

        console = Console(soft_wrap=True)
        report = worker.report(timeout, lambda done: console.print(render_component(done)))
    if json_file:
        json_file.write_text(json.dumps(report.to_json(), indent=2) + "\n", encoding="utf-8")
    console.print(render_summary(report))
    raise typer.Exit(report.exit_code)
