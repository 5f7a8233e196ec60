"""What the user says about a definition, where binding would otherwise infer it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from transformer_conformance.binding.layouts import LAYOUTS
from transformer_conformance.binding.mask_forms import MaskForm
from transformer_spec import InputError
from transformer_spec.protocols import PROTOCOLS

SKIP = "none"


@dataclass(frozen=True, kw_only=True)
class Pin:
    component: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """For the constructor and the call: a role, or else the value itself."""
    layout: str | None = None
    masks: Mapping[str, MaskForm] = field(default_factory=dict)
    weights: Mapping[str, str] = field(default_factory=dict)
    """How the spec's q, k and v are named in its parameters' names."""


def read_pin(name: str, table: object) -> Pin:
    keys = [f.name for f in fields(Pin)]
    if not isinstance(table, Mapping) or table.keys() - keys:
        raise InputError(f"the pin of {name} is a table of any of {', '.join(keys)}")
    for key, known in (("component", [*PROTOCOLS, SKIP]), ("layout", list(LAYOUTS))):
        if key in table and table[key] not in known:
            raise InputError(f"{name}.{key} is one of {', '.join(known)}, not {table[key]!r}")
    for key in ("arguments", "masks", "weights"):
        if not isinstance(table.get(key, {}), Mapping):
            raise InputError(f"{name}.{key} is a table, by the code's own names")
    if not all(role in ("q", "k", "v") for role in table.get("weights", {}).values()):
        raise InputError(f"{name}.weights gives a projection's own name the role q, k or v")
    masks = {key: MaskForm.parse(str(text)) for key, text in table.get("masks", {}).items()}
    return Pin(**{**table, "masks": masks})


def advice(name: str, key: str, value: str) -> str:
    """The line of pyproject.toml that would settle a doubt."""
    return f'pin it in pyproject.toml under [tool.tspec.bind]: {name}.{key} = "{value}"'


def mask_advice(name: str, argument: str) -> str:
    return advice(name, f"masks.{argument}", "true attends (batch, 1, keys)")
