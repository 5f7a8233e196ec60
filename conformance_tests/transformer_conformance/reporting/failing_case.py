"""What a page shows of a failing case: its arrays as text, and its errors as a small grid."""

import numpy as np

from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array

_ROWS, _COLUMNS, _PRINTED = 32, 64, 120


def inputs_of(case: Case | None) -> str:
    if case is None:
        return ""
    values = {**case.arguments, **case.keywords, **case.weights}
    with np.printoptions(threshold=_PRINTED, precision=7):
        return "\n".join(f"{name} = {value!r}" for name, value in values.items())


def grid_of(errors: Array | None) -> tuple[tuple[float, ...], ...]:
    """A cell of a large array shows the worst of the elements that it stands for."""
    if errors is None:
        return ()
    grid = np.atleast_2d(errors).reshape(-1, np.atleast_1d(errors).shape[-1])
    for axis, most in enumerate((_ROWS, _COLUMNS)):
        starts = np.arange(0, grid.shape[axis], -(-grid.shape[axis] // most))
        grid = np.maximum.reduceat(grid, starts, axis)
    return tuple(map(tuple, grid.tolist()))
