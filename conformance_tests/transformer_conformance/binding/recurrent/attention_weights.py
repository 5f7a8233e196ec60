"""The roles that the matrices of Bahdanau's or Luong's attention may have."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from transformer_conformance.records.dtypes import Array

_MOST = 6
_MATRICES: dict[str, tuple[str, Callable[[Array, int], dict[str, Array]]]] = {
    "k": ("b_k", lambda w, d: {"w_k": w}),
    "q": ("b_q", lambda w, d: {"w_q": w}),
    "[q; k]": ("b_k", lambda w, d: {"w_q": w[:d], "w_k": w[d:]}),
    "[k; q]": ("b_k", lambda w, d: {"w_q": w[-d:], "w_k": w[:-d]}),
    "general": ("b_q", lambda w, d: {"w_k": w.T}),
    "[c; h]": ("b_c", lambda w, d: {"w_c": w}),
    "[h; c]": ("b_c", lambda w, d: {"w_c": np.roll(w, -d, 0)}),
    "p": ("b_p", lambda w, d: {"w_p": w}),
}
"""Each role's bias, and its parameters from a matrix that multiplies from the right."""
_VECTORS = ("v", "u")


@dataclass(frozen=True)
class Piece:
    name: str
    role: str
    transposed: bool = False


Arrangement = tuple[Piece, ...]


def arrangements(own: Mapping[str, Array]) -> Iterator[Arrangement]:
    options = []
    for name, x in own.items():
        if re.sub(r"bias$", "weight", name) in own.keys() - {name}:
            continue
        if x.squeeze().ndim == 2:
            ways = (True,) if name.endswith(".weight") else (False, True)
            options.append([Piece(name, role, way) for role in _MATRICES for way in ways])
        elif re.search(r"(\b|_)b(ias)?(\b|_)", name):
            options.append([Piece(name, bias) for bias in ("b_k", "b_v", "b_c")])
        else:
            options.append([Piece(name, role) for role in _VECTORS])
    for pieces in itertools.product(*options) if len(options) <= _MOST else ():
        if len({piece.role for piece in pieces}) == len(pieces):
            yield pieces


def arranged(pieces: Arrangement, own: Mapping[str, Array], d_model: int) -> dict[str, Array]:
    """Under the spec's names. Raises ValueError if two pieces claim one."""
    found: list[tuple[str, Array]] = []
    for piece in pieces:
        x, bias = own[piece.name], f"b_{piece.role}"
        if piece.role in _MATRICES:
            bias, split = _MATRICES[piece.role]
            x = x.reshape(x.shape[:2]) if piece.transposed else x.reshape(x.shape[-2:])
            found += split(x.T if piece.transposed else x, d_model).items()
        elif piece.role in _VECTORS:
            found.append((f"w_{piece.role}", x.reshape(-1, 1)))
        else:
            found.append((piece.role, x.ravel()))
        if (sibling := re.sub(r"weight$", "bias", piece.name)) in own.keys() - {piece.name}:
            found.append((bias, own[sibling]))
    if len(dict(found)) < len(found):
        raise ValueError("two parameters have one role")
    return dict(found)
