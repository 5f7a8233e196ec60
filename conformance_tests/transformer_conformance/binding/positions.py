"""The components that are made from a length alone: the table of positions and the causal mask."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.attempts import (
    Attempt,
    Binding,
    Failures,
    NoComponent,
    best,
    builds,
)
from transformer_conformance.binding.bench import BATCH, FIRST_WORD, LENGTH, Bench
from transformer_conformance.binding.call import Call, returned_arrays
from transformer_conformance.binding.entries import as_block, entry_for
from transformer_conformance.binding.layouts import BATCH_FIRST, SEQUENCE_FIRST, UNBATCHED, Layout
from transformer_conformance.binding.mask_forms import ADDED
from transformer_conformance.binding.pointwise import WITHIN_A_MODEL, of_one_array
from transformer_conformance.binding.recipe import (
    PROBE,
    Built,
    Subject,
    Value,
    assignments,
    describe,
)
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.records.dtypes import DTYPES, FLOAT32, Array
from transformer_conformance.records.exceptions import Raised, Uninformative

_INPUTS = ("states", "ids", "positions", "length")


@dataclass(frozen=True)
class Way:
    """How a length reaches the code: as a number, or as the shape or contents of an array."""

    roles: Mapping[str, Value]
    layout: Layout

    def run(self, built: Built, x: Any) -> Any:
        library, (batch, length, _) = built.library, x.shape
        if "states" in self.roles.values() and self.layout.swap:
            x = library.rearranged(x, 0, 1)
        positions = np.tile(np.arange(length), (batch, 1))
        integers = {"ids": 0 * positions + FIRST_WORD, "positions": positions}
        arrays = {
            r: library.array(v.T if self.layout.swap else v, FLOAT32) for r, v in integers.items()
        }
        values = {
            r: v[0] if self.layout.unbatched else v for r, v in {**arrays, "states": x}.items()
        }
        values |= {"length": length, "one": batch}
        given = {
            name: values[role]
            for name, role in self.roles.items()
            if isinstance(role, str) and role in values
        }
        result = built.call(self.roles, given)
        return next(returned_arrays(library, result), result)

    def __str__(self) -> str:
        takes_array = set(_INPUTS[:3]) & set(map(str, self.roles.values()))
        return f"({describe(self.roles)})" + (f"; {self.layout.name}" if takes_array else "")


def _ways(subject: Subject, built: Built) -> Iterator[Way]:
    own = built.parameters()
    inputs: dict[str, Any] = {}
    for place, parameter in enumerate(own):
        hinted = hints.size_roles(parameter.name, subject.kind)
        required = parameter.default is parameter.empty
        if parameter.name in subject.pinned:
            continue
        if hinted[:1] in (("max_length",), ("length",)) and (required or not inputs):
            inputs[parameter.name] = ["length", "positions"][: 1 + ("pos" in parameter.name)]
        elif (
            required
            and (not subject.options(parameter) or (not place and subject.definition.is_class))
        ) or (
            required
            and hints.matches(r".*(put|puts|emb|embeddings?|tgt|trg|seq)|x", parameter.name)
            and not place
        ):
            inputs[parameter.name] = list(_INPUTS)
    settings = [parameter for parameter in own if parameter.name not in inputs]
    for chosen in itertools.islice(itertools.product(*inputs.values()), 16):
        for values, _ in itertools.islice(assignments(subject, settings), 4):
            roles = {**dict(zip(inputs, chosen, strict=True)), **values}
            layouts = (
                [BATCH_FIRST, SEQUENCE_FIRST, UNBATCHED]
                if set(chosen) - {"length"}
                else [BATCH_FIRST]
            )
            for layout in layouts:
                if subject.pin.layout in (None, layout.name):
                    yield Way({p.name: roles[p.name] for p in own if p.name in roles}, layout)


def _probe(failures: Failures, built: Built, way: Way, fill: float) -> Array | None:
    library = built.library
    x = np.full((BATCH, LENGTH, built.sizes.config.d_model), float(fill))
    try:
        with target_code(), library.mode(built.module, training=False, gradients=False):
            return library.numpy(way.run(built, library.array(x, DTYPES[library.dtypes[0]])))
    except Raised as error:
        failures.note(f"{built.recipe}{way}".partition(";")[0], error, built.recipe.guessed)
        return None


def bind_positions(subject: Subject) -> Binding:
    failures = Failures(subject)
    return best(failures, _position_bindings(failures))


def _position_bindings(failures: Failures) -> Iterator[Binding]:
    for attempt, bench, _, called, sound in _tables(failures):
        if "vocab_size" in attempt.recipe.taken and failures.subject.users:
            raise NoComponent(WITHIN_A_MODEL)
        calling = _at_usual_widths(attempt.call)
        binding = as_block(attempt, bench, "positional_encoding", calling, called=called)
        sound = sound and _keeps_its_rows(attempt, bench)
        beyond = "an unknown use of positions" if failures.subject.presumed else ""
        yield replace(binding, blemishes=binding.blemishes + (not sound), beyond=beyond)


def _tables(failures: Failures) -> Iterator[tuple[Attempt, Bench, Way, str, bool]]:
    """Each way to add its table to states, how that is called, and whether its axes are sound."""
    # A table that is not cut to the input's length works at its own length alone.
    for config, adds in ((PROBE, True), (replace(PROBE, max_length=LENGTH), True), (PROBE, False)):
        for built in builds(failures, config):
            _fill_zeros(built)
            for way in _ways(failures.subject, built):
                if adds != ("states" in way.roles.values()):
                    continue
                table, other = (_probe(failures, built, way, fill) for fill in (0, 1))
                if table is None or other is None or table.shape[-1:] != (config.d_model,):
                    continue
                if table.shape == other.shape and np.array_equal(table, other):
                    axes = [a for a in range(table.ndim - 1) if np.ptp(table, axis=a).any()]
                    long = [
                        a
                        for a in range(table.ndim - 1)
                        if table.shape[a] in (LENGTH, config.max_length)
                        or table.shape[a] > config.max_length
                    ]
                    if not long or config is not PROBE:
                        continue
                    adapt, sound = partial(_add_table, way, long[0]), axes == long[:1]
                    called = f"{way}; returns the table"
                else:
                    adapt, called = partial(_call_on_states, way), str(way)
                    table = table.swapaxes(0, 1) if way.layout.swap else table
                    if table.shape[-2:] != (LENGTH, config.d_model):
                        continue
                    sound = table.ndim == 2 or not np.ptp(table, axis=0).any()
                attempt = Attempt(
                    built.recipe, Call({"x": "query"}), "states", built.recipe.guessed, adapt
                )
                if (bench := attempt.bench(config)).run(attempt.call) is not None:
                    yield attempt, bench, way, called, sound


def shows_positions(failures: Failures) -> bool:
    """It adds to its input a table that is learned, or that holds both sines and cosines.

    Or it returns such sinusoids. A table that is looked up by ids could be one of anything.
    """
    for attempt, bench, way, _, _ in itertools.islice(_tables(failures), 4):
        x, call = bench.arrays["query"], attempt.call
        table, output = bench.run(call, {"query": 0 * x}), bench.run(call)
        if table is None or output is None or not np.ptp(table, axis=1).any():
            continue
        gain = (output - table)[0, 0, 0] / x[0, 0, 0]
        if not bench.same(output, table + gain * x) or np.ptp(table, axis=0).any():
            continue
        balanced = np.isclose(np.mean(table[0] ** 2, axis=-1), 0.5, atol=0.03).any()
        sinusoids = balanced and np.abs(table).max() < 1.001 and not bench.initial
        is_added = "states" in way.roles.values()
        learned = [w.ndim > 1 for w in bench.initial.values()] == [True]
        if (sinusoids and "positions" not in way.roles.values()) or (
            is_added and (learned or not bench.initial)
        ):
            return True
    return False


def _keeps_its_rows(attempt: Attempt, bench: Bench) -> bool:
    """An argument that is taken for the greatest length changes no row of a fixed table."""
    if bench.initial or "max_length" not in attempt.recipe.taken:
        return True
    longer = attempt.bench(replace(bench.config, max_length=2 * bench.config.max_length))
    rows, of_longer = bench.run(attempt.call), longer.run(attempt.call)
    # A table that is not cut to the input's length does not run at all when it is longer.
    return rows is not None and (of_longer is None or bench.same(rows, of_longer))


def _at_usual_widths(call: Call) -> Any:
    """Frequencies that are spaced from a first to a last one need two of them."""

    def calling(built: Built) -> Any:
        def add(x: Any) -> Any:
            output = of_one_array(call)(built)(x)
            if x.shape[-1] < 4 and np.isnan(built.library.numpy(output)).any():
                raise Uninformative("its table needs a width of 4 or more")
            return output

        return add

    return calling


def _fill_zeros(built: Built) -> None:
    """A learned table that starts at zero would show no layout."""
    library, rng = built.library, np.random.default_rng(0)
    own = library.parameters(built.module)
    values = {n: rng.standard_normal(tuple(p.shape)) for n, p in own.items() if not p.any()}
    library.load(built.module, values, DTYPES[library.dtypes[0]])


def _add_table(way: Way, axis: int, built: Built) -> None:
    inner = replace(built)

    def add(x: Any) -> Any:
        table = way.run(inner, x)
        index = [slice(x.shape[1]) if place == axis else 0 for place in range(table.ndim - 1)]
        if not built.library.is_array(table):
            table = built.library.array(np.asarray(table), FLOAT32)
        return x + table[tuple(index)]

    built.function = add


def _call_on_states(way: Way, built: Built) -> None:
    inner = replace(built)

    def add(x: Any) -> Any:
        length = hints.Fixed(x.shape[1])
        own: dict[Value, Value] = {"states": "query", "length": length}
        roles = {
            name: own.get(role, role) if isinstance(role, str) else role
            for name, role in way.roles.items()
        }
        return Call(roles, way.layout).run(inner, {"query": x}, {}, {})

    built.function = add


def bind_causal_mask(subject: Subject) -> Binding:
    failures = Failures(subject)
    return best(failures, itertools.starmap(_mask_binding, _squares(failures)))


def shows_causal_mask(failures: Failures) -> bool:
    """It gives a triangle, of two values and either way round, with its edge near the diagonal."""
    triangles = [np.tri(LENGTH, k=shift, dtype=bool) for shift in (-1, 0, 1)]
    for _, _, mask in itertools.islice(_squares(failures), 4):
        square = mask[tuple(slice(None) if size == LENGTH else 0 for size in mask.shape)]
        past = square == square[-1, 0]
        if len(np.unique(square)) == 2 and any((past == shape).all() for shape in triangles):
            return True
    return False


def _squares(failures: Failures) -> Iterator[tuple[Built, Way, Array]]:
    for built in builds(failures, replace(PROBE, heads=1)):
        for way in _ways(failures.subject, built):
            mask = _probe(failures, built, way, 1)
            if mask is not None and mask.shape.count(LENGTH) == 2:
                yield built, way, mask


def _mask_binding(built: Built, way: Way, sample: Array) -> Binding:
    index = tuple(slice(None) if size == LENGTH else 0 for size in sample.shape)
    past, future = sample[index][-1, 0], sample[index][0, -1]
    encoding = "true hides" if (past, future) == (0, 1) else "true attends"
    encoding = ADDED if min(past, future) < 0 else encoding

    def make(length: int) -> Array:
        x = built.library.array(np.ones((1, length, PROBE.d_model)), FLOAT32)
        mask = built.library.numpy(way.run(built, x))[index]
        allowed: Array = {"true attends": mask != 0, "true hides": mask == 0, ADDED: mask > -1e3}[
            encoding
        ]
        return allowed

    entry = entry_for(built.recipe, "causal_mask", make, f"{way}; {encoding}")
    return Binding(entry, built.recipe, mask_encodings=frozenset([encoding]))
