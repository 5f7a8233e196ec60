"""A script or a notebook as a list of top-level statements."""

import ast
import re
import warnings
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from transformer_spec import InputError

DEVICE = "__tspec_device__"
"""The global that stands in the statements for a hard-coded GPU."""
AS_MASK = "__tspec_as_mask__"
"""The global that stands for `as_mask`."""

_DEEPEST = 120
"""Python's own tools for syntax trees recurse, and overflow the stack a little beyond this."""
_COMPILERS = re.compile(r"\b(jit|njit|compile)\b")
_REMOVED_ALIASES = ("float", "int", "bool")


def as_mask(value: Any) -> Any:
    """PyTorch once took bytes for a mask, and now takes only booleans."""
    return value.bool() if str(getattr(value, "dtype", "")) == "torch.uint8" else value


@dataclass(frozen=True)
class Unread:
    """A file, or a piece of one, whose code could not be taken in."""

    place: str
    kind: str
    reason: str
    may_define: bool = True
    """Whether a class or a function may be in it."""


@dataclass
class Reading:
    """A notebook's lines are numbered through all of its cells, so that no two are alike."""

    path: Path
    statements: list[ast.stmt] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)
    cells: dict[int, int] = field(default_factory=dict)
    """Each cell's number, by its first line."""
    _of_triton: set[str] = field(default_factory=lambda: {"triton"})

    def place(self, line: int) -> str:
        if not self.cells:
            return f"{shortest(self.path)}:{line}"
        first = max(start for start in self.cells if start <= line)
        return f"{shortest(self.path)}, cell {self.cells[first]}"

    def add(self, statement: ast.stmt) -> None:
        if _depth(statement) <= _DEEPEST:
            self._of_triton |= _imported_from_triton(statement)
            portable = _Portable(self._of_triton).visit(_as_function(statement))
            self.statements.append(ast.fix_missing_locations(portable))
            return
        defines = any(isinstance(n, ast.ClassDef | ast.FunctionDef) for n in ast.walk(statement))
        reason = f"it is nested more than {_DEEPEST} deep"
        self.unread.append(Unread(self.place(statement.lineno), "statement", reason, defines))


def read(path: Path) -> Reading:
    reading = Reading(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            if path.suffix.lower() == ".ipynb":
                _add_cells(reading)
            else:
                for statement in ast.parse(decode_source(path.read_bytes())).body:
                    reading.add(statement)
    except (RecursionError, MemoryError) as error:
        raise InputError(f"cannot read {shortest(path)}: it is nested too deeply") from error
    except (SyntaxError, ValueError, KeyError, TypeError, AttributeError, OSError) as error:
        raise InputError(
            f"cannot read {shortest(path)}: {type(error).__name__}: {error}"
        ) from error
    return reading


def shortest(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _add_cells(reading: Reading) -> None:
    from transformer_conformance.discovery import notebooks  # IPython is slow to import.

    first = 1
    for number, text in notebooks.code_cells(reading.path):
        reading.cells[first] = number
        try:
            for statement in notebooks.cell_statements(text):
                reading.add(ast.increment_lineno(statement, first - 1))
        except (SyntaxError, notebooks.NotRun) as error:
            reason = (
                f"it is not valid IPython: {error}" if isinstance(error, SyntaxError) else error
            )
            defines = notebooks.seems_to_define(text)
            reading.unread.append(Unread(reading.place(first), "cell", str(reason), defines))
        first += len(text.splitlines()) + 1


def _depth(statement: ast.stmt) -> int:
    level, depth = list[ast.AST]([statement]), 0
    while level:
        level, depth = [child for node in level for child in ast.iter_child_nodes(node)], depth + 1
    return depth


def _as_function(statement: ast.stmt) -> ast.stmt:
    """`name = lambda …` defines a function too."""
    match statement:
        case ast.Assign([ast.Name(name)], ast.Lambda(arguments, body)):
            function = ast.FunctionDef(name, arguments, [ast.Return(body)], [], None)
            return ast.copy_location(function, statement)
    return statement


def _imported_from_triton(statement: ast.stmt) -> set[str]:
    nodes = () if isinstance(statement, ast.ClassDef | ast.FunctionDef) else ast.walk(statement)
    imports = [n for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
    return {
        alias.asname or alias.name
        for node in imports
        for alias in node.names
        if (getattr(node, "module", None) or alias.name).partition(".")[0] == "triton"
    }


class _Portable(ast.NodeTransformer):
    """Removes what ties code to its author's machine and changes none of its math."""

    def __init__(self, of_triton: set[str]) -> None:
        """Triton's decorators stay, since its kernels are no Python without them."""
        self._of_triton = of_triton

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        function = node.func
        if isinstance(function, ast.Attribute) and function.attr == "cuda":
            function.attr, node.args, node.keywords = "to", [ast.Name(DEVICE, ast.Load())], []
        if getattr(function, "attr", "").startswith("masked_") and node.args:
            node.args[0] = ast.Call(ast.Name(AS_MASK, ast.Load()), node.args[:1], [])
        node.args = [_on_device(argument) for argument in node.args]
        for keyword in node.keywords:
            keyword.value = _on_device(keyword.value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr in _REMOVED_ALIASES and getattr(node.value, "id", "") in ("np", "numpy"):
            return ast.Name(node.attr, ast.Load())
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = [
            d
            for d in node.decorator_list
            if not _COMPILERS.search(text := ast.unparse(d))
            or re.split(r"\W", text)[0] in self._of_triton
        ]
        node.args.defaults = [_on_device(default) for default in node.args.defaults]
        return self.generic_visit(node)


def _on_device(node: ast.expr) -> ast.expr:
    is_gpu = isinstance(node, ast.Constant) and re.fullmatch(r"cuda(:\d)?|mps", str(node.value))
    return ast.Name(DEVICE, ast.Load()) if is_gpu else node
