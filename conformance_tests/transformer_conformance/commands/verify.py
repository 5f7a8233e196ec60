"""`tspec verify`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from transformer_conformance.commands.options import Expect, Names, Strict, assignments
from transformer_conformance.reporting.files import Html, Json, Junit, Outputs


def verify(
    target: Annotated[
        str | None,
        Argument(
            help="A file, notebook, folder, module, run, hf:NAME, or a name such as torch.nn."
        ),
    ] = None,
    component: Annotated[Names, Option(metavar="NAME", help="Only this component.")] = None,
    check: Annotated[Names, Option(metavar="ID", help="Only this requirement.")] = None,
    dtype: Annotated[Names, Option(metavar="D", help="Only this dtype, which must hold.")] = None,
    device: Annotated[str | None, Option(help="cpu (the default) or cuda.")] = None,
    profile: Annotated[str, Option(help="quick, standard or thorough.")] = "standard",
    seed: Annotated[int, Option(help="The same seed gives the same cases.")] = 0,
    shape: Annotated[Names, Option(metavar="AXIS=N,...", help="The only sizes of an axis.")] = None,
    expect: Expect = None,
    strict: Strict = False,
    timeout: Annotated[float, Option(min=0.1, help="Seconds after which a call has hung.")] = 30,
    memory: Annotated[
        float | None, Option(min=0.1, metavar="GB", help="The most that one worker may hold.")
    ] = None,
    jobs: Annotated[
        int | None, Option(min=1, envvar="TSPEC_JOBS", help="Workers; by default, one per core.")
    ] = None,
    json_file: Json = None,
    junit: Junit = None,
    html: Html = None,
) -> None:
    """Check an implementation against the spec; by default, the bundled PyTorch model.

    This runs the target's code with your rights.
    """
    from transformer_conformance.records.settings import Settings, declarations
    from transformer_conformance.running.workers import Limits, Workers

    outputs = Outputs(json_file, junit, html)
    # The bundled model is not the user's, so their project's declarations are not about it.
    declared = declarations(Path("pyproject.toml")) if target else {}
    declared["expect"] = declared.get("expect", {}) | assignments("expect", expect)
    declared["shape"] = declared.get("shape", {}) | {
        axis: [int(size) if size.strip().isdecimal() else size for size in sizes.split(",")]
        for axis, sizes in assignments("shape", shape).items()
    }
    settings = Settings(
        components=component or (),
        checks=[name.upper() for name in check or ()],
        dtypes=dtype or (),
        device=device,
        profile=profile,
        seed=seed,
        strict=strict,
        **declared,
    )
    with Workers(target, settings, Limits(timeout=timeout, memory=memory, jobs=jobs)) as workers:
        # These load while the first worker starts.
        from rich.console import Console

        from transformer_conformance.reporting.report import render_summary
        from transformer_conformance.reporting.text import render_component

        console = Console(soft_wrap=True)
        report = workers.report(lambda done: console.print(render_component(done)))
    outputs.write(report)
    console.print(render_summary(report))
    raise typer.Exit(report.exit_code)
