"""The classes and functions of a target, and what their code says about them."""

from __future__ import annotations

import ast
import inspect
import os
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from transformer_conformance.discovery.project import Project, Source
from transformer_conformance.discovery.reading import shortest
from transformer_conformance.discovery.statements import Defined, is_module
from transformer_spec import InputError

SUFFIXES = (".py", ".ipynb")
MOST_FILES = 2000
READY_MADE = ("encoder", "decoder")
"""A constructor that takes one of these is taken to use the class of that name beside it."""

_FRAMEWORKS = ("torch", "jax", "flax", "keras")
_NOT_THE_PRODUCT = {"site-packages", "node_modules", "build", "venv", "test", "tests"}


@dataclass(eq=False, kw_only=True)
class Definition:
    name: str
    label: str
    """Where it is, as a target of `tspec verify`."""
    node: Defined | None
    project: Project
    load: Callable[[], Any]
    packages: frozenset[str]
    """The top-level packages that its own code names."""
    find_uses: Callable[[], list[Definition]] = list
    source: Source | None = None
    """None for live code."""
    filename: str = ""
    """As its code objects have it. The lines of `node` are those of this file."""
    instance: Any = None
    """The live one that the user gave."""
    is_class: bool

    @property
    def options(self) -> Mapping[str, Any]:
        """For a live instance, its attributes."""
        return getattr(self.instance, "__dict__", {})

    @property
    def file(self) -> Path | None:
        return self.source.file if self.source else None

    @property
    def location(self) -> str:
        if not (self.node and self.filename):
            return ""
        if self.source:
            return self.source.reading.place(self.node.lineno)
        return f"{shortest(Path(self.filename))}:{self.node.lineno}"

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.node)) if self.node else []

    @cached_property
    def mentions(self) -> frozenset[str]:
        """Every identifier in its own code."""
        fields = ("id", "attr", "arg")
        return frozenset(v for node in self.nodes for f in fields if (v := getattr(node, f, None)))

    @property
    def is_configuration(self) -> bool:
        return self.is_class and self.name.lower().endswith(("config", "args", "params", "cfg"))

    @cached_property
    def bases(self) -> list[Definition]:
        """The target's own classes that it derives from, at any depth."""
        stated = self.node.bases if isinstance(self.node, ast.ClassDef) else []
        names = {ast.unparse(base).rpartition(".")[2] for base in stated}
        own = [
            other for other in self.direct_uses if other.name in names and other.name != self.name
        ]
        return [*own, *(base for other in own for base in other.bases)]

    @property
    def is_module(self) -> bool:
        """A class that a library would take for a layer or a model."""
        return any(d.node and is_module(d.node) for d in (self, *self.bases))

    @property
    def takes_input(self) -> bool:
        """A function with arguments, or a class whose instances can be called."""
        if isinstance(self.node, ast.FunctionDef):
            return bool(self.node.args.args or self.node.args.kwonlyargs)
        return self.is_module or "def __call__(" in self.code

    @cached_property
    def code(self) -> str:
        return ast.unparse(self.node) if self.node else ""

    @cached_property
    def direct_uses(self) -> list[Definition]:
        return [other for other in dict.fromkeys(self.find_uses()) if other is not self]

    @cached_property
    def uses(self) -> list[Definition]:
        """The definitions that it is built from, at any depth."""
        found = [self]
        for definition in found:
            found += [other for other in definition.direct_uses if other not in found]
        return found[1:]

    @cached_property
    def all_mentions(self) -> frozenset[str]:
        """Those of its parts too. A configuration names sizes that it may not have."""
        parts = [other for other in self.uses if not other.is_configuration]
        return self.mentions.union(*(other.mentions | {other.name} for other in parts))

    @property
    def all_packages(self) -> frozenset[str]:
        return self.packages.union(*(other.packages for other in self.uses))


