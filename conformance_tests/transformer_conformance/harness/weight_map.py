"""Where each element of the spec's parameters lives in a module.

An adapter says only how to get from the module's parameters to the spec's. Filling the module with
serial numbers and reading them back through the adapter gives the way in both directions.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from transformer_conformance.libraries.base import Library
from transformer_conformance.records.dtypes import DTYPES, Array
from transformer_conformance.records.exceptions import Unverifiable
from transformer_spec import Block

_FIRST_SERIALS = {"float64": 2.0**40, "float32": 2.0**23}
"""Far from zero, so that a scaled or computed value cannot pass for a serial number."""


class WeightMap:
    """Overwrites the parameters of the block that it is made from."""

    def __init__(self, block: Block[Any], library: Library) -> None:
        own = library.parameters(block.module)
        self._shapes = {name: tuple(parameter.shape) for name, parameter in own.items()}
        self._initial = self._flatten({name: library.numpy(p) for name, p in own.items()})
        widest = "float64" if "float64" in library.dtypes else "float32"
        serials = _FIRST_SERIALS[widest] + np.arange(self._initial.size)
        library.load(block.module, self._unflatten(serials), DTYPES[widest])

        self._places: dict[str, Array] = {}
        named = block.weights() if block.weights else library.parameters(block.module)
        for name, native in named.items():
            if native is None:
                continue
            places = library.numpy(native) - _FIRST_SERIALS[widest]
            if not ((places >= 0) & (places < serials.size) & (places % 1 == 0)).all():
                raise Unverifiable(
                    f"weights gives a {name} that is not a rearrangement of the module's parameters"
                )
            self._places[name] = places.astype(int)

        everywhere = np.concatenate([np.zeros(0, int), *(p.ravel() for p in self._places.values())])
        uses = self._unflatten(np.bincount(everywhere, minlength=serials.size))
        for name, count in uses.items():
            if count.max(initial=0) > 1:
                raise Unverifiable(f"weights uses {name} twice; give a shared parameter one name")
            if not count.any() and library.is_trainable(own[name]):
                raise Unverifiable(f"weights leaves out the module's parameter {name}")
        self._used = [name for name, count in uses.items() if count.any()]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: places.shape for name, places in self._places.items()}

    def initial(self) -> dict[str, Array]:
        """The spec's parameters as the module's constructor left them."""
        return {name: self._initial[places] for name, places in self._places.items()}

    def to_module(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        flat = self._initial.copy()
        for name, places in self._places.items():
            flat[places] = weights[name]
        own = self._unflatten(flat)
        return {name: own[name] for name in self._used}

    def to_spec(self, own: Mapping[str, Array]) -> dict[str, Array]:
        flat = self._flatten(own)
        return {name: flat[places] for name, places in self._places.items()}

    def _flatten(self, own: Mapping[str, Array]) -> Array:
        return np.concatenate([np.zeros(0), *(own[name].ravel() for name in self._shapes)])

    def _unflatten(self, flat: Array) -> dict[str, Array]:
        parts = np.split(flat, np.cumsum([np.prod(s, dtype=int) for s in self._shapes.values()]))
        return {n: x.reshape(s) for (n, s), x in zip(self._shapes.items(), parts, strict=False)}
