"""A script or a notebook as a list of top-level statements."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from transformer_spec import InputError

DEVICE = "__tspec_device__"
"""The global that stands in the statements for a hard-coded GPU."""
AS_MASK = "__tspec_as_mask__"
"""The global that stands for `as_mask`."""

_MAGIC = re.compile(r"^([ \t]*)(?:! *|%%?)[a-zA-Z](?:.*\\\n)*.*$", re.MULTILINE)
_COMPILERS = re.compile(r"\b(jit|njit|compile)\b")
_REMOVED_ALIASES = ("float", "int", "bool")


def as_mask(value: Any) -> Any:
    """PyTorch once took bytes for a mask, and now takes only booleans."""
    return value.bool() if str(getattr(value, "dtype", "")) == "torch.uint8" else value


def read_statements(path: Path) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = list(_cells(path) if path.suffix.lower() == ".ipynb" else _script(path))
    except (SyntaxError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot read {path}: {type(error).__name__}: {error}") from error
    return [ast.fix_missing_locations(_Portable().visit(statement)) for statement in statements]


def _script(path: Path) -> list[ast.stmt]:
    return _parse(decode_source(path.read_bytes()))


def _cells(path: Path) -> Iterator[ast.stmt]:
    for cell in json.loads(path.read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            with suppress(SyntaxError):  # A notebook goes on after a broken cell.
                yield from _parse("".join(cell["source"]))


def _parse(text: str) -> list[ast.stmt]:
    try:
        return ast.parse(text).body
    except SyntaxError:
        return ast.parse(_MAGIC.sub(r"\1pass", text)).body


class _Portable(ast.NodeTransformer):
    """Removes what ties code to its author's machine and changes none of its math."""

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
            d for d in node.decorator_list if not _COMPILERS.search(ast.unparse(d))
        ]
        node.args.defaults = [_on_device(default) for default in node.args.defaults]
        return self.generic_visit(node)


def _on_device(node: ast.expr) -> ast.expr:
    is_gpu = isinstance(node, ast.Constant) and re.fullmatch(r"cuda(:\d)?|mps", str(node.value))
    return ast.Name(DEVICE, ast.Load()) if is_gpu else node
