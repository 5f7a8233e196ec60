"""A mixture of experts: its router, and experts that are modules or slices of stacked arrays."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from transformer_conformance.binding.attempts import Attempt, Binding, Failures, attempts
from transformer_conformance.binding.bench import Bench
from transformer_conformance.binding.entries import entry_for, refusals, tentative
from transformer_conformance.binding.grouping import Mismatch
from transformer_conformance.binding.modern import up_is_linear
from transformer_conformance.binding.pointwise import of_one_array
from transformer_conformance.binding.recipe import PROBE, Built
from transformer_conformance.discovery.kinds import says
from transformer_conformance.harness.interface import CONFIG_FIELDS, with_signature
from transformer_conformance.records.dtypes import DTYPES, Array
from transformer_spec import Block

_MOST_TRIED = 4
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_ROLES: Mapping[tuple[float, ...], Sequence[str]] = {
    (1, 1, 1): ("g", "u", "d"),
    (2, 1): ("gu", "d"),
    (1, 1): ("1", "2"),
}
"""Those of a network's matrices, by their relative sizes in order of use."""


@dataclass(frozen=True)
class _Piece:
    """Where a parameter of the code goes among the spec's."""

    own: str
    prefix: str
    kind: str
    """`w_`, `b_`, or nothing if `roles` is the whole name."""
    roles: Sequence[str]
    """Two of them if it is fused."""
    transposed: bool = False
    index: int | None = None
    """Its slice, if the experts are stacked."""


@dataclass(frozen=True)
class _Arrangement:
    pieces: Sequence[_Piece]
    swapped: bool = False
    """Whether W_u comes before W_g."""
    interleaved: bool = False

    def named(self, own: Mapping[str, Array]) -> dict[str, Array]:
        """Views of the code's arrays."""
        found = {}
        for piece in self.pieces:
            x = own[piece.own] if piece.index is None else own[piece.own][piece.index]
            x, count = x.T if piece.transposed else x, len(piece.roles)
            parts = np.split(x, count, -1)
            parts = [x[..., i::count] for i in range(count)] if self.interleaved else parts
            for role, part in zip(piece.roles, parts, strict=True):
                role = {"g": "u", "u": "g"}.get(role, role) if self.swapped else role
                found[f"{piece.prefix}{piece.kind}{role}"] = part
        return found


def experts_bindings(failures: Failures) -> Iterator[Binding]:
    definition = failures.subject.definition
    if definition.is_class and says(r"top ?k|sort|max$|partition", definition.all_mentions):
        found = attempts(failures, lambda _: "states", adapt=_load)
        for attempt, bench in itertools.islice(found, _MOST_TRIED):
            with suppress(Mismatch):
                yield _binding(attempt, bench)


def _load(built: Built) -> None:
    """Experts are often left empty and in half precision, for a checkpoint to fill."""
    library = built.library
    own = {name: library.numpy(p) for name, p in library.parameters(built.module).items()}
    noise = np.random.default_rng(0).standard_normal
    filled = {name: noise(x.shape) for name, x in own.items() if np.isnan(x).any()}
    library.load(built.module, filled, DTYPES[library.dtypes[0]])


def _binding(attempt: Attempt, bench: Bench) -> Binding:
    pieces = _pieces(bench, list(dict.fromkeys(bench.uses(attempt.call))))
    options = [_Arrangement(pieces, s, i) for i in (False, True) for s in (False, True)]
    arrangement = next((a for a in options if up_is_linear(attempt, bench, a.named)), options[0])

    def make(**values: Any) -> Block[Any]:
        with refusals():
            built = attempt.build(replace(PROBE, **values))

        def named() -> dict[str, Array]:
            own = built.library.parameters(built.module)
            return arrangement.named({name: built.library.numpy(p) for name, p in own.items()})

        return Block(built.module, of_one_array(attempt.call)(built), named)

    # These have to be declared, or are no part of the spec.
    other = says(r"groups?\b|jitter|nois[ey]", attempt.subject.definition.all_mentions)
    entry = entry_for(
        attempt.recipe,
        "mixture_of_experts",
        with_signature(make, sorted((attempt.recipe.taken & CONFIG_FIELDS) | {"d_model"})),
        str(attempt.call).replace("=query", ""),
        conventions={"weights": f"router={pieces[0].own}"},
        tentative=tentative(attempt, beyond=other),
    )
    return Binding(entry, attempt.recipe)


