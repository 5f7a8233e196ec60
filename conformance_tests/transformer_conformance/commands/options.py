"""The options that several commands share."""

from typing import Annotated

from typer import Option

from transformer_spec import InputError

Names = list[str] | None
Expect = Annotated[Names, Option(metavar="NAME=VALUE", help="Declare a variant.")]
Strict = Annotated[bool, Option("--strict", help="Exit 1 on variant and fragile too.")]


def assignments(option: str, items: Names) -> dict[str, str]:
    for item in items or ():
        if "=" not in item:
            raise InputError(f"--{option} takes NAME=VALUE, not {item!r}")
    return dict(item.split("=", 1) for item in items or ())
