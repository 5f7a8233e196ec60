"""Mechanical mutants of `specimens/paper.py`."""

import ast
import copy

from plants import PAPER

_SWAPPED = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.Pow: ast.Mult,
    ast.FloorDiv: ast.Div,
    ast.Mod: ast.FloorDiv,
    ast.BitAnd: ast.BitOr,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.GtE: ast.Lt,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
}
_EXCHANGED = {"sin": "cos", "cos": "sin", "tril": "triu", "mean": "sum", "sum": "mean"}
_EXCHANGED |= {"relu": "tanh", "amax": "amin", "any": "all", "min": "max", "sqrt": "exp"}


def _changes(node):
    """What one slip can turn a node into."""

    def but(**fields):
        return type(node)(**{**vars(node), **fields})

    match node:
        case ast.BinOp(op=op, left=left, right=right):
            yield from [but(op=_SWAPPED[type(op)]())] if type(op) in _SWAPPED else []
            yield from [left, right] if isinstance(op, ast.Add | ast.Mult) else [left]
        case ast.Compare(ops=[op]):
            yield but(ops=[_SWAPPED[type(op)]()])
        case ast.UnaryOp(operand=ast.Constant(value=int(axis))):
            yield ast.Constant(-axis - 1)
        case ast.UnaryOp(operand=operand):
            yield operand
        case ast.Constant(value=bool(flag)):
            yield ast.Constant(not flag)
        case ast.Constant(value=int(number)):
            yield ast.Constant(number + 1)
        case ast.Constant(value=float(number)):
            yield ast.Constant(number * 1.1)
        case ast.Attribute(attr=name) if name in _EXCHANGED:
            yield but(attr=_EXCHANGED[name])
        case ast.Name(id=name) if name in _EXCHANGED:
            yield but(id=_EXCHANGED[name])
        case ast.Call(func=ast.Attribute(value=ast.Name(id="self")), args=[first, *rest]):
            yield first
            if len(rest) > 1:
                yield but(args=[first, *rest[:-1]])
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            if any(getattr(inner, "id", "") == name for inner in ast.walk(value)):
                yield ast.Pass()  # Dropping any other assignment only leaves a name undefined.


def mutants():
    """The definition that was changed, how, and the whole text."""
    tree, seen = ast.parse(PAPER), {ast.unparse(ast.parse(PAPER))}
    for place, definition in enumerate(tree.body):
        for index, node in enumerate(ast.walk(definition) if hasattr(definition, "name") else ()):
            for change in _changes(node):
                other = copy.deepcopy(tree)
                old = list(ast.walk(other.body[place]))[index]

                class Replace(ast.NodeTransformer):
                    def visit(self, node, old=old, change=change):
                        return change if node is old else self.generic_visit(node)

                if (text := ast.unparse(Replace().visit(other))) not in seen:
                    seen.add(text)
                    how = f"line {node.lineno}: {ast.unparse(node)} -> {ast.unparse(change)}"
                    yield definition.name, how, text
