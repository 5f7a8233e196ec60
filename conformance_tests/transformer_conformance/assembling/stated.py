"""The values that a model's author has written down for it. Reading them runs nothing."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.discovery.project import Source

_Pairs = Iterable[tuple[str, ast.expr]]


def literal_globals(definition: Definition) -> dict[str, Any]:
    return _literals(_globals(definition))


def computed_globals(definition: Definition) -> set[str]:
    """Those that are arithmetic on others, such as `head_size = n_embd // n_head`."""
    reaches_out = ast.Call | ast.Attribute | ast.Subscript
    return {
        name
        for name, value in _globals(definition)
        if any(isinstance(node, ast.Name) for node in ast.walk(value))
        and not any(isinstance(node, reaches_out) for node in ast.walk(value))
    }


def class_attributes(definition: Definition) -> dict[str, Any]:
    """The fields of a configuration, in its body or set on `self`."""
    return _literals(_assigned(definition.nodes))


def given_by_callers(definition: Definition, parameters: Sequence[str]) -> dict[str, Any]:
    """What the first call in its own file passes to it, as literals or as literal globals."""
    if not (source := definition.source) or not (calls := source.calls[definition.name]):
        return {}
    named = [(keyword.arg or "", keyword.value) for keyword in calls[0].keywords]
    pairs, known = (
        [*zip(parameters, calls[0].args, strict=False), *named],
        dict(_own_globals(source)),
    )
    return _literals((name, known.get(getattr(x, "id", ""), x)) for name, x in pairs)


def fields_read(definition: Definition, parameter: str) -> set[str]:
    """The attributes and the keys that its code reads from the argument of this name."""
    found = set()
    for node in definition.nodes:
        match node:
            case ast.Attribute(ast.Name(name), field) if name == parameter:
                found.add(field)
            case ast.Subscript(ast.Name(name), ast.Constant(str(field))) if name == parameter:
                found.add(field)
    return found


def dictionary_with(keys: set[str], definition: Definition) -> dict[str, Any]:
    """The first dictionary in its file that has most of these keys."""
    for node in definition.source.nodes if definition.source and keys else ():
        entries: dict[str, ast.expr] = {}
        match node:
            case ast.Dict(names, values):
                pairs = zip(names, values, strict=True)
                entries = {str(n.value): x for n, x in pairs if isinstance(n, ast.Constant)}
            case ast.Call(keywords=keywords):
                entries = {keyword.arg: keyword.value for keyword in keywords if keyword.arg}
        if 2 * len(keys & entries.keys()) > len(keys):
            return _literals(entries.items())
    return {}


def _globals(definition: Definition) -> Iterator[tuple[str, ast.expr]]:
    """In its parts' files and its own, and in those that they import a global from."""
    homes: list[Source | None] = []
    for part in (*reversed(definition.uses), definition):
        if source := part.source:
            homes += [*map(source.home_of, sorted(part.mentions)), *source.starred(), source]
    for home in filter(None, reversed(dict.fromkeys(reversed(homes)))):
        yield from _own_globals(home)


def _own_globals(source: Source) -> Iterator[tuple[str, ast.expr]]:
    for name, statements in source.binders.items():
        yield from (pair for pair in _assigned(statements[-1:]) if pair[0] == name)


def _assigned(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    for node in nodes:
        if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
            continue
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            pairs = [(target, node.value)]
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = [*zip(target.elts, node.value.elts, strict=False)]
            for own, value in pairs:
                match own:
                    case ast.Name(name) | ast.Attribute(ast.Name("self"), name):
                        yield name, value


def _literals(pairs: _Pairs) -> dict[str, Any]:
    found = {}
    for name, node in pairs:
        with suppress(ValueError, TypeError):
            if isinstance(value := ast.literal_eval(node), int | float | str | None):
                found[name] = value
    return found
