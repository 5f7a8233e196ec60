"""From the order in which code uses its parameters, and their shapes, to the spec's parts."""

import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from transformer_conformance.binding.bench import is_gain
from transformer_conformance.discovery.kinds import words
from transformer_conformance.records.dtypes import Array
from transformer_spec import Config


class Mismatch(Exception):
    """The parameters do not form the spec's parts."""


@dataclass(frozen=True)
class Matrix:
    name: str
    axis: int | None
    """The one that is d_model long. None if both are."""
    size: int
    bias: str | None = None


@dataclass(frozen=True)
class Group:
    """`kind` is A, attention; F, feed-forward; N, a norm; T, tokens; P, positions; M, a matrix."""

    kind: str
    matrices: tuple[Matrix, ...] = ()
    gain: str | None = None
    bias: str | None = None
    has_output: bool = True
    """Whether the last matrix of attention is W^O."""

    @property
    def names(self) -> list[str]:
        own = [name for matrix in self.matrices for name in (matrix.name, matrix.bias)]
        return [name for name in (*own, self.gain, self.bias) if name]


def group(uses: Sequence[str], initial: Mapping[str, Array], config: Config) -> list[Group]:
    items = _items(uses, initial, config)
    if [item.kind for item in items] == ["M"] and items[0].matrices[0].axis is not None:
        return [Group("P", items[0].matrices)]  # A table alone, of a length of its own.
    groups: list[Group] = []
    for is_matrix, run in itertools.groupby(items, lambda item: item.kind == "M"):
        if is_matrix:
            groups += _sublayers([item.matrices[0] for item in run], config)
        else:
            groups += [item for item, _ in itertools.groupby(run)]
    return groups


def _items(uses: Sequence[str], initial: Mapping[str, Array], config: Config) -> list[Group]:
    """Each use of a matrix, with its bias, or of a norm."""
    vectors = {name for name in uses if _is_vector(initial[name], config)}
    partners = _partners(uses, vectors, initial)
    items = []
    for name in uses:
        if name in partners.values():
            continue
        if name in vectors:
            # One number alone is more likely a temperature than a norm.
            if initial[name].size not in (config.d_model, *[1] * (name in partners)):
                raise Mismatch(f"{name} is neither a bias nor a norm's gain")
            items.append(Group("N", gain=name, bias=partners.get(name)))
        else:
            items.append(_matrix(name, initial[name].shape, partners.get(name), config))
    return items


def _is_vector(values: Array, config: Config) -> bool:
    sizes = values.squeeze().shape
    return len(sizes) < 2 or sorted(sizes) == sorted((config.heads, config.d_k))


def _partners(
    uses: Sequence[str], vectors: set[str], initial: Mapping[str, Array]
) -> dict[str, str]:
    """The bias of each matrix and each gain: its only sibling, or else the next to be used."""

    def owner(name: str) -> str:
        return name.rpartition(".")[0]

    def gains(name: str) -> bool:
        named = re.search(r"\b(gain|gamma|weight|scale|alpha)$", words(name))
        return name in vectors and (is_gain(initial[name]) or bool(named))

    order = list(dict.fromkeys(uses))
    biases = [name for name in order if name in vectors and not gains(name)]
    partners = {}
    for bias in biases:
        siblings = [name for name in order if owner(name) == owner(bias) and name != bias]
        if len(siblings) == 1 and siblings[0] not in biases:
            partners[siblings[0]] = bias
    for bias in reversed([bias for bias in biases if bias not in partners.values()]):
        before = uses[: uses.index(bias)]
        free = [n for n in before if n not in biases and n not in partners]
        free = [n for n in free if initial[n].size % initial[bias].size == 0]
        if not free:
            raise Mismatch(f"{bias} is added to no matrix's product")
        partners[free[-1]] = bias
    return partners


def _matrix(name: str, shape: tuple[int, ...], bias: str | None, config: Config) -> Group:
    d, size = config.d_model, 1
    for length in shape:
        size *= length
    places = [axis for axis, length in enumerate(shape) if length == d]
    matrix = Matrix(name, places[0] if len(places) == 1 else None, size, bias)
    rows = size // d
    named = re.search(r"\b(pos\w*|wpe|pe)\b", ".".join(map(words, name.split(".")[-2:])))
    if places and rows == config.vocab_size:
        return Group("T", (matrix,))
    if places and not bias and (rows == config.max_length or (named and rows > config.max_length)):
        return Group("P", (matrix,))
    if not places and size != config.d_k**2:
        raise Mismatch(f"{name} has no axis of the model's width")
    return Group("M", (matrix,))


def _sublayers(run: list[Matrix], config: Config) -> list[Group]:
    """Matrices that are used one after the other. Code that loops over heads repeats them."""
    square = config.d_model**2
    if [matrix.size for matrix in run] == [square] * 4 or [m.size for m in run] == [
        *[config.d_k**2] * 3,
        square,
    ]:
        return [Group("A", tuple(run))]
    if [matrix.size for matrix in run] == [config.d_k**2] * 3:
        return [Group("A", tuple(run), has_output=False)]
    return _parse(list(dict.fromkeys(run)), config)


def _parse(run: list[Matrix], config: Config) -> list[Group]:
    """The first reading that accounts for all of them."""
    if not run:
        return []
    sizes, square = [matrix.size for matrix in run], config.d_model**2
    ends = [n for n in range(1, len(run)) if sum(sizes[:n]) == 3 * sizes[n] >= 3 * square]
    readings = [Group("A", tuple(run[: end + 1])) for end in reversed(ends)]
    if not ends and (end := _headless(sizes, square, config.heads)):
        readings.append(Group("A", tuple(run[:end]), has_output=False))
    if not ends and sizes[:2] == [sizes[0]] * 2:
        readings.append(Group("F", tuple(run[:2])))
    for reading in readings:
        with suppress(Mismatch):
            return [reading, *_parse(run[len(reading.matrices) :], config)]
    raise Mismatch(f"{run[0].name} belongs to no attention or feed-forward network")


def _headless(sizes: list[int], square: int, heads: int) -> int:
    """How many matrices project to q, k and v, where no W^O follows."""
    if sizes[:2] == [3 * square] * 2:
        return 0
    if heads == 1 and sizes == [sizes[0]] * 3:
        return 3
    return next((n for n in range(1, len(sizes) + 1) if sum(sizes[:n]) == 3 * square), 0)
