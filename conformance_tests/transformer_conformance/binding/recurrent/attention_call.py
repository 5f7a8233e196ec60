"""The ways in which a recurrent decoder calls its attention, for one query at a time."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.call import returned_arrays
from transformer_conformance.binding.mask_forms import LENGTHS, MaskForm
from transformer_conformance.binding.recipe import Built, Subject, Value, describe
from transformer_conformance.records.dtypes import DTYPES, Array
from transformer_conformance.records.exceptions import Unverifiable

QUERY = r"(?!.*\b(enc|src|source)).*\b(q|quer\w+|hidden|dec\w*|state|tgt|target|h ?t|output)\b.*"
_MEMORY = r".*\b(keys?|values?|memory|enc\w*|context)\b.*"
_PROJECTED = r"proj\w* keys?|keys? proj\w*"
_STEP = r"t|(time ?)?step|(target )?pos(ition)?"
_KEY_LAYER = r".*\b(keys?|k|enc\w*|memory|u ?a)\b.*"
_PREPARES = r"(compute|init|set|precompute) (proj\w* )?keys?"
_SETS_MASK = r"(set|apply) mask"

_QUERIES = ("batch, width", "batch, 1, width", "1, batch, width")
_MEMORIES = ("batch, keys, width", "keys, batch, width")
_ALONE = (
    *((query, "keys, width") for query in ("width", "batch, width")),
    *itertools.product(_QUERIES, _MEMORIES),
)
_BLANKS = [
    *(
        MaskForm(encoding, shape)
        for encoding in ("true attends", "true hides")
        for shape in ("batch, 1, keys", "batch, keys", "keys, batch")
    ),
    MaskForm(LENGTHS, "batch"),
]


class Unlike(Unverifiable):
    """Its arguments or its parameters are those of some other attention."""


@dataclass(frozen=True)
class AttentionCall:
    roles: Mapping[str, Value]
    query: str
    memory: str
    one_by_one: bool
    mask: MaskForm | None
    mask_optional: bool
    output: int = 0
    gives: str = "the context"
    """Or the weights, or the weights transposed."""

    def results(
        self, built: Built, query: Any, memory: Any, real: Array | None, step: int
    ) -> list[Any]:
        """Every array that one call returns. `query` is (batch, width)."""
        library = built.library
        arrays = {"query": _arranged(query, self.query), "step": step, "mask": None}
        arrays["key"] = _arranged(memory, self.memory)
        if self.memory.startswith("keys, batch"):
            arrays["key"] = library.rearranged(memory, 0, 1)
        if self.mask and not (real is None and self.mask_optional):
            real = np.ones(memory.shape[:2], bool) if real is None else real
            dtype = DTYPES[library.dtype_name(memory)]
            arrays["mask"] = library.array(self.mask.encode(real[:, None], 1), dtype)
        if "projected" in self.roles.values():
            layer = member(built, _KEY_LAYER)
            arrays["projected"] = layer and layer(arrays["key"])
        for pattern, role in ((_PREPARES, "key"), (_SETS_MASK, "mask")):
            if method := member(built, pattern):
                method(arrays[role])
        given = {n: arrays[r] for n, r in self.roles.items() if isinstance(r, str) and r in arrays}
        return list(returned_arrays(library, built.call(self.roles, given)))

    def run(self, built: Built, query: Any, memory: Any, real: Array | None, step: int = 0) -> Any:
        """With the arrays and the result of the spec's protocol."""
        join = built.library.namespace.concatenate

        def one(rows: slice, t: int) -> Any:
            own, mask = memory[rows], None if real is None else real[rows]
            found = self.results(built, query[rows, t], own, mask, step + t)[self.output]
            batch, keys = own.shape[:2]
            if self.gives == "the context":
                return found.reshape(batch, 1, -1)
            weights = found.reshape(keys, batch).T if "transposed" in self.gives else found
            return weights.reshape(batch, 1, keys) @ own

        samples = [slice(n, n + 1) for n in range(len(query))] if self.one_by_one else [slice(None)]
        return join([join([one(rows, t) for t in range(query.shape[1])], 1) for rows in samples])

    def __str__(self) -> str:
        parts = [f"({describe(self.roles)})", f"query ({self.query})", f"key ({self.memory})"]
        parts += ["a batch of one"] * self.one_by_one + [f"mask: {self.mask}"] * bool(self.mask)
        return "; ".join([*parts, f"returns {self.gives}"])


def member(built: Built, pattern: str) -> Any:
    """The module's method or part that has such a name."""
    names = (name for name in dir(built.module) if name[0] != "_" and hints.matches(pattern, name))
    return next(filter(callable, (getattr(built.module, name) for name in names)), None)


def takes_mask(built: Built, roles: Mapping[str, Value]) -> bool:
    return "mask" in roles.values() or bool(member(built, _SETS_MASK))


def attention_calls(subject: Subject, built: Built, one_by_one: bool) -> Iterator[AttentionCall]:
    known: dict[str, Value] = {}
    arrays = []
    named = (_PROJECTED, "projected"), (hints.MASK, "mask"), (_STEP, "step")
    for parameter in built.parameters():
        name = parameter.name
        hinted = next((role for pattern, role in named if hints.matches(pattern, name)), None)
        if role := subject.pinned.get(name, hinted):
            known[name] = role
        elif parameter.default is parameter.empty or (
            parameter.default is None and hints.matches(f"{QUERY}|{_MEMORY}", name)
        ):
            arrays.append(name)
    if not 2 <= len(arrays) + sum(role in ("query", "key") for role in known.values()) <= 3:
        raise Unlike("it does not take a query and a memory; write an adapter")
    queries = sorted(arrays, key=lambda name: not hints.matches(QUERY, name))
    masks = [None, *_BLANKS] if takes_mask(built, known) else [None]
    for query in [""] if "query" in known.values() else queries:
        roles = known | {name: "query" if name == query else "key" for name in arrays}
        roles = {p.name: roles[p.name] for p in built.parameters() if p.name in roles}
        for shapes in _ALONE if one_by_one else itertools.product(_QUERIES, _MEMORIES):
            yield from (AttentionCall(roles, *shapes, one_by_one, mask, not mask) for mask in masks)


def _arranged(x: Any, axes: str) -> Any:
    if "batch" not in axes:
        return x[0]
    return x[None] if axes.startswith("1") else x[:, None] if ", 1," in axes else x
