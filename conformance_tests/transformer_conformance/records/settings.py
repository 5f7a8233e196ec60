"""What the user asked a run to do."""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformer_conformance.records.dtypes import DTYPES
from transformer_spec import InputError
from transformer_spec.config import require_count
from transformer_spec.protocols import PROTOCOLS
from transformer_spec.requirements import requirements
from transformer_spec.variants import Choice, parse_choices

PROFILES = {"quick": 2, "standard": 6, "thorough": 32}
"""Cases in each regime of each check, before the check's own effort scales it."""
AXES = ("batch", "heads", "length", "queries", "keys", "source", "d_k", "d_v", "d_model", "d_ff")
_LIKE = {"queries": "length", "keys": "length", "source": "length", "d_v": "d_k"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """An empty `components`, `checks` or `dtypes` means no restriction."""

    components: Sequence[str] = ()
    checks: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    device: str | None = None
    profile: str = "standard"
    seed: int = 0
    expect: Mapping[str, object] = field(default_factory=dict)
    """By the variant's name, or by `component.name` for one component alone."""
    strict: bool = False
    bind: Mapping[str, object] = field(default_factory=dict)
    """A table for each class or function that is pinned, by its name."""
    shape: Mapping[str, int | Sequence[int]] = field(default_factory=dict)
    """The only sizes that an axis may have."""
    known: Mapping[str, str] = field(default_factory=dict)
    """The reason for each failure that is accepted, by a part of its test's id."""

    def __post_init__(self) -> None:
        require_known("component", self.components, PROTOCOLS)
        require_known("requirement", self.checks, requirements())
        require_known("dtype", self.dtypes, DTYPES)
        require_known("profile", [self.profile], PROFILES)
        require_count("seed", self.seed, least=0)
        for key, value in self.expect.items():
            component, _, name = key.rpartition(".")
            require_known("component", [component] if component else [], PROTOCOLS)
            parse_choices({name: value})
        require_known("axis", list(self.shape), AXES)
        for axis, sizes in self.held.items():
            for size in sizes or [0]:
                require_count(axis, size)
        for key, reason in self.known.items():
            if not (isinstance(reason, str) and reason.strip()):
                raise InputError(f"the known failure {key} needs a reason")

    @property
    def is_partial(self) -> bool:
        return bool(self.components or self.checks or self.dtypes)

    @property
    def held(self) -> dict[str, Sequence[int]]:
        """`length` stands for queries and keys too, and `d_k` for `d_v`, unless those are given."""
        given = {axis: n if isinstance(n, Sequence) else [n] for axis, n in self.shape.items()}
        return {axis: given[like] for axis, like in _LIKE.items() if like in given} | given

    def expected(self, component: str) -> dict[str, Choice]:
        general = {key: value for key, value in self.expect.items() if "." not in key}
        own = {
            key.partition(".")[2]: value
            for key, value in self.expect.items()
            if key.startswith(f"{component}.")
        }
        return parse_choices(general | own)


def require_known(kind: str, names: Sequence[str], known: Iterable[str]) -> None:
    if isinstance(names, str):
        raise InputError(f"expected a list of {kind} names, got the string {names!r}")
    for name in names:
        if name not in known:
            raise InputError(f"no {kind} {name!r}; choose from {', '.join(known)}")


def declarations(project: Path) -> dict[str, Any]:
    """The tables of [tool.tspec] in a pyproject.toml, if there is one, as fields of `Settings`."""
    if not project.is_file():
        return {}
    try:
        tables = tomllib.loads(project.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{project} is not valid TOML: {error}") from error
    except RecursionError as error:
        raise InputError(f"{project} is nested too deeply") from error
    tools, names = tables.get("tool", {}), ("expect", "bind", "shape", "known")
    own = tools.get("tspec", {}) if isinstance(tools, dict) else {}
    if not isinstance(own, dict) or not all(
        name in names and isinstance(table, dict) for name, table in own.items()
    ):
        raise InputError(f"{project}: [tool.tspec] holds the tables {', '.join(names)}")
    flat: dict[str, object] = {}
    for key, value in own.get("expect", {}).items():
        nested = isinstance(value, dict)
        flat |= {f"{key}.{name}": v for name, v in value.items()} if nested else {key: value}
    return {**own, "expect": flat}
