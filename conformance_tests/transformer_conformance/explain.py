"""`tspec explain`."""

import difflib
from typing import Annotated

from typer import Argument

from transformer_spec.errors import InputError
from transformer_spec.requirements import Requirement, requirements
from transformer_spec.variants import VARIANTS, Variant


def explain(
    name: Annotated[
        str | None, Argument(metavar="[ID]", help="Such as MHA-1 or norm_placement.")
    ] = None,
) -> None:
    """Explain a requirement, a variant or a fault. With no ID, list them all."""
    from transformer_conformance.faults import FAULTS

    if name is None:
        for requirement in requirements().values():
            print(f"{requirement.id:<8} {requirement.level:<7} {requirement.title}")
        for variant in VARIANTS.values():
            print(f"{variant.name:<18} {variant.summary}")
        for fault in FAULTS.values():
            print(f"{fault.id:<26} {fault.cause}")
        return
    key = name.partition("=")[0]
    if key.upper() in requirements():
        print(_requirement(requirements()[key.upper()]))
    elif key.lower() in VARIANTS:
        print(_variant(VARIANTS[key.lower()]))
    elif key.lower() in FAULTS:
        fault = FAULTS[key.lower()]
        print(f"{fault.id}, in {fault.part}: {fault.cause}\n\nRemedy: {fault.remedy}.")
    else:
        close = difflib.get_close_matches(key, [*requirements(), *VARIANTS, *FAULTS], n=1)
        hint = f"did you mean {close[0]}?" if close else "tspec explain lists them"
        raise InputError(f"no requirement, variant or fault {name!r}; {hint}")


def _requirement(requirement: Requirement) -> str:
    heading = f"{requirement.id} {requirement.level}: {requirement.title} ({requirement.source})"
    return f"{heading}\n\n{requirement.text}"


def _variant(variant: Variant) -> str:
    lines = [f"{variant.name}: {variant.summary}", ""]
    lines += [f"  {value:<17} {meaning}" for value, meaning in variant.values.items()]
    lines += [f"  The spec's choice is {variant.default}.", ""]
    return "\n".join([*lines, f"Declare yours with --expect {variant.name}=VALUE."])
