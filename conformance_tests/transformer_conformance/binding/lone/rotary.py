"""Rotary positions: code that turns an array, makes the table for that, or applies such a table."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter
from typing import Any

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.attempts import Binding, Failures
from transformer_conformance.binding.call import returned_arrays
from transformer_conformance.binding.entries import entry_for
from transformer_conformance.binding.hints import Fixed
from transformer_conformance.binding.lone.rotary_tables import FORMS, Table
from transformer_conformance.binding.lone.ways import (
    Named,
    Way,
    is_required,
    suggested,
    usual,
    ways,
)
from transformer_conformance.binding.pins import Pin
from transformer_conformance.binding.recipe import PROBE, Subject, Value
from transformer_conformance.harness.interface import with_signature
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.records.dtypes import DTYPES, FLOAT32, Array
from transformer_conformance.records.exceptions import Raised, Unverifiable

_NAMES: Named = [
    (r"(\w+ )?(base|theta)( \w+)?", [Fixed(10_000.0)]),
    (r"(\w+ )*(offset|start pos\w*|start|past (\w+ )?len\w*)", ["offset"]),
    (r"(\w+ )?(pos|positions?)( ids)?", ["positions", "positions of each sample"]),
    (r"(\w+ )?cos( \w+)?", ["cosines"]),
    (r"(\w+ )?sin( \w+)?", ["sines"]),
    (r"x?k|keys?( \w+)?", ["key"]),
    (r"x|x?q|quer\w+( \w+)?", ["x"]),
]
_TABLES = ("table", "cosines", "sines")
_LAYOUTS = ("batch, heads, length", "batch, length, heads", "batch, length", "length")
_BATCH, _HEADS, _LENGTH, _D_K = 2, 3, 7, 16
_LONGEST_PROBED, _LONGEST = 32, 4096
"""The second is above the last position of any check."""


@dataclass(frozen=True)
class _Use:
    """One way of calling, with what it is given beside the array."""

    way: Way
    layout: str
    source: "_Use | None" = None
    """The code that makes the table, if this applies one."""
    form: str = ""
    """That of its table, if it makes one."""
    longest: int = _LONGEST_PROBED

    def call(self, x: Any, offset: int) -> list[Any]:
        """`x` is (batch, heads, length, d_k). The module is cast as a model's would be."""
        library, (_, heads, length, d_k) = self.way.recipe.subject.library, x.shape
        inner, dtype = self._inward(x), library.dtype_name(x)
        positions = offset + np.arange(length)
        values = {"x": inner, "key": 1 * inner, "offset": offset, "length": offset + length}
        samples = np.tile(positions, (len(inner) if inner.ndim > 2 else 1, 1))
        values["positions"] = library.array(positions, FLOAT32)
        values["positions of each sample"] = library.array(samples, FLOAT32)
        if self.source:
            values |= self.source.tables(x, offset)
        heads = heads if "heads" in self.layout else 1
        config = replace(PROBE, heads=heads, d_model=heads * d_k, d_k=d_k, max_length=self.longest)
        built = self.way.build(config, **values)
        if library.name == "torch" and dtype in ("bfloat16", "float16"):
            # Unlike `to`, these leave a table of complex numbers alone.
            getattr(built.module, "half" if dtype == "float16" else dtype, bool)()
        with library.mode(
            built.module if hasattr(built.module, "train") else None, training=False, gradients=True
        ):
            result = built.call(self.way.roles, {})
        if not (arrays := list(returned_arrays(library, result))):
            raise Raised("returns no array")
        return arrays

    def tables(self, x: Any, offset: int) -> dict[str, Any]:
        """Its own result, cut to the positions of `x`."""
        length, arrays = x.shape[2], self.call(x[:, :1], offset)
        if not self._is_told_positions:
            axis = next(
                axis for axis, size in enumerate(arrays[0].shape) if size > 1 or length == 1
            )
            arrays = [y[(*[slice(None)] * axis, slice(offset, offset + length))] for y in arrays]
        ordered = arrays[::-1] if self.form == "sines and cosines" else arrays
        whole = arrays[0] if len(arrays) == 1 else tuple(arrays)
        return {"table": whole, "cosines": ordered[0], "sines": ordered[-1]}

    def table(self, x: Any, length: int) -> Table:
        library = self.way.recipe.subject.library
        blank = np.zeros((1, 1, max(length, 3), max(x.shape[-1], 2)))
        arrays = self.call(library.array(blank, DTYPES[library.dtype_name(x)]), 0)
        return Table.read(library, arrays, self.form, max(length, 3))

    def turn(self, x: Any, offset: int | None = 0) -> Any:
        """As the spec's `Rotary`."""
        library, offset = self.way.recipe.subject.library, offset or 0
        if self.form:
            return self.table(x, offset + x.shape[2]).turn(library, x, offset)
        if self.layout == "length" and x.shape[:2] != (1, 1):
            rows = [self.turn(row[None, None], offset) for sample in x for row in sample]
            return library.namespace.concatenate(rows).reshape(x.shape)
        turned = self.call(x, offset)[0]
        if turned.shape != self._inward(x).shape:
            raise Raised(f"returns {tuple(turned.shape)} for {tuple(self._inward(x).shape)}")
        is_swapped = self.layout == "batch, length, heads"
        return library.rearranged(turned, 1, 2) if is_swapped else turned.reshape(x.shape)

    @property
    def takes_offset(self) -> bool:
        return bool(self.form or self.source or self._is_told_positions)

    @property
    def _is_told_positions(self) -> bool:
        return any(map(self.way.takes, ("offset", "positions", "positions of each sample")))

    def _inward(self, x: Any) -> Any:
        if self.layout == "batch, length, heads":
            return self.way.recipe.subject.library.rearranged(x, 1, 2)
        lead = {"batch, length": (-1,), "length": ()}.get(self.layout, x.shape[:2])
        return x.reshape(*lead, *x.shape[2:])

    def __str__(self) -> str:
        if self.form:
            return f"{self.way}; gives {self.form}"
        table = (
            f"; with the table of {self.source.way.recipe.subject.definition.name}"
            if self.source
            else ""
        )
        return f"{self.way}; {self.layout}{table}"


