"""Whether calling a definition could do more than compute, judged by the libraries that it uses.

The suite tries unknown definitions on arrays to see what they are. It must not thereby start the
script's training, download something or write a file.
"""

import ast
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec

from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.discovery.kernels import is_jitted
from transformer_conformance.discovery.project import Source
from transformer_conformance.discovery.statements import ENTRY_POINTS

_COMPUTING = {"torch", "numpy", "scipy", "jax", "flax", "keras", "einops", "opt_einsum", "einx"}
_COMPUTING |= {"jaxtyping", "beartype", "transformers", "typing_extensions", "packaging", "triton"}
_PLAIN = {"math", "cmath", "typing", "functools", "itertools", "collections", "dataclasses", "abc"}
_PLAIN |= {"copy", "enum", "numbers", "operator", "random", "warnings", "logging", "contextlib"}
_PLAIN |= {"inspect", "types", "re", "builtins", "__future__", ""}
_BUILT_IN = {"open", "input", "exec", "eval", "exit", "quit", "get_ipython", "__import__"}
_METHODS = (
    "save",
    "dump",
    "tofile",
    "to_csv",
    "write",
    "from_pretrained",
    "load_state_dict_from",
    "memmap",
    "open_memmap",
    "init_process_group",
    "export",
    "basicConfig",
    "FileHandler",
)
_TRAINING = {"backward", "fit", "hub", "load", "datasets"}


def first_effect(definition: Definition, is_replaced: Callable[[str], bool]) -> str:
    """What it uses that may reach outside, or nothing. A global that `is_replaced` is not read."""
    if not definition.node:
        return ""
    if not definition.source:
        parts = [definition, *definition.uses]
        packages = definition.all_packages - {definition.label.partition(":")[0].partition(".")[0]}
        nodes = (node for part in parts if part.node for node in _reached(part.node))
        return next(filter(None, [*map(_of_package, sorted(packages)), *map(_of_node, nodes)]), "")
    queue: list[tuple[Source, ast.stmt]] = [(definition.source, definition.node)]
    for source, statement in queue:
        if is_jitted(source, statement):
            continue
        for node in _reached(statement):
            if effect := _of_node(node):
                return effect
            if isinstance(node, ast.Import | ast.ImportFrom) and not source.is_local(node):
                package = node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
                if effect := _of_package((package or "").partition(".")[0]):
                    return effect
            for home, name in _globals_read(source, node):
                if home.definition(name) or not is_replaced(name):
                    queue += [pair for pair in home.statements_of(name) if pair not in queue]
    return ""


def _reached(statement: ast.stmt) -> Iterator[ast.AST]:
    """Of a class, the methods that building and calling it lead to. Annotations never run."""
    nodes: list[ast.AST] = [statement]
    methods: dict[str, ast.AST] = {}
    if isinstance(statement, ast.ClassDef):
        methods = {n.name: n for n in statement.body if isinstance(n, ast.FunctionDef)}
        starts = [name for name in methods if name.startswith("__") or name in ENTRY_POINTS]
        starts += methods.keys() & {"setup", "build", "encode", "decode"}
        nodes = [*statement.bases, *(n for n in statement.body if n not in methods.values())]
        nodes += [methods.pop(name) for name in starts]
    scopes: list[tuple[ast.AST, frozenset[str]]] = [(node, frozenset()) for node in nodes]
    for node, local in scopes:
        if isinstance(node, ast.Attribute) and node.attr in methods:
            scopes.append((methods.pop(node.attr), frozenset()))
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            local |= _local_names(node)
        if not (isinstance(node, ast.arg) or (isinstance(node, ast.Name) and node.id in local)):
            scopes += [(child, local) for child in ast.iter_child_nodes(node)]
            yield node


def _local_names(function: ast.AST) -> set[str]:
    nodes = list(ast.walk(function))
    assigned = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    shared = {name for n in nodes if isinstance(n, ast.Global) for name in n.names}
    return (assigned - shared) | {node.arg for node in nodes if isinstance(node, ast.arg)}


def _globals_read(source: Source, node: ast.AST) -> Iterator[tuple[Source, str]]:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield source, node.id
    elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        module = source.imported_source(node.value.id)
        yield from [(module, node.attr)] if module else []


def _of_node(node: ast.AST) -> str:
    if isinstance(node, ast.While):
        return "a while loop"
    if isinstance(node, ast.Name) and node.id in _BUILT_IN:
        return node.id
    if isinstance(node, ast.Attribute | ast.alias):
        name = node.attr if isinstance(node, ast.Attribute) else node.name
        if (name.startswith(_METHODS) and name != "save_for_backward") or name in _TRAINING:
            return name
    return ""


def _of_package(package: str) -> str:
    """One that is not installed does nothing."""
    if package in _COMPUTING or package in _PLAIN:
        return ""
    return package if package in sys.modules or find_spec(package) else ""
