"""From what the user typed to an adapter."""

import importlib
import runpy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from transformer_conformance.dtypes import DTYPES
from transformer_conformance.settings import require_known
from transformer_spec import Adapter, InputError
from transformer_spec.errors import torch_extra
from transformer_spec.protocols import PROTOCOLS

TargetLike = Adapter | str | PathLike[str] | None

NO_ADAPTER = (
    "it is not a transformer_spec.Adapter and defines none; "
    "write one that says how to call its components (see docs/adapters.md)"
)


@dataclass(frozen=True)
class Target:
    """`adapter` is None for code that has none."""

    name: str
    adapter: Adapter | None
    live: bool = False


def load_target(target: TargetLike) -> Target:
    if target is None or isinstance(target, str | PathLike):
        name = "bundled" if target is None else fspath(target)
        found, live = _find(name), False
    else:
        name, found, live = "adapter", target, True
    if not isinstance(found, Adapter):
        return Target(name, None, live)
    require_known("component", list(found.components), PROTOCOLS)
    require_known("dtype", found.dtypes, DTYPES)
    return Target(name, found, live)


def _find(name: str) -> object:
    registered = entry_points(group="transformer_spec.targets")
    if name in registered.names:
        with torch_extra():
            return registered[name].load()
    place, colon, attribute = name.rpartition(":")
    if not colon or not attribute.isidentifier():
        place, attribute = name, ""
    path = Path(place)
    if path.suffix == ".py":
        if not path.is_file():
            raise InputError(f"{path}: no such file")
        with _importing(place, path.parent):
            names: dict[str, Any] | None = runpy.run_path(place, run_name="tspec_target")
    elif path.exists() and not attribute:
        return None
    else:
        with _importing(place, Path.cwd()):
            names = vars(importlib.import_module(place)) if _importable(place) else None
    if names is None:
        raise InputError(
            f"no target {name!r}: it is not a file, an importable module "
            f"or a registered name ({', '.join(sorted(registered.names))})"
        )
    return _choose(names, place, attribute)


def _importable(module: str) -> bool:
    parts = module.split(".")
    prefixes = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
    return all(map(str.isidentifier, parts)) and all(map(find_spec, prefixes))


def _choose(names: Mapping[str, Any], place: str, attribute: str) -> object:
    if attribute:
        if attribute not in names:
            raise InputError(f"{place} defines no {attribute!r}")
        return names[attribute]
    adapters = {name: value for name, value in names.items() if isinstance(value, Adapter)}
    if len(set(adapters.values())) > 1:
        raise InputError(f"{place} defines several adapters; choose {place}:{next(iter(adapters))}")
    return next(iter(adapters.values()), None)


@contextmanager
def _importing(place: str, folder: Path) -> Iterator[None]:
    """As for a script, its neighbours can be imported. Nothing is written beside them."""
    if str(folder.resolve()) not in sys.path:
        sys.path.insert(0, str(folder.resolve()))
    writes, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        with torch_extra():
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {place}: {type(error).__name__}: {error}") from error
    finally:
        sys.dont_write_bytecode = writes