def rotary_bindings(failures: Failures) -> Iterator[Binding]:
    subject = failures.subject
    if subject.library.name == "jax" or not _may_turn(subject):
        return
    for use in itertools.chain(_alone(failures), _with_a_table(failures)):
        source = use.source and replace(use.source, longest=_LONGEST)
        turn = replace(use, source=source, longest=_LONGEST).turn
        make = with_signature(partial(turn), ["x"], ["offset"] * use.takes_offset)
        # Scalings that divide by the width less two need more than one pair.
        entry = entry_for(use.way.recipe, "rotary", make, str(use), held={"d_k": [8, 16, 64]})
        # Of several tables in the file, one that makes it a true rotation is the one meant.
        yield Binding(entry, use.way.recipe, bool(use.source) and not _keeps_lengths(use))


def _may_turn(subject: Subject) -> bool:
    """A module with a learned matrix is something else, however it treats positions."""
    return not subject.definition.all_mentions & {"Linear", "Embedding", "Conv1d", "Conv2d"}


def _options(subject: Subject, with_table: bool, parameter: Parameter) -> Sequence[Value | None]:
    named, sizes = suggested(parameter.name, _NAMES), hints.size_roles(parameter.name, "rotary")
    if parameter.name == "dtype":
        return [Fixed(subject.library.namespace.float32)]
    if not with_table:
        named = [role for role in named if role not in _TABLES]
    if not is_required(parameter):
        if sizes == ("max_length",) and type(parameter.default) is int:
            return ["max_length" if parameter.default < _LONGEST / 2 else None]
        if named and isinstance(named[0], str):
            return [*named, None]
        is_width = "d_k" in sizes and type(parameter.default) is int and parameter.default > 3
        return sizes if is_width else usual(subject, parameter)
    sizes = ("length", "max_length") if sizes == ("max_length",) else sizes
    unknown = ["x", *["table"] * with_table, "positions", "d_k", "length"]
    return named or sizes or [*usual(subject, parameter), *unknown]


