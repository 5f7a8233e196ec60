"""From what the user typed to an adapter, or to the definitions that need binding."""

import importlib
import runpy
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import entry_points
from importlib.util import find_spec
from os import PathLike, fspath
from pathlib import Path
from types import ModuleType
from typing import Any

from transformer_conformance.discovery.adapters import holds_adapter
from transformer_conformance.discovery.definitions import SUFFIXES, Definition, Finder
from transformer_conformance.discovery.reading import Unread
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.records.dtypes import DTYPES
from transformer_conformance.records.exceptions import Raised
from transformer_conformance.records.settings import require_known
from transformer_conformance.records.target_component import TargetModel
from transformer_spec import Adapter, InputError
from transformer_spec.adapter import WholeModel
from transformer_spec.errors import extras
from transformer_spec.protocols import PROTOCOLS

_OWN_EXTRAS = {
    "hf": "huggingface",
    **{n: n for n in ("flax", "keras", "huggingface", "onnxruntime")},
}


@dataclass(frozen=True)
class Target:
    name: str
    adapters: Mapping[str, Adapter] = field(default_factory=dict)
    """By their names as targets."""
    definitions: Sequence[Definition] = ()
    """Without an adapter: those to report on."""
    context: Sequence[Definition] = ()
    """Those, and the others that stand beside them."""
    place: str = ""
    """The name, without that of any definition."""
    unread: Sequence[Unread] = ()
    named: bool = False
    """Whether the user chose one definition, and so left out the rest."""
    live: bool = False
    models: Sequence[TargetModel] = ()
    """One that the user gave with an example."""

    @cached_property
    def files(self) -> frozenset[str]:
        return frozenset(definition.filename for definition in self.context)


def load_target(target: object, example: object = None) -> Target:
    if example is not None:
        return _of_example(target, example)
    if target is None or isinstance(target, str | PathLike):
        found = _find("bundled" if target is None else str(fspath(target)))
    else:
        name = (
            "adapter"
            if isinstance(target, Adapter)
            else getattr(target, "__name__", type(target).__name__)
        )
        found = _of_value(name, name, target, live=True)
    for adapter in found.adapters.values():
        require_known("component", list(adapter.components), PROTOCOLS)
        require_known("dtype", adapter.dtypes, DTYPES)
    return found


def _of_example(model: object, example: object) -> Target:
    torch, name = sys.modules.get("torch"), type(model).__name__
    if not (torch and isinstance(model, torch.nn.Module)):
        kind = "a class: build it first" if isinstance(model, type) else f"a {name}"
        raise InputError(f"an example goes with an instance of torch.nn.Module, and this is {kind}")
    entry = TargetModel(model=WholeModel(model, example), target=name, name=name)
    return Target(name, live=True, models=[entry])


def _find(name: str) -> Target:
    registered = entry_points(group="transformer_spec.targets")
    head, _, rest = name.partition(":")
    if _is_a_run(Path(name)):
        head, rest = "bundled.run", name
    if head in registered.names:
        with extras(_OWN_EXTRAS.get(head, "")):
            value = registered[head].load()
            if not (rest and isinstance(value, Adapter)):  # torch.nn:LayerNorm names a class.
                return _of_registered(name, head, value, rest)
    place, colon, attribute = name.rpartition(":")
    if not colon or not attribute.isidentifier():
        place, attribute = name, ""
    path = Path(place)
    if path.suffix.lower() in SUFFIXES and not path.exists():
        raise InputError(f"{path}: no such file")
    if path.is_dir() or path.suffix.lower() in SUFFIXES:
        return _of_path(name, place, path, attribute)
    beside = (
        Path(*place.split(".")).with_suffix(".py")
        if place.replace(".", "").isidentifier()
        else path
    )
    if (
        beside.suffix == ".py"
        and beside.is_file()
        and not holds_adapter(Finder().project.source(beside), attribute)
    ):
        return _of_path(name, place, beside, attribute)
    with _importing(place, Path.cwd()):
        module = importlib.import_module(place) if _importable(place) else None
    if module is None:
        raise InputError(
            f"no target {name!r}: it is not a Python file, a notebook, a folder, an importable "
            f"module or a registered name ({', '.join(sorted(registered.names))})"
        )
    return _of_value(name, place, _choose(vars(module), place, attribute) or module)


def instance_in(place: str, attribute: str) -> object:
    """A global of a file, which is run whole."""
    if not Path(place).is_file():
        raise InputError(f"{place}: no such file")
    with _importing(place, Path(place).parent):
        module, file = ModuleType("tspec_target"), Path(place).resolve()
        module.__file__, sys.modules[module.__name__] = str(file), module  # So its source is found.
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return _choose(vars(module), place, attribute)


def _is_a_run(path: Path) -> bool:
    return all((path / name).is_file() for name in ("config.json", "tokenizer.model")) and (
        b'"format_version"' in (path / "config.json").read_bytes()
    )


def _of_registered(name: str, head: str, value: Any, rest: str) -> Target:
    """An adapter, several by name, or a function from what follows the colon to an adapter."""
    if callable(value):
        if not rest:
            raise InputError(f"say which: {head}:NAME")
        return Target(name, {name: value(rest)})
    members = value if isinstance(value, Mapping) else {"": value}
    require_known(f"member of {head}", [rest] if rest else [], members)
    wanted = [rest] if rest else members
    return Target(name, {f"{head}:{member}".rstrip(":"): members[member] for member in wanted})


def _of_path(name: str, place: str, path: Path, attribute: str) -> Target:
    finder = Finder()
    if path.suffix == ".py" and holds_adapter(finder.project.source(path), attribute):
        with _importing(place, path.parent):
            names = runpy.run_path(place, run_name="tspec_target")
        if isinstance(adapter := _choose(names, place, attribute), Adapter):
            return Target(name, {name: adapter})
    own = finder.in_folder(path) if path.is_dir() else finder.in_file(path)
    context = _with_parts(own)
    chosen = [d for d in own if d.name == attribute] or [d for d in context if d.name == attribute]
    unread = list(finder.project.unread.values())
    if attribute and not chosen:
        unknown = "".join(f"; {piece.place}: {piece.reason}" for piece in unread[:1])
        raise InputError(f"{place} defines no {attribute!r}, as a class or a function{unknown}")
    return Target(
        name, {}, chosen or context, context, place, [] if chosen else unread, bool(chosen)
    )


def _of_value(name: str, place: str, value: object, live: bool = False) -> Target:
    if isinstance(value, Adapter):
        return Target(name, {name: value}, live=live)
    own = Finder().live(value)
    context = _with_parts(own)
    named = not live and name != place
    return Target(name, {}, own if named else context, context, place, named=named, live=live)


def _with_parts(own: Sequence[Definition]) -> list[Definition]:
    return list(dict.fromkeys([*own, *(part for definition in own for part in definition.uses)]))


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
        with target_code(), extras():
            yield
    except Raised as raised:
        if isinstance(error := raised.__cause__, InputError):
            raise error from None
        raise InputError(f"cannot import {place}: {type(error).__name__}: {error}") from error
    finally:
        sys.dont_write_bytecode = writes
