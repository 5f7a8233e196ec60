"""`tspec watch`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from transformer_conformance.commands.options import Expect, Names, Strict, assignments
from transformer_conformance.reporting.files import Html, Json, Junit, Outputs
from transformer_spec import InputError


def watch(
    script: Annotated[str, Argument(help="A Python file, or a command such as torchrun.")],
    args: Annotated[Names, Argument(help="The script's own arguments.")] = None,
    module: Annotated[bool, Option("-m", help="SCRIPT is a module, as in python -m.")] = False,
    updates: Annotated[
        str, Option(metavar="N|all", help="Stop after so many updates, or when the script ends.")
    ] = "3",
    expect: Expect = None,
    strict: Strict = False,
    json_file: Json = None,
    junit: Junit = None,
    html: Html = None,
) -> None:
    """Run a training or decoding script, and judge its batches, loss, updates and decoding.

    The script really runs, with your rights, and does whatever it does before it is stopped.
    """
    from rich.console import Console

    from transformer_conformance.records.settings import declarations
    from transformer_conformance.reporting.report import render
    from transformer_conformance.watching.launch import python_arguments, run_watched
    from transformer_conformance.watching.report import make_report, read_settings

    if updates != "all" and not (updates.isdecimal() and int(updates)):
        raise InputError(f"--updates takes a number from 1 up, or all, not {updates!r}")
    outputs = Outputs(json_file, junit, html)
    declared = declarations(Path("pyproject.toml"))
    declared["expect"] = declared.get("expect", {}) | assignments("expect", expect)
    settings, meant = read_settings({**declared, "strict": strict})
    arguments = [*python_arguments(script, module), *(args or ())]
    ledgers, error = run_watched(arguments, settings, None if updates == "all" else int(updates))
    report = make_report(script, ledgers, settings, meant, error)
    outputs.write(report)
    Console(soft_wrap=True).print("", render(report), sep="\n")
    raise typer.Exit(report.exit_code)


watch.context_settings = {"allow_interspersed_args": False}  # type: ignore[attr-defined]
"""Whatever follows SCRIPT is the script's."""
