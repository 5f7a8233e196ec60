"""One call of a component, with named axes, so that a law can be written once for all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from transformer_conformance.records.dtypes import Array
from transformer_spec import Config

Axes = tuple[str, ...]
ANY_SIZE = -1


@dataclass(frozen=True)
class Case:
    """`arguments` go by position and `keywords` by name. `axes` covers each that is an array."""

    arguments: Mapping[str, Any]
    axes: Mapping[str, Axes] = field(default_factory=dict)
    output_axes: Axes = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)
    config: Config = field(default_factory=Config)
    weights: Mapping[str, Any] = field(default_factory=dict)
    strided: bool = False
    real_queries: Callable[["Case"], Array] | None = None
    """Which (batch, length) positions are not padding, if the implementation is told so."""
    widths: Mapping[str, int] = field(default_factory=dict)
    """The sizes of output axes that no argument has."""

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name] if name in self.arguments else self.keywords[name]

    def arrays(self) -> dict[str, Any]:
        return {name: self[name] for name in self.axes}

    def leaves(self) -> dict[str, Any]:
        """What has a gradient: the parameters, and the arguments that hold real numbers."""
        real = {
            n: x for n, x in self.arrays().items() if n in self.arguments and x.dtype.kind == "f"
        }
        return {**real, **self.weights}

    def size(self, axis: str) -> int:
        return int(next(self[n].shape[a.index(axis)] for n, a in self.axes.items() if axis in a))

    def changed(self, values: Mapping[str, Any]) -> "Case":
        """A copy with some arguments, keywords or parameters replaced."""

        def update(group: Mapping[str, Any]) -> dict[str, Any]:
            return {name: values.get(name, old) for name, old in group.items()}

        return replace(
            self,
            arguments=update(self.arguments),
            keywords=update(self.keywords),
            weights=update(self.weights),
        )

    def take(self, axis: str, indices: Sequence[int] | Array) -> "Case":
        """A copy with `indices` chosen along `axis` in every array that has it."""
        return self.changed(
            {name: take(self[name], axes, axis, indices) for name, axes in self.axes.items()}
        )

    def judged(self, output: Array) -> Array:
        """`output` with zeros at padded queries, where the spec leaves it open."""
        if not self.real_queries:
            return output
        return np.where(spread(self.real_queries(self), "length", self.output_axes), output, 0.0)


def take(x: Array, axes: Axes, axis: str, indices: Sequence[int] | Array) -> Array:
    for place, name in enumerate(axes):
        if name == axis:
            x = np.take(x, indices, axis=place)
    return x


def spread(flags: Array, axis: str, axes: Axes) -> Array:
    """A (batch, `axis`) array, shaped to broadcast against one that has `axes`."""
    sizes = {"batch": flags.shape[0], axis: flags.shape[1]}
    return flags.reshape([sizes.get(name, 1) for name in axes])
