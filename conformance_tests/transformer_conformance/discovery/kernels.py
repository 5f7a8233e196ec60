"""Which definitions are kernels, or launch them."""

import ast
import inspect
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.discovery.project import Source

_TOOLS = WeakKeyDictionary[Definition, frozenset[str] | None]()


def is_jitted(source: Source | None, node: ast.AST | None) -> bool:
    """A function under one of Triton's decorators, which Python cannot call."""
    if not (source and isinstance(node, ast.FunctionDef)):
        return False
    decorators = (n for decorator in node.decorator_list for n in ast.walk(decorator))
    return any(isinstance(n, ast.Name) and source.package_of(n.id) == "triton" for n in decorators)


def is_autograd_function(definition: Definition) -> bool:
    node = definition.node
    if not isinstance(node, ast.ClassDef):
        return False
    bases = (ast.unparse(base).rpartition(".")[2] for base in node.bases)
    return "Function" in bases and "torch" in definition.packages


def part_of_a_kernel(definition: Definition, users: Sequence[Definition]) -> str:
    """Why it is never called alone, if so."""
    if is_jitted(definition.source, definition.node):
        return "it runs only where it is launched"
    whole = next(filter(is_autograd_function, users), None)
    return f"it is a part of {whole.name}" if whole and kernel_tools(definition) else ""


def kernel_tools(definition: Definition) -> frozenset[str] | None:
    """Which of triton and flex_attention a function or an `autograd.Function` reaches.

    None if it is no kernel: it reaches neither of them, and no `autograd.Function`.
    """
    if definition not in _TOOLS:
        _TOOLS[definition] = _find_tools(definition)
    return _TOOLS[definition]


def _find_tools(definition: Definition) -> frozenset[str] | None:
    parts = [definition]
    for part in parts:
        if not part.is_class or is_autograd_function(part):
            parts += [other for other in part.direct_uses if other not in parts]
    parts = [part for part in parts if not part.is_class or is_autograd_function(part)]
    tools = frozenset(tool for part in parts for tool in _own_tools(part))
    if "triton" in tools and not any(_is_a_launch(node) for part in parts for node in part.nodes):
        tools -= {"triton"}
    return tools if tools or any(map(is_autograd_function, parts)) else None


def _is_a_launch(node: ast.AST) -> bool:
    """`kernel[grid](...)`, or a grid that is passed by name."""
    if isinstance(node, ast.keyword):
        return node.arg == "grid"
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript)


def _own_tools(definition: Definition) -> set[str]:
    """Those that it names, or that the globals which it reads are made from."""
    words, packages = set(definition.mentions), set(definition.packages)
    if source := definition.source:
        read = {node.id for node in definition.nodes if isinstance(node, ast.Name)}
        for name in read:
            for statement in () if source.definition(name) else source.binders.get(name, ()):
                nodes = ast.walk(statement)
                words |= {getattr(n, f, "") for n in nodes for f in ("id", "attr", "name")}
    elif definition.node:
        value = definition.load()
        names = getattr(inspect.unwrap(getattr(value, "forward", value)), "__globals__", {})
        packages |= {type(names[n]).__module__.partition(".")[0] for n in words & names.keys()}
    return ({"triton"} & packages) | ({"flex_attention"} & words)
