"""An LSTM or GRU cell that is written by hand."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.binding.attempts import Binding, Failures, builds
from transformer_conformance.binding.call import returned_arrays
from transformer_conformance.binding.recipe import Built, Subject
from transformer_conformance.binding.recurrent import fitting
from transformer_conformance.binding.recurrent.fitting import BATCH, SIZE, WIDTH
from transformer_conformance.discovery.kinds import words
from transformer_conformance.harness.interface import with_signature
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Unverifiable
from transformer_spec import Block, Config

_GATES = {"lstm": "ifgo", "gru": "rzn"}
_NAMES = ("x", "hidden", "cell")


@dataclass(frozen=True)
class _Call:
    order: tuple[int, ...]
    """Of the hidden state and the cell, among its arguments."""
    outputs: tuple[int, ...]

    def run(self, built: Built, x: Any, *state: Any) -> Any:
        names = [parameter.name for parameter in built.parameters()]
        given = [state[index] for index in self.order]
        values = [x, *given] if len(names) > len(given) else [x, tuple(given)]
        named = dict(zip(names, values, strict=False))
        found = list(returned_arrays(built.library, built.call({n: n for n in named}, named)))
        return built.library.namespace.concatenate([found[i] for i in self.outputs], -1)


@dataclass(frozen=True)
class _Tile:
    """A square of a matrix, or a stretch of a vector, that is one state wide."""

    name: str
    place: tuple[int, ...]
    transposed: bool = False

    def of(self, own: Mapping[str, Array], width: int) -> Array:
        x = own[self.name] if len(self.place) == 2 else own[self.name].reshape(-1)
        tile: Array = x[tuple(slice(n * width, (n + 1) * width) for n in self.place)]
        return tile.T if self.transposed else tile


_Slots = dict[tuple[str, str], _Tile]
"""By the spec's parameter, and the gate."""


def bind_cell(subject: Subject) -> Binding:
    failures, kind = Failures(subject), "gru" if "gru" in words(subject.definition.name) else "lstm"
    for built in builds(failures, SIZE):
        fitting.randomise(built)
        probe = _Probe(failures, built, kind)
        if calls := [call for call in probe.calls() if probe.explains(call, {}, {})]:
            return _binding(built, kind, calls[0], probe.slots(calls[0]))
    raise failures.verdict() if failures.first else Unverifiable(f"it is no plain {kind.upper()}")


class _Probe:
    """Tiles are switched on one at a time, and each takes the slot that explains its effect."""

    def __init__(self, failures: Failures, built: Built, kind: str) -> None:
        self._failures, self._built, self._kind = failures, built, kind
        self._own, self._states = fitting.own_weights(built), 1 + (kind == "lstm")
        arrays = np.random.default_rng(0).standard_normal((1 + self._states, BATCH, WIDTH))
        self._arguments = dict(zip(_NAMES, arrays, strict=False))

    def calls(self) -> Iterator[_Call]:
        for order in itertools.permutations(range(self._states)):
            for outputs in itertools.permutations(range(self._states + 1), self._states):
                yield _Call(order, outputs)

    def explains(self, call: _Call, on: _Slots, slots: _Slots) -> bool:
        values = {name: np.zeros(x.shape) for name, x in self._own.items()}
        for tile in on.values():
            tile.of(values, WIDTH)[...] = tile.of(self._own, WIDTH)
        fitting.load(self._built, values)
        arrays = [fitting.native(self._built, x) for x in self._arguments.values()]
        got = fitting.tried(self._failures, self._built, partial(call.run, self._built, *arrays))
        case = Case(self._arguments, weights=_named(self._kind, slots, self._own, WIDTH))
        settled = {"cell": self._kind, "cell_bias": "both"}
        return got is not None and not fitting.misfit("lstm_cell", case, got, **settled)[0]

    def slots(self, call: _Call) -> _Slots:
        found: _Slots = {}
        waiting = [
            _Tile(name, place)
            for name, x in self._own.items()
            for place in np.ndindex(*(n // WIDTH for n in x.shape if n > 1))
        ]
        # A gate shows only once what it multiplies is there, so some wait for a second round.
        for tile in waiting * 2:
            if tile in waiting and not self.explains(call, {**found, ("", ""): tile}, found):
                names = ("w_x", "w_h") if len(tile.place) == 2 else ("b_x", "b_h")
                free = [s for s in itertools.product(names, _GATES[self._kind]) if s not in found]
                for transposed, slot in itertools.product((True, False), free):
                    more = {**found, slot: _Tile(tile.name, tile.place, transposed)}
                    if self.explains(call, more, more):
                        found = more
                        waiting.remove(tile)
                        break
        filled = {name for name, _ in found} | {"w_x", "w_h"}
        if waiting or len(found) < len(filled) * len(_GATES[self._kind]):
            raise Unverifiable(f"its parameters are not those of a plain {self._kind.upper()}")
        return found


def _named(kind: str, slots: _Slots, own: Mapping[str, Array], width: int) -> dict[str, Array]:
    def part(name: str, gate: str) -> Array:
        empty = np.zeros((width, width) if name[0] == "w" else width)
        return slots[name, gate].of(own, width) if (name, gate) in slots else empty

    names = sorted({"w_x", "w_h", *(name for name, _ in slots)})
    return {name: np.concatenate([part(name, gate) for gate in _GATES[kind]], -1) for name in names}


def _binding(probed: Built, kind: str, call: _Call, slots: _Slots) -> Binding:
    def build(config: Config) -> Block[Any]:
        built = probed.recipe.build(config)
        return Block(
            built.module,
            with_signature(partial(call.run, built), _NAMES[: 1 + len(call.order)]),
            lambda: _named(kind, slots, fitting.own_weights(built), config.d_model),
        )

    gates = dict.fromkeys(gate for name, gate in sorted(slots, key=lambda s: slots[s].place))
    called = ", ".join(["x", *(_NAMES[1 + index] for index in call.order)])
    conventions = {"weights": f"gates {', '.join(gates)}"}
    return fitting.binding(
        probed.recipe, "lstm_cell", build, f"({called})", conventions=conventions
    )