def _uses(failures: Failures, source: _Use | None) -> Iterator[_Use]:
    options = partial(_options, failures.subject, source is not None)
    blank = dict.fromkeys(("x", "key", "positions", "positions of each sample", *_TABLES))
    for way in ways(failures, options, blank | {"offset": 0, "length": _LENGTH}):
        # A table that is made once has to reach the last position.
        arguments = {
            n: "max_length" if r == "length" else r for n, r in way.recipe.arguments.items()
        }
        way = replace(way, recipe=replace(way.recipe, arguments=arguments))
        if source is None or any(map(way.takes, _TABLES)):
            for layout in _LAYOUTS if way.takes("x") else _LAYOUTS[:1]:
                yield _Use(way, layout, source)


def _alone(failures: Failures) -> Iterator[_Use]:
    library = failures.subject.library
    x = library.array(np.zeros((1, 1, _LENGTH, _D_K)), FLOAT32)
    for use in _uses(failures, None):
        if use.way.takes("x") and _passes(failures, use, _turns):
            yield use
        elif _passes(failures, use, lambda use: bool(use.call(x, 0))):
            forms = (replace(use, form=form) for form in FORMS)
            yield from (each for each in forms if _passes(failures, each, partial(_is_table, x)))


def _with_a_table(failures: Failures) -> Iterator[_Use]:
    """The table is the target's own, so that two layouts of pairs that disagree will show."""
    subject = failures.subject
    if subject.definition.is_class or not any(use.way.takes("x") for use in _uses(failures, None)):
        return
    for definition in subject.neighbours:
        other = replace(subject, definition=definition, pin=Pin())
        with suppress(Unverifiable):
            sources = (
                (use for use in _alone(Failures(other)) if use.form) if _may_turn(other) else ()
            )
            for source in itertools.islice(sources, 1):
                yield from (u for u in _uses(failures, source) if _passes(failures, u, _turns))


def _passes(failures: Failures, use: _Use, test: Callable[[_Use], bool]) -> bool:
    try:
        with target_code():
            return test(use)
    except Raised as error:
        failures.note(use.way, error)
        return False


def _is_table(x: Any, use: _Use) -> bool:
    """Frequencies start at 1, unlike other falling sequences such as ALiBi's slopes."""
    table = use.table(x, _LENGTH)
    starts_at_one = np.isclose(table.sines[1, 0], np.sin(1), 1e-3)
    return table.is_rotary(_D_K) and bool(
        starts_at_one or use.form not in ("angles", "frequencies")
    )


def _turns(use: _Use) -> bool:
    """It is linear, mixes each feature with one other, and does so by the position alone."""
    library = use.way.recipe.subject.library

    def run(x: Array) -> Array:
        return library.numpy(use.turn(library.array(x, FLOAT32)))

    row = np.random.default_rng(0).standard_normal(_D_K)
    turned = run(np.tile(row, (_BATCH, _HEADS, _LENGTH, 1)))
    if not np.allclose(turned, turned[0, 0], atol=1e-5) or not np.ptp(turned, axis=2).any():
        return False
    one_hot = np.repeat(np.eye(_D_K)[:, None, None], _LENGTH, axis=2)
    matrices = run(one_hot)[:, 0].swapaxes(0, 1)
    partners = np.count_nonzero(matrices[1], axis=1)
    is_linear = np.allclose(row @ matrices, turned[0, 0], atol=1e-4)
    is_learned = any(
        map(library.is_trainable, library.parameters(use.way.recipe.build(PROBE).module).values())
    )
    return bool(
        is_linear and partners.max() == 2 and np.ptp(matrices, axis=0).any() and not is_learned
    )


def _keeps_lengths(use: _Use) -> bool:
    library = use.way.recipe.subject.library
    x = library.array(np.tile(np.arange(float(_D_K)), (1, 1, _LENGTH, 1)), FLOAT32)
    lengths = np.linalg.norm(library.numpy(use.turn(x)), axis=-1)
    return bool(np.allclose(lengths, lengths.mean(), rtol=1e-3))
