"""Which columns of attention's matrices are the queries, keys and values of which head.

Attention has symmetries: mixing a head's query columns, and undoing that in its key columns,
changes nothing. They hold only under the right arrangement, and under most faults too.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.arrangement import ORDERS, Arrangement
from transformer_conformance.binding.bench import LENGTH, Bench
from transformer_conformance.binding.call import Call
from transformer_conformance.binding.grouping import Group, Matrix
from transformer_conformance.records.dtypes import Array


def turned(matrix: Matrix, values: Mapping[str, Array], transposed: bool, reads: bool) -> Array:
    """As the spec has it. `reads` says that d_model is its input's width, not its output's."""
    x = values[matrix.name]
    if matrix.axis is None:
        # Of (d, d), a convolution's (d, d, 1), one head's (d, 1, d), and a stacked (n, d, d).
        width = max(x.shape[-2:])
        squares = x.reshape(-1, width, width)
        return np.hstack(list(squares.mT if transposed else squares))
    x = np.moveaxis(x, matrix.axis, 0).reshape(x.shape[matrix.axis], -1)
    return x if reads else x.T


def attention_weights(
    group: Group, values: Mapping[str, Array], how: Arrangement, heads: int
) -> dict[str, Array]:
    inputs = group.matrices[: len(group.matrices) - group.has_output]
    matrices = [turned(matrix, values, how.transposed[0], reads=True) for matrix in inputs]
    biases = [
        values[matrix.bias].ravel() if matrix.bias else np.full(x.shape[1], np.nan)
        for matrix, x in zip(inputs, matrices, strict=True)
    ]
    joined, bias = np.concatenate(matrices, axis=1), np.concatenate(biases)
    if len(bias) % (3 * heads):
        heads = 1  # All heads share one small projection, which GEN-7 reports.
    blocks = list(np.arange(len(bias)).reshape(3, -1))
    fused = [place for place in range(3) if place != how.apart]
    axes, sizes = how.order.split(), {"role": len(fused), "head": heads, "feature": -1}
    mixed = np.concatenate([blocks[place] for place in fused]).reshape([sizes[a] for a in axes])
    mixed = mixed.transpose([axes.index(axis) for axis in sizes]).reshape(len(fused), -1)
    columns = [dict(zip(fused, mixed, strict=True)).get(place, blocks[place]) for place in range(3)]
    found = {}
    for role, own in zip(how.roles, columns, strict=True):
        found[f"w_{role}"] = joined[:, own]
        if not np.isnan(bias[own]).any():
            found[f"b_{role}"] = bias[own]
    if group.has_output:
        output = group.matrices[-1]
        w_o = turned(output, values, how.transposed[1], reads=False)
        rows = np.arange(len(w_o))
        found["w_o"] = w_o[rows if how.heads_first else rows.reshape(-1, heads).T.ravel()]
        found |= {"b_o": values[output.bias].ravel()} if output.bias else {}
    return found


def arrange(
    bench: Bench, call: Call, group: Group, pinned: Mapping[str, str], like: Arrangement | None
) -> tuple[Arrangement, bool]:
    """The arrangement, and whether it is certain. `like` is that of the same code elsewhere."""
    named = _named(group, pinned)
    probe = _Symmetries(bench, call, group)
    candidates = list(_for_inputs(group, named, like, bench.library.name == "torch"))
    scoring = None
    for how in probe.distinct(candidates):
        if probe.holds(how, "qk"):
            scoring = scoring or how
            if found := next((h for h in _for_output(group, how) if probe.holds(h, "qkv")), None):
                return _tell_keys(probe, found, named, like)
    # A fault has broken a symmetry. On one position, reshaping mixes up nothing.
    alone = (how for how in probe.distinct(candidates) if probe.holds(how, "v", length=1))
    guess = _tell_keys(probe, scoring, named, like)[0] if scoring else next(alone, candidates[0])
    return guess, guess.roles == named and "heads" in bench.built.recipe.taken


def _tell_keys(
    probe: "_Symmetries", found: Arrangement, named: str | None, like: Arrangement | None
) -> tuple[Arrangement, bool]:
    """The symmetries cannot tell queries from keys."""
    if found.roles == named or found == like:
        return found, True
    swapped = replace(found, roles=found.roles.translate(str.maketrans("qk", "kq")))
    for forced in (False, True):
        keys = [how for how in (found, swapped) if probe.keys_can_shift(how, forced)]
        if len(keys) == 1:
            return keys[0], True
    return found, False


def _named(group: Group, pinned: Mapping[str, str]) -> str | None:
    """The order of the roles, if the names give one to each input matrix."""
    roles = []
    for matrix in group.matrices[: len(group.matrices) - group.has_output]:
        parts = matrix.name.split(".")[::-1]
        found = [pinned.get(part) or hints.projection_role(part) for part in parts[:3]]
        roles.append(next(filter(None, found), "?"))
    order = "".join(dict.fromkeys(roles))
    return order if sorted(order) == sorted("qkv") else None


def _for_inputs(
    group: Group, named: str | None, like: Arrangement | None, torch: bool
) -> Iterator[Arrangement]:
    """The likeliest first."""
    yield from filter(None, [like])
    ends = [group.matrices[0], group.matrices[-1]]
    usual = [torch and matrix.name.endswith("weight") for matrix in ends]
    turns = [usual[0], not usual[0]][: 1 + any(m.axis is None for m in group.matrices[:-1])]
    roles = dict.fromkeys([named or "qkv", *map("".join, itertools.permutations("qkv"))])
    first, second = (hints.projection_role(m.name) for m in (group.matrices * 2)[:2])
    by_head = len(group.matrices) > 4 and first != second
    orders = sorted(ORDERS, key=lambda order: by_head and order != "head role feature")
    blocks = [*((order, None) for order in orders), *(("head role feature", at) for at in (0, 2))]
    for turn, (order, apart), role in itertools.product(turns, blocks, roles):
        yield Arrangement(role, order, apart, True, (turn, usual[1]))


def _for_output(group: Group, how: Arrangement) -> Iterator[Arrangement]:
    inputs, usual = how.transposed
    for heads_first in (how.heads_first, not how.heads_first):
        for turn in (usual, not usual)[: 1 + (group.matrices[-1].axis is None)]:
            yield replace(how, heads_first=heads_first, transposed=(inputs, turn))


class _Symmetries:
    def __init__(self, bench: Bench, call: Call, group: Group) -> None:
        self._bench, self._call, self._group = bench, call, group
        self._before: dict[int, Array | None] = {}
        self._heads = bench.config.heads
        own = {name: bench.weights[name] for name in group.names}
        self._flat = np.concatenate([x.ravel() for x in own.values()])
        starts = np.cumsum([0, *(x.size for x in own.values())])
        self._places = {
            name: start + np.arange(x.size, dtype=float).reshape(x.shape)
            for (name, x), start in zip(own.items(), starts, strict=False)
        }

    def distinct(self, candidates: Sequence[Arrangement]) -> Iterator[Arrangement]:
        """Without those that only exchange the queries and keys of an earlier one."""
        seen = set()
        for how in candidates:
            where = self._where(how)
            key = (
                frozenset(where[name].tobytes() for name in ("w_q", "w_k")),
                where["w_v"].tobytes(),
            )
            if key not in seen:
                seen.add(key)
                yield how

    def holds(self, how: Arrangement, roles: str, length: int = LENGTH) -> bool:
        """Whether the symmetries of these roles hold. With all three, heads change places too."""
        weights, heads, rng = self._read(how), self._heads, self._bench.rng
        width = weights["w_q"].shape[1] // heads
        if len(weights["w_q"]) != self._bench.config.d_model:
            return False
        mixes = [
            np.linalg.qr(rng.standard_normal((heads, width, width)))[0]
            * rng.uniform(0.7, 1.4, (heads, 1, width))
            for _ in range(2)
        ]
        factors = {"q": mixes[0], "k": np.linalg.inv(mixes[0]).mT} if "q" in roles else {}
        order = np.arange(heads)
        if "w_o" in weights and "v" in roles:
            factors |= {"v": mixes[1], "o": np.linalg.inv(mixes[1]).mT}
            order = np.roll(order, roles == "qkv")
        changed = {}
        for name, x in weights.items():
            if name != "b_o" and name[-1] in factors:
                columns = (x.T if name == "w_o" else x).reshape(-1, heads, width)
                mixed = np.einsum("nhi,hij->nhj", columns, factors[name[-1]])[:, order]
                changed[name] = (
                    mixed.reshape(x.T.shape).T if name == "w_o" else mixed.reshape(x.shape)
                )
        return bool(changed) and self._unnoticed(how, changed, {}, length)

    def keys_can_shift(self, how: Arrangement, forced: bool) -> bool:
        """Adding one vector to all keys changes nothing, where adding it to the queries does."""
        weights = self._read(how)
        if "b_k" in weights:
            return self._unnoticed(how, {"b_k": weights["b_k"] + 1}, {})
        shifted = weights["w_k"] + (np.arange(len(weights["w_k"])) == 0)[:, None]
        # With gains of 0 there, every norm gives feature 0 one value at all positions.
        others = {n: x for n, x in self._bench.weights.items() if n not in self._places}
        gains = {
            name: x * (np.arange(x.size) > 0).reshape(x.shape)
            for name, x in others.items()
            if forced and x.size == self._bench.config.d_model and x.mean() > 0.6
        }
        return self._unnoticed(how, {"w_k": shifted}, gains)

    def _read(self, how: Arrangement) -> dict[str, Array]:
        return {name: self._flat[places] for name, places in self._where(how).items()}

    def _where(self, how: Arrangement) -> dict[str, Array]:
        places = attention_weights(self._group, self._places, how, self._heads)
        return {name: x.astype(int) for name, x in places.items()}

    def _unnoticed(
        self,
        how: Arrangement,
        changed: Mapping[str, Array],
        others: Mapping[str, Array],
        length: int = LENGTH,
    ) -> bool:
        flat, where = self._flat.copy(), self._where(how)
        for name, x in changed.items():
            flat[where[name]] = x
        if others or length not in self._before:
            self._before[length] = self._output(self._flat, others, length)
        before, after = self._before[length], self._output(flat, others, length)
        if others:
            del self._before[length]
        if before is None or after is None:
            return False
        return bool(np.abs(after - before).max() <= 2e-4 * np.abs(before).max())

    def _output(self, flat: Array, others: Mapping[str, Array], length: int) -> Array | None:
        bench = self._bench
        inputs = {r: x[:, :length] for r, x in bench.arrays.items() if bench.cross or r == "query"}
        own = {name: flat[places.astype(int)] for name, places in self._places.items()}
        with bench.loaded({**others, **own}):
            return bench.run(self._call, inputs)
