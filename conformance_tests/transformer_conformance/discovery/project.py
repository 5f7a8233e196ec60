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
from types import CodeType, ModuleType
from typing import Any, Protocol

from transformer_conformance.discovery.missing import Missing
from transformer_conformance.discovery.reading import (
    AS_MASK,
    DEVICE,
    Reading,
    Unread,
    as_mask,
    read,
    shortest,
)
from transformer_conformance.discovery.statements import (
    Defined,
    bound_by,
    definitions_in,
    only_for,
    star_imports,
)
from transformer_spec import InputError

_NEVER_LOCAL = {*sys.stdlib_module_names, "torch", "numpy", "jax", "flax", "keras", "triton"}
_LEVELS_UP = 4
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
        self.unread: dict[str, Unread] = {}
        """What could not be read of the files that were asked for, by its place."""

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
            try:
                self._sources[path] = source = Source(self, path)
            except InputError as error:
                place = str(shortest(path))
                self.unread[place] = Unread(place, "file", str(error).replace(place, "it", 1))
                raise
            self.unread |= {piece.place: piece for piece in source.reading.unread}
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
        self.stars: list[ast.ImportFrom] = []
        self._pending: set[str] = set()
        self._numbers: dict[str, float] = {}
        """Kept out of the module, since a component of another kind may replace them."""
        self._neighbours: dict[Path, Source | None] = {}
        self.reading = read(self.file) if os.path.lexists(self.file) else Reading(self.file)
        for statement in self.reading.statements:
            self._index(statement)

        self.module = ModuleType(f"tspec_target_{next(_serial)}")
        fallback = _OnDemand({n: v for n, v in vars(builtins).items() if n not in self.binders})
        fallback.lookup, fallback["__import__"] = self.lookup, self._import
        fallback[AS_MASK] = as_mask
        vars(self.module).update(
            __builtins__=fallback, __file__=str(self.file), __getattr__=self._attribute
        )
        sys.modules[self.module.__name__] = self.module  # Dataclasses look for it there.

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return [node for statement in self.reading.statements for node in ast.walk(statement)]

    @cached_property
    def calls(self) -> dict[str, list[ast.Call]]:
        """By the name of what is called."""
        found = defaultdict(list)
        for node in self.nodes:
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                found[node.func.id].append(node)
        return found

    def definition(self, name: str, seen: tuple[Source, ...] = ()) -> tuple[Source, Defined] | None:
        """The class or function of the project that `name` means here. Runs nothing."""
        if self in seen:
            return None
        if own := self.own_definitions(name):
            return self, own[-1]
        statements = self.binders.get(name) or self.stars
        imports = [n for s in statements for n in ast.walk(s) if isinstance(n, ast.ImportFrom)]
        for statement in reversed(imports):
            source = self._find(statement.module or "", statement.level)
            original = statement.names[0].name.replace("*", name)
            if source and (found := source.definition(original, (*seen, self))):
                return found
        return None

    def own_definitions(self, name: str) -> list[Defined]:
        """All that may be in force at the end: each branch of an `if` or a `try` may have one."""
        found = (node for statement in self._in_force(name) for node in definitions_in(statement))
        return list(found)

    def load(self, node: Defined) -> Any:
        """One under a condition is loaded whether or not the condition holds on this machine."""
        if node in self.binders[node.name] and len(self.own_definitions(node.name)) == 1:
            return self.lookup(node.name)
        names = dict(vars(self.module))
        exec(self._compiled(node), names)
        return names[node.name]

    def statements_of(self, name: str) -> list[tuple[Source, ast.stmt]]:
        """Those that reading this global would run, here and in the modules that it comes from."""
        found, homes = list[tuple[Source, ast.stmt]](), [(self, name)]
        for home, own in homes:
            statements = home._in_force(own) or home.stars
            found += [(home, s) for s in home._in_force(own)]
            for node in (n for s in statements for n in ast.walk(s)):
                if isinstance(node, ast.ImportFrom):
                    other = home._find(node.module or "", node.level)
                    original = node.names[0].name.replace("*", own)
                    if other and (other, original) not in homes:
                        homes.append((other, original))
        return found

    def is_local(self, statement: ast.Import | ast.ImportFrom) -> bool:
        if isinstance(statement, ast.Import):
            return bool(self._find(statement.names[0].name, 0))
        return bool(statement.level or self._find(statement.module or "", 0))

    def _in_force(self, name: str) -> list[ast.stmt]:
        statements = self.binders.get(name, [])
        last = max((i for i, s in enumerate(statements) if isinstance(s, Defined)), default=0)
        return statements[last:]

    def _compiled(self, statement: ast.stmt) -> CodeType:
        flags = __future__.annotations.compiler_flag
        code: CodeType = compile(ast.Module([statement], []), self.file, "exec", flags)
        return code

    def imported_source(self, name: str) -> Source | None:
        """The project's module that `name` means here."""
        for statement in self.binders.get(name, ()):
            if isinstance(statement, ast.Import):
                return self._find(statement.names[0].name, 0)
            if isinstance(statement, ast.ImportFrom):
                dotted = ".".join(filter(None, [statement.module, statement.names[0].name]))
                return self._find(dotted, statement.level)
        return None

    def starred(self) -> list[Source | None]:
        """The project's modules that it imports everything from."""
        return [self._find(star.module or "", star.level) for star in self.stars]

    def home_of(self, name: str) -> Source | None:
        """The project's module that `name` is imported from."""
        imports = (s for s in self.binders.get(name, ()) if isinstance(s, ast.ImportFrom))
        return next(
            (self._find(s.module or "", s.level) for s in imports), self.imported_source(name)
        )

    def package_of(self, name: str) -> str:
        """The top-level package that `name` is imported from, or nothing."""
        for node in (n for statement in self.binders.get(name, ()) for n in ast.walk(statement)):
            if not isinstance(node, ast.Import | ast.ImportFrom) or name not in bound_by(node):
                continue
            if isinstance(node, ast.Import):
                return node.names[0].name.partition(".")[0]
            if not node.level:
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
        value = self._numbers[name] if name in self._numbers else self._define(name)
        if values and values.reads > reads:
            values.derived[self, name] = value
        elif type(value) in (int, float):
            self._numbers[name] = value
        else:
            vars(self.module)[name] = value
        return value

    def _is_setting(self, name: str) -> bool:
        """A plain value, as opposed to a function or a module that happens to bear such a name."""
        imported = self.package_of(name) and not self._find(self.package_of(name), 0)
        is_submodule = self.path.is_dir() and self._at(self.path / name)
        return not (imported or is_submodule or self.definition(name) or self.imported_source(name))

    def _define(self, name: str) -> Any:
        if name in self._pending:
            raise KeyError(name)
        self._pending.add(name)
        try:
            return self._run(name) if name in self.binders else self._inherit(name)
        finally:
            self._pending.discard(name)

    def _run(self, name: str) -> Any:
        names, failure = vars(self.module), f"{name} is not defined"
        for statement in self._in_force(name):
            others = set(bound_by(statement)) - {name} - names.keys()
            try:
                exec(self._compiled(statement), names)
            except ModuleNotFoundError as error:
                failure = f"it needs {error.name}, which is not installed"
            except (Exception, SystemExit) as error:
                failure = f"{name} cannot be loaded: {type(error).__name__}: {error}"
            for other in others:
                names.pop(other, None)
        return names.pop(name) if name in names else Missing(failure)

    def _inherit(self, name: str) -> Any:
        """From a star import, or as a package's own module."""
        for star in reversed(self.stars):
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
        if stem not in self._neighbours:
            self._neighbours[stem] = self._look_at(stem)
        return self._neighbours[stem]

    def _look_at(self, stem: Path) -> Source | None:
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
        if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
            branches = [statement.body, statement.orelse]
        elif isinstance(statement, ast.For | ast.While | ast.With):
            branches = [[*definitions_in(statement)]]
        else:
            self.stars += star_imports(statement)
            for name in dict.fromkeys(bound_by(statement)):
                self.binders[name].append(only_for(name, statement))
            return
        for inner in itertools.chain(*branches):
            self._index(inner)


class _OnDemand(dict[str, Any]):
    lookup: Callable[[str], Any]

    def __missing__(self, name: str) -> Any:
        return self.lookup(name)
