"""The same program, with every name that its author chose replaced by one that says nothing."""

import ast

import torch

_KEPT = {"self", "cls", "forward", "_"}
_LIBRARIES = {"torch", "nn", "F", "math", "np"}


def anonymised(text):
    tree = ast.parse(text)
    nodes = list(ast.walk(tree))
    defined = {n.name for n in nodes if isinstance(n, ast.ClassDef | ast.FunctionDef)}
    chosen = defined | {n.arg for n in nodes if isinstance(n, ast.arg)}
    stored = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
    chosen |= {getattr(n, "id", None) or getattr(n, "attr", "_") for n in stored}
    names = {name: f"z{index}z" for index, name in enumerate(sorted(chosen - _KEPT))}
    names = {name: new for name, new in names.items() if not name.startswith("__")}
    of_torch = {*dir(torch.Tensor), *dir(torch.nn.Linear(1, 1)), *dir(torch.nn.Transformer)}
    of_torch |= {"encoder", "decoder", "embedding_dim", "append", "update"}
    # A configuration's fields are both names and attributes, so they have to change together.
    names = {name: new for name, new in names.items() if name not in of_torch}
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in defined:
            for keyword in node.keywords if not _of_a_library(node.func) else ():
                keyword.arg = names.get(keyword.arg, keyword.arg)
    for node in nodes:
        for field in ("id", "name", "arg", "attr"):
            is_theirs = isinstance(node, ast.keyword | ast.alias) or _of_a_library(node)
            if getattr(node, field, None) in names and not is_theirs:
                setattr(node, field, names[getattr(node, field)])
        if isinstance(node, ast.Constant) and node.value in names:
            node.value = names[node.value]
    return ast.unparse(tree)


def _of_a_library(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node).partition(".")[0] in _LIBRARIES
