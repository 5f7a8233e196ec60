"""What a top-level statement binds, and the least of it that has to run for one name."""

import ast
import copy
import re
from collections.abc import Iterator

Defined = ast.ClassDef | ast.FunctionDef

ENTRY_POINTS = ("forward", "__call__", "call")
"""The methods by which the libraries call a module."""

_CHANGING_METHODS = ("add_argument", "update", "append")
_LAYER_CLASSES = r"(Module|\bLayer|\bSequential|keras\.Model|PreTrainedModel)$|\b(nn|nnx|layers)\."
_BRANCHING = ast.If | ast.Try | ast.ExceptHandler | ast.Match | ast.match_case
_REPEATING = ast.For | ast.While | ast.With


def bound_by(node: ast.AST) -> Iterator[str]:
    """The globals that a statement binds, or changes in place."""
    match node:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            yield name
        case ast.alias(name=name, asname=alias) if name != "*":
            yield alias or name.partition(".")[0]
        case ast.Name(id=name, ctx=ast.Store()):
            yield name
        case ast.Attribute(value=ast.Name(id=name), ctx=ast.Store()):
            yield name
        case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
            yield name
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method))):
            if method in _CHANGING_METHODS:
                yield name
        case ast.comprehension() | ast.Lambda():
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from bound_by(child)


def definitions_in(node: ast.AST) -> Iterator[Defined]:
    """The statement itself, or those in its branches and its body."""
    if isinstance(node, Defined):
        yield node
    elif isinstance(node, _BRANCHING | _REPEATING):
        for child in ast.iter_child_nodes(node):
            yield from definitions_in(child)


def methods_of(node: Defined) -> list[ast.FunctionDef]:
    return [member for member in members_of(node) if isinstance(member, ast.FunctionDef)]


def members_of(node: Defined) -> list[Defined]:
    return [member for statement in node.body for member in definitions_in(statement)]


def is_module(node: ast.AST) -> bool:
    """It has a `forward`, or derives from one of the libraries' layers."""
    if not isinstance(node, ast.ClassDef):
        return False
    bases = [ast.unparse(base) for base in node.bases]
    has_forward = any(getattr(member, "name", "") == "forward" for member in node.body)
    return has_forward or any(re.search(_LAYER_CLASSES, base) for base in bases)


def star_imports(statement: ast.stmt) -> list[ast.ImportFrom]:
    imports = (node for node in ast.walk(statement) if isinstance(node, ast.ImportFrom))
    return [node for node in imports if node.names[0].name == "*"]


def only_for(name: str, statement: ast.stmt) -> ast.stmt:
    """Without whatever else it does, such as the training that an `if` also guards."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        own = copy.copy(statement)
        own.names = [alias for alias in statement.names if name in bound_by(alias)]
        return own
    if isinstance(statement, _BRANCHING):
        statement = copy.copy(statement)
        _narrow(name, statement)
    return statement


def _narrow(name: str, node: ast.AST) -> None:
    for part in ("handlers", "cases"):
        if hasattr(node, part):
            setattr(node, part, [copy.copy(branch) for branch in getattr(node, part)])
            for branch in getattr(node, part):
                _narrow(name, branch)
    for part in ("body", "orelse", "finalbody"):
        if not (statements := getattr(node, part, None)):
            continue
        kept: list[ast.stmt] = []
        for inner in statements:
            if isinstance(inner, _REPEATING):
                kept += [found for found in definitions_in(inner) if found.name == name]
            elif name in bound_by(inner):
                kept.append(only_for(name, inner))
            elif isinstance(node, ast.Try) and isinstance(inner, ast.Import | ast.ImportFrom):
                kept.append(inner)  # Whether it succeeds chooses the branch.
        setattr(node, part, kept or [ast.copy_location(ast.Pass(), statements[0])])