def _pieces(bench: Bench, used: Sequence[str]) -> list[_Piece]:
    """The router comes first. Raises `Mismatch` unless every parameter has a place."""
    shapes, width = {n: x.shape for n, x in bench.weights.items()}, bench.config.d_model
    members = _members(shapes, used)
    count = len(members)
    rest = [name for name in used if not any(name in own for own in members)]
    routers = [name for name in rest if sorted(shapes[name]) == sorted((count, width))]
    if len(routers) != 1:
        raise Mismatch("it has no router")
    pieces = [_Piece(routers[0], "", "w_", "r", shapes[routers[0]][0] == count)]
    for name in (name for name in shapes if shapes[name] == (count,)):
        is_the_routers = name == re.sub(r"weight$|kernel$", "bias", routers[0])
        pieces.append(_Piece(name, "", "", ["b_r" if is_the_routers else "choice_bias"]))
    for name in (name for name in rest if sorted(shapes[name]) == [1, width]):
        pieces.append(_Piece(name, "", "w_", "s", shapes[name][0] == 1))
    if shared := [name for name in rest if all(name != piece.own for piece in pieces)]:
        pieces += _network(shared, shapes, width, "shared.", None)
    for number, own in enumerate(members):
        index = number if own == members[0] == members[1] else None
        pieces += _network(own, shapes, width, f"experts.{number}.", index)
    if shapes.keys() != {piece.own for piece in pieces}:
        raise Mismatch("it has other parameters too")
    return pieces


def _members(shapes: Mapping[str, tuple[int, ...]], used: Sequence[str]) -> list[list[str]]:
    """Each expert's parameters in order of use. One that was never chosen is like the others."""
    if stacked := [name for name in used if len(shapes[name]) == 3]:
        count = shapes[stacked[0]][0]
        own = used[used.index(stacked[0]) :]
        return [[n for n in own if shapes[n][0] == count and len(shapes[n]) > 1]] * count
    places = list(dict.fromkeys(_NUMBER.sub("{}", name, count=1) for name in used))
    # The layers of a Sequential have numbers too, but are not all of one shape.
    places = [p for p in places if "{}" in p and shapes.get(p.format(0)) == shapes.get(p.format(1))]
    numbers = itertools.takewhile(lambda n: all(p.format(n) in shapes for p in places), range(999))
    if not places or len(members := [[p.format(n) for p in places] for n in numbers]) < 2:
        raise Mismatch("it has no experts")
    return members


def _network(
    own: Sequence[str],
    shapes: Mapping[str, tuple[int, ...]],
    width: int,
    prefix: str,
    index: int | None,
) -> Iterator[_Piece]:
    """A bias belongs to the matrix that was used just before it."""
    inner = {name: shapes[name][index is not None :] for name in own}
    matrices = [name for name in own if len(inner[name]) == 2]
    sizes = [np.prod(inner[name]) for name in matrices]
    roles = _ROLES.get(tuple(size / sizes[-1] for size in sizes))
    if not roles or own[0] != matrices[0] or not all(width in inner[name] for name in matrices):
        raise Mismatch(f"{prefix} is no feed-forward network")
    for name in own:
        place = sum(matrix in own[: own.index(name) + 1] for matrix in matrices) - 1
        if name in matrices:
            transposed = inner[name][name == matrices[-1]] != width
            if inner[name] == (width, width):
                if index is not None:
                    raise Mismatch(f"{name} is square, and could be either way round")
                transposed = name.endswith("weight")
            yield _Piece(name, prefix, "w_", roles[place], transposed, index)
        else:
            yield _Piece(name, prefix, "b_", roles[place], index=index)
