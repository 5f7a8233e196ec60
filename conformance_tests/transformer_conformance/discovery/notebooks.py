"""The code cells of a notebook, as IPython reads them."""

import ast
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat
from IPython.core.inputtransformer2 import TransformerManager

from transformer_conformance.harness.target_code import quiet

_IN_THE_KERNEL = ("time", "capture", "prun")
"""The magics whose code defines names in the notebook, as plain code does."""


class NotRun(Exception):
    """The kernel does not run this cell as Python. The message says why."""


def code_cells(path: Path) -> Iterator[tuple[int, str]]:
    """Each one's number among all cells, from 1, and its text."""
    stored = json.dumps(json.loads(path.read_bytes(), object_hook=_completed))
    try:
        with quiet():
            notebook = nbformat.convert(nbformat.reader.reads(stored), 4)  # type: ignore[no-untyped-call]
    except nbformat.ValidationError as error:
        raise ValueError(error.message) from error
    for number, cell in enumerate(notebook.cells, 1):
        if cell.cell_type == "code":
            yield number, cell.source


def _completed(record: dict[str, Any]) -> dict[str, Any]:
    """Tools that write notebooks leave out fields that nbformat needs and that hold no code."""
    if "cell_type" in record:
        return {"metadata": {}, **record, "outputs": []}
    if record.keys() & {"cells", "worksheets"}:
        return {"metadata": {}, "nbformat": 4, **record}
    return record


def cell_statements(text: str) -> list[ast.stmt]:
    """Raises `SyntaxError` or `NotRun`."""
    statements: list[ast.stmt] = []
    for statement in ast.parse(TransformerManager().transform_cell(text)).body:  # type: ignore[no-untyped-call]
        match statement:
            case ast.Expr(
                ast.Call(
                    ast.Attribute(attr="run_cell_magic" | "run_line_magic" as method),
                    [ast.Constant(str(magic)), *_, ast.Constant(str(code))],
                )
            ):
                if magic in _IN_THE_KERNEL and not code.startswith("-"):
                    statements += cell_statements(code)
                elif method == "run_cell_magic":
                    raise NotRun(f"%%{magic} defines nothing in the notebook")
            case _:
                statements.append(statement)
    return statements


def seems_to_define(text: str) -> bool:
    """For a cell that cannot be parsed."""
    return bool(re.search(r"(?m)^\s*(def|class)\s", text))