class Finder:
    """Makes one `Definition` for each class or function, however it is reached."""

    def __init__(self) -> None:
        self.project = Project()
        self._known: dict[object, Definition] = {}

    def in_file(self, path: Path) -> list[Definition]:
        """Its own, and those that it imports from its neighbours."""
        source = self.project.source(path)
        homes = filter(None, map(source.definition, list(source.binders)))
        found = [
            self._written(home, node)
            for home, last in homes
            for node in home.own_definitions(last.name)
        ]
        return list(dict.fromkeys(found))

    def in_folder(self, folder: Path) -> list[Definition]:
        files = []
        for parent, folders, names in os.walk(folder):
            folders[:] = sorted(f for f in folders if f[0] != "." and f not in _NOT_THE_PRODUCT)
            files += [
                Path(parent, name) for name in sorted(names) if name.lower().endswith(SUFFIXES)
            ]
            if len(files) > MOST_FILES:
                raise InputError(f"{folder} holds over {MOST_FILES:,} files of code; name a part")
        found = []
        for file in files:
            with suppress(InputError):  # The project has noted it as unread.
                found += [] if file.name.startswith("test_") else self.in_file(file)
        return list(dict.fromkeys(found))

    def live(self, value: Any) -> list[Definition]:
        """A module's own definitions, a class, a function, or an instance's class."""
        if inspect.ismodule(value):
            own = [
                v for v in vars(value).values() if _is_code(v) and _package(v) == _package(value)
            ]
            return list(dict.fromkeys(map(self._loaded, own)))
        if _is_code(value):
            return [self._loaded(value)]
        definition = self._loaded(type(value))
        definition.instance = value
        return [definition]

    def _written(self, source: Source, node: Defined) -> Definition:
        if node not in self._known:
            names = sorted({n.id for n in ast.walk(node) if isinstance(n, ast.Name)})
            self._known[node] = Definition(
                name=node.name,
                label=f"{shortest(source.file)}:{node.name}",
                node=node,
                source=source,
                filename=str(source.file),
                project=self.project,
                load=lambda: source.load(node),
                packages=frozenset(filter(None, map(source.package_of, names))),
                find_uses=lambda: [self._written(*pair) for pair in _referenced(source, node)],
                is_class=isinstance(node, ast.ClassDef),
            )
        return self._known[node]

    def _loaded(self, value: Any) -> Definition:
        if value not in self._known:
            named = _named_by(value)
            own = [v for v in named if _is_code(v) and _package(v) == _package(value)]
            self._known[value] = Definition(
                name=value.__name__,
                label=f"{value.__module__}:{value.__name__}",
                node=_parsed(value),
                filename=_filename(value),
                project=self.project,
                load=lambda: value,
                packages=frozenset(map(_package, [value, *named])),
                find_uses=lambda: (
                    [] if _package(value) in _FRAMEWORKS else [*map(self._loaded, own)]
                ),
                is_class=inspect.isclass(value),
            )
        return self._known[value]


def _referenced(source: Source, node: Defined) -> Iterator[tuple[Source, Defined]]:
    for inner in ast.walk(node):
        found = None
        if isinstance(inner, ast.Name):
            found = source.definition(inner.id)
        elif (
            isinstance(inner, ast.arg)
            and inner.arg in READY_MADE
            and isinstance(node, ast.ClassDef)
        ):
            names = [
                n for n in source.binders if n.lower() in (inner.arg, f"transformer{inner.arg}")
            ]
            found = source.definition(min(names, key=len)) if names else None
        elif isinstance(inner, ast.Attribute) and isinstance(inner.value, ast.Name):
            itself = inner.value.id == source.file.parent.name
            module = source.imported_source(inner.value.id) or (source if itself else None)
            found = module.definition(inner.attr) if module else None
        if found:
            yield found


def _is_code(value: Any) -> bool:
    return inspect.isclass(value) or inspect.isroutine(value)


def _package(value: Any) -> str:
    home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
    return str(home).partition(".")[0]


def _named_by(value: Any) -> list[Any]:
    """The base classes of a live definition, and the globals that its code reads."""
    members = list(vars(value).values()) if inspect.isclass(value) else [value]
    found = list(getattr(value, "__mro__", ())[1:-1])
    for function in filter(inspect.isfunction, members):
        codes, names = [function.__code__], function.__globals__
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            found += [names[name] for name in code.co_names if name in names]
    return [v for v in found if _is_code(v) or inspect.ismodule(v)]


def _filename(value: Any) -> str:
    members = vars(value).values() if inspect.isclass(value) else [value]
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return next((f.__code__.co_filename for f in functions if inspect.isfunction(f)), "")


def _parsed(value: Any) -> Defined | None:
    """A class that was typed into a notebook has no source, but its methods have."""
    with suppress(OSError, TypeError, SyntaxError):
        lines, first = inspect.getsourcelines(value)
        node = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))).body[0], first - 1)
        return node if isinstance(node, Defined) else None
    if not inspect.isclass(value):
        return None
    methods = [_parsed(member) for member in vars(value).values() if inspect.isfunction(member)]
    shell = ast.parse(f"class {value.__name__}: pass").body[0]
    assert isinstance(shell, ast.ClassDef)
    shell.body += filter(None, methods)
    return shell
