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
    key = (name or "").partition("=")[0]
    if key.upper() in requirements():
        print(_requirement(requirements()[key.upper()]))
    elif key.lower() in VARIANTS:
        print(_variant(VARIANTS[key.lower()]))
    else:
        print(_everything() if name is None else _fault(key))


def _everything() -> str:
    from transformer_conformance.faults import FAULTS  # It loads NumPy, which the rest can spare.

    lines = [f"{r.id:<8} {r.level:<7} {r.title}" for r in requirements().values()]
    lines += [f"{variant.name:<18} {variant.summary}" for variant in VARIANTS.values()]
    return "\n".join([*lines, *(f"{fault.id:<26} {fault.cause}" for fault in FAULTS.values())])


def _fault(key: str) -> str:
    from transformer_conformance.faults import FAULTS

    if fault := FAULTS.get(key.lower()):
        return f"{fault.id}, in {fault.part}: {fault.cause}\n\nRemedy: {fault.remedy}."
    close = difflib.get_close_matches(key, [*requirements(), *VARIANTS, *FAULTS], n=1)
    hint = f"did you mean {close[0]}?" if close else "tspec explain lists them"
    raise InputError(f"no requirement, variant or fault {key!r}; {hint}")


def _requirement(requirement: Requirement) -> str:
    heading = f"{requirement.id} {requirement.level}: {requirement.title} ({requirement.source})"
    return f"{heading}\n\n{requirement.text}"


def _variant(variant: Variant) -> str:
    lines = [f"{variant.name}: {variant.summary}", ""]
    lines += [f"  {value:<17} {meaning}" for value, meaning in variant.values.items()]
    lines += [f"  The spec's choice is {variant.default}.", ""]
    return "\n".join([*lines, f"Declare yours with --expect {variant.name}=VALUE."])
