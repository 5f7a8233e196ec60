"""The root of `tspec`. Subcommands come from the `transformer_spec.commands` entry points."""

import io
import sys
from importlib.metadata import entry_points

import typer

from transformer_spec.errors import InputError


def main() -> None:
    app = typer.Typer(
        help="An executable specification of the Transformer: verify one, train one, translate.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for command in entry_points(group="transformer_spec.commands"):
        function = command.load()
        settings = getattr(function, "context_settings", None)
        app.command(command.name, context_settings=settings)(function)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Reports hold √ and −, whatever the locale.
    try:
        app()
    except InputError as error:
        _refuse(str(error))
    except OSError as error:
        _refuse(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _refuse(message: str) -> None:
    print(f"tspec: {message}", file=sys.stderr)
    sys.exit(2)
