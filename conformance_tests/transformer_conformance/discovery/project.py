"""Modules that run a top-level statement only when something reads the name that it binds.

A global that a module's dictionary lacks is looked up in its `__builtins__`, which here is a
dictionary that defines it on demand. So the statements that train, download or parse arguments
never run, and a global that names a size can take the size of the case at hand.
"""

from __future__ import annotations
import __future__

import ast
import builtins
import itertools
import os
import shutil
import sys
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from transformer_conformance.discovery.missing import Missing
from transformer_conformance.discovery.reading import AS_MASK, DEVICE, as_mask, read_statements
from transformer_spec import InputError

Defined = ast.ClassDef | ast.FunctionDef

_NEVER_LOCAL = {*sys.stdlib_module_names, "torch", "numpy", "jax", "flax", "keras"}
_LEVELS_UP = 4
_CHANGING_METHODS = ("add_argument", "update", "append")
_serial = itertools.count()


class Globals(Protocol):
    """The values that replace a script's own settings."""

    device: str
    reads: int
    """How often a value has been taken."""
    derived: dict[Any, Any]
    """The globals that were computed from these values."""

    def replaces(self, name: str) -> bool: ...

    def replacement(self, name: str, own: Callable[[], Any]) -> Any: ...


class Project:
    """The files that a target can import."""

    def __init__(self) -> None:
        self.globals: Globals | None = None
        self._sources: dict[Path, Source] = {}

    @cached_property
    def _scratch(self) -> str:
        folder = tempfile.mkdtemp(prefix="tspec-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def source(self, path: Path) -> Source:
        path = path.resolve()
        if path.name == "__init__.py":
            path = path.parent
        if path not in self._sources:
            self._sources[path] = Source(self, path)
        return self._sources[path]

    @contextmanager
    def using(self, values: Globals) -> Iterator[None]:
        """The code runs in a scratch folder, and what it prints is dropped."""
        before, self.globals = self.globals, values
        try:
            with (
                chdir(self._scratch),
                Path(os.devnull).open("w", encoding="utf-8", errors="replace") as nowhere,
                redirect_stdout(nowhere),
            ):
                yield
        finally:
            self.globals = before


class Source:
    """A file, or a folder as a package."""

    def __init__(self, project: Project, path: Path) -> None:
        self.project, self.path = project, path
        self.file = path / "__init__.py" if path.is_dir() else path
        self.binders: dict[str, list[ast.stmt]] = defaultdict(list)
        self._stars: list[ast.ImportFrom] = []
        self._pending: set[str] = set()
        for statement in read_statements(self.file) if self.file.exists() else ():
            self._index(statement)

        self.module = ModuleType(f"tspec_target_{next(_serial)}")
        fallback = _OnDemand({n: v for n, v in vars(builtins).items() if n not in self.binders})
        fallback.lookup, fallback["__import__"] = self.lookup, self._import
        fallback[AS_MASK] = as_mask
        vars(self.module).update(
            __builtins__=fallback, __file__=str(self.file), __getattr__=self._attribute
        )
        sys.modules[self.module.__name__] = self.module  # Dataclasses look for it there.

    def definition(self, name: str, seen: tuple[Source, ...] = ()) -> tuple[Source, Defined] | None:
        """The class or function of the project that `name` means here. Runs nothing."""
        if self in seen:
            return None
        statements = self.binders.get(name, [])
        if own := [s for s in statements if isinstance(s, Defined)]:
            return self, own[-1]
        for statement in reversed(statements or self._stars):
            if isinstance(statement, ast.ImportFrom):
                source = self._find(statement.module or "", statement.level)
                original = statement.names[0].name.replace("*", name)
                if source and (found := source.definition(original, (*seen, self))):
                    return found
        return None

    def imported_source(self, name: str) -> Source | None:
        """The project's module that `name` means here."""
        for statement in self.binders.get(name, ()):
            if isinstance(statement, ast.Import):
                return self._find(statement.names[0].name, 0)
            if isinstance(statement, ast.ImportFrom):
                dotted = ".".join(filter(None, [statement.module, statement.names[0].name]))
                return self._find(dotted, statement.level)
        return None

    def home_of(self, name: str) -> Source | None:
        """The project's module that `name` is imported from."""
        imports = (s for s in self.binders.get(name, ()) if isinstance(s, ast.ImportFrom))
        return next(
            (self._find(s.module or "", s.level) for s in imports), self.imported_source(name)
        )

    def package_of(self, name: str) -> str:
        """The top-level package that `name` is imported from, or nothing."""
        for node in (n for statement in self.binders.get(name, ()) for n in ast.walk(statement)):
            if isinstance(node, ast.Import):
                return node.names[0].name.partition(".")[0]
            if isinstance(node, ast.ImportFrom) and not node.level:
                return (node.module or "").partition(".")[0]
        return ""

    def lookup(self, name: str) -> Any:
        """Raises KeyError if the module has no such global."""
        values = self.project.globals
        if name in vars(self.module):
            return vars(self.module)[name]
        if name == DEVICE:
            return values.device if values else "cpu"
        if values and values.replaces(name) and self._is_setting(name):
            return values.replacement(name, lambda: self._define(name))
        if values and (self, name) in values.derived:
            values.reads += 1
            return values.derived[self, name]
        reads = values.reads if values else 0
        value = self._define(name)
        if values and values.reads > reads:
            values.derived[self, name] = value
        else:
            vars(self.module)[name] = value
        return value

    def _is_setting(self, name: str) -> bool:
        """A plain value, as opposed to a function or a module that happens to bear such a name."""
        imported = self.package_of(name) and not self._find(self.package_of(name), 0)
        return not (imported or self.definition(name) or self.imported_source(name))

    def _define(self, name: str) -> Any:
        if name in self._pending:
            raise KeyError(name)
        self._pending.add(name)
        try:
            return self._run(name) if name in self.binders else self._inherit(name)
        finally:
            self._pending.discard(name)

    def _run(self, name: str) -> Any:
        statements, names = self.binders[name], vars(self.module)
        last = max((i for i, s in enumerate(statements) if isinstance(s, Defined)), default=0)
        failure = f"{name} is not defined"
        for statement in statements[last:]:
            code = compile(
                ast.Module([statement], []), self.file, "exec", __future__.annotations.compiler_flag
            )
            others = set(_bound_by(statement)) - {name} - names.keys()
            try:
                exec(code, names)
            except ModuleNotFoundError as error:
                failure = f"it needs {error.name}, which is not installed"
            except (Exception, SystemExit) as error:
                failure = f"{name} cannot be loaded: {type(error).__name__}: {error}"
            for other in others:
                names.pop(other, None)
        return names.pop(name) if name in names else Missing(failure)

    def _inherit(self, name: str) -> Any:
        """From a star import, or as a package's own module."""
        for star in reversed(self._stars):
            try:
                return getattr(self._import(star.module or "", None, None, ["*"], star.level), name)
            except (ImportError, AttributeError):
                continue
        if self.path.is_dir() and (child := self._at(self.path / name)):
            return child.module
        raise KeyError(name)

    def _attribute(self, name: str) -> Any:
        try:
            if not name.startswith("__"):
                return self.lookup(name)
        except KeyError:
            pass
        raise AttributeError(f"{self.file.name} has no {name}")

    def _import(
        self, name: str, _: Any = None, __: Any = None, wanted: Any = (), level: int = 0
    ) -> Any:
        if source := self._find(name, level):
            top = source.path.parents[name.count(".") - 1] if "." in name else source.path
            return (source if wanted else self.project.source(top)).module
        if level:
            raise ModuleNotFoundError(name=name)
        return builtins.__import__(name, None, None, wanted)

    def _find(self, dotted: str, level: int) -> Source | None:
        parts = [part for part in dotted.split(".") if part]
        if level:
            roots = list(self.file.parents)[level - 1 : level]
        else:
            roots = [] if parts[0] in _NEVER_LOCAL else list(self.file.parents)[:_LEVELS_UP]
        return next(filter(None, (self._at(root.joinpath(*parts)) for root in roots)), None)

    def _at(self, stem: Path) -> Source | None:
        file = stem.with_name(f"{stem.name}.py")
        try:
            if file.is_file() and not (stem / "__init__.py").is_file():
                return self.project.source(file)
            return (
                self.project.source(stem) if any(stem.glob("*.py")) or self._holds(stem) else None
            )
        except InputError:
            return None

    def _holds(self, folder: Path) -> bool:
        return folder in self.file.parents or any(folder.glob("*/*.py"))

    def _index(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
            self._stars.append(statement)
        elif isinstance(statement, ast.Import | ast.ImportFrom) and len(statement.names) > 1:
            for alias in statement.names:
                self._index(type(statement)(**{**vars(statement), "names": [alias]}))
        elif isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
            for inner in statement.body:
                self._index(inner)
        elif not isinstance(statement, ast.For | ast.While | ast.With):
            for name in dict.fromkeys(_bound_by(statement)):
                self.binders[name].append(statement)


class _OnDemand(dict[str, Any]):
    lookup: Callable[[str], Any]

    def __missing__(self, name: str) -> Any:
        return self.lookup(name)


def _bound_by(node: ast.AST) -> Iterator[str]:
    """The globals that a statement binds, or changes in place."""
    match node:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
            yield name
        case ast.alias(name=name, asname=alias):
            yield alias or name.partition(".")[0]
        case ast.Name(id=name, ctx=ast.Store()):
            yield name
        case ast.Attribute(value=ast.Name(id=name), ctx=ast.Store()):
            yield name
        case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
            yield name
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method))):
            yield from [name] * (method in _CHANGING_METHODS)
        case ast.comprehension() | ast.Lambda():
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _bound_by(child)
