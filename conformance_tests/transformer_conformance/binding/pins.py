"""What the user says about a definition, where binding would otherwise infer it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from transformer_conformance.binding.hints import Fixed
from transformer_conformance.binding.layouts import LAYOUTS
from transformer_conformance.binding.mask_forms import MaskForm
from transformer_conformance.binding.sizes import ROLES
from transformer_spec import InputError
from transformer_spec.protocols import PROTOCOLS

SKIP = "none"


_CALL_ROLES = ("query", "key", "value", "mask", "causal", "need_weights", "training", "target")
_ROLES = (*ROLES, *_CALL_ROLES, "config", "warmup", "step", "optimizer", "length")
_Value = TypeVar("_Value")


class Table(dict[str, _Value]):
    """Notes which of its entries binding has taken."""

    def __init__(self, entries: Mapping[str, _Value] = {}) -> None:
        super().__init__(entries)
        self.taken: set[str] = set()

    def __getitem__(self, name: str) -> _Value:
        self.taken.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


@dataclass(frozen=True, kw_only=True)
class Pin:
    component: str | None = None
    arguments: Table[str | Fixed] = field(default_factory=Table)
    """For the constructor and the call: a role, or else the value itself."""
    layout: str | None = None
    masks: Table[MaskForm] = field(default_factory=Table)
    weights: Table[str] = field(default_factory=Table)
    """How the spec's q, k and v are named in its parameters' names."""

    def unused(self) -> list[str]:
        tables: dict[str, Table[Any]] = {
            "arguments": self.arguments,
            "masks": self.masks,
            "weights": self.weights,
        }
        return [
            f"{key}.{n}" for key, table in tables.items() for n in table if n not in table.taken
        ]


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
    given = table.get("arguments", {})
    return Pin(
        component=table.get("component"),
        arguments=Table({name: v if v in _ROLES else Fixed(v) for name, v in given.items()}),
        layout=table.get("layout"),
        masks=Table(masks),
        weights=Table(table.get("weights", {})),
    )


def advice(name: str, key: str, value: str) -> str:
    """The line of pyproject.toml that would settle a doubt."""
    return f'pin it in pyproject.toml under [tool.tspec.bind]: {name}.{key} = "{value}"'


def mask_advice(name: str, argument: str) -> str:
    return advice(name, f"masks.{argument}", "true attends (batch, 1, keys)")
