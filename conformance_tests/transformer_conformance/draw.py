"""Labelled draws. Hypothesis chooses a case's structure; a seeded generator fills its arrays."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from transformer_conformance.component import Regime

_T = TypeVar("_T")

DISTINCT: Regime = {"sizes": ["distinct"]}
"""Every size is 2 or more and unlike the others, so that no two axes can be confused."""


class Draw:
    """`choose(n)` gives a number below n, and shrinks towards 0: list the simplest option first.

    Hypothesis mixes integers from 100 up that it finds in imported source files into its draws.
    Staying below that keeps a seeded run the same whatever else has been imported.
    """

    def __init__(self, choose: Callable[[int], int], regime: Regime, seed: int) -> None:
        self._choose, self._regime = choose, regime
        self.sizes: list[int] = []
        self.picks: dict[str, Any] = {}
        self.rng = np.random.default_rng([seed, choose(99)])

    def pick(self, label: str, options: Sequence[_T]) -> _T:
        """One of `options`, among those that the regime lists, if it lists any of them."""
        wanted = [option for option in self._regime.get(label, ()) if option in options]
        return self._among(label, wanted or options)

    def directed(self, label: str, usual: _T) -> _T:
        """`usual`, unless the regime asks for something else."""
        return self._among(label, self._regime[label]) if label in self._regime else usual

    def size(self, label: str, most: int, least: int = 1, step: int = 1) -> int:
        options: Sequence[int] = range(least, max(most, least) + 1, step)
        if label in self._regime:
            options = self._regime[label]
        elif "sizes" in self._regime:
            wider = range(least, least + 20 * step, step)
            options = [n for n in wider if n > 1 and n not in self.sizes][:2]
        self.sizes.append(self._among(label, options))
        return self.sizes[-1]

    def _among(self, label: str, options: Sequence[_T]) -> _T:
        choice = options[self._choose(len(options)) if len(options) > 1 else 0]
        self.picks[label] = choice
        return choice


def fixed(regime: Regime) -> Draw:
    """For a probe, which needs no search and is the same under every seed."""
    rng = np.random.default_rng(0)
    return Draw(lambda options: int(rng.integers(options)), regime, 0)
