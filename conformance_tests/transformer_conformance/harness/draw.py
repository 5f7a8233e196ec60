"""Labelled draws. Hypothesis chooses a case's structure; a seeded generator fills its arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

Regime = Mapping[str, Sequence[Any]]
"""A strategy for cases: for some of the labelled draws, the only values that they may take."""

_T = TypeVar("_T")

DISTINCT: Regime = {"sizes": ["distinct"]}
"""Every size is 2 or more and unlike the others, so that no two axes can be confused."""
_USUAL = {"batch": 2, "queries": 3, "heads": 4, "source": 4, "length": 5, "keys": 5, "d_k": 6}
_USUAL |= {"d_v": 6, "d_model": 8, "d_ff": 9}


class Draw:
    """`choose(n)` gives a number below n, and shrinks towards 0: list the simplest option first.

    Hypothesis mixes integers from 100 up that it finds in imported source files into its draws.
    Staying below that keeps a seeded run the same whatever else has been imported.
    """

    def __init__(self, choose: Callable[[int], int], regime: Regime, seed: int) -> None:
        self._choose, self._regime = choose, regime
        self.sizes: list[int] = []
        self.picks: dict[str, Any] = {}
        self._held: Regime = {}
        self._thrifty = self._least = False
        self.rng = np.random.default_rng([seed, choose(99)])

    def confine(self, held: Regime, thrifty: bool) -> None:
        """`held` sizes overrule the regime. `thrifty` allows few shapes, where each is compiled."""
        self._held, self._thrifty = held, thrifty
        self._least = thrifty and not self._regime and not self._choose(99)

    def pick(self, label: str, options: Sequence[_T]) -> _T:
        """One of `options`, among those that the regime lists, if it lists any of them."""
        wanted = [option for option in self._regime.get(label, ()) if option in options]
        return self._among(label, self._held.get(label) or wanted or options)

    def directed(self, label: str, usual: _T) -> _T:
        """`usual`, unless the regime asks for something else."""
        return self._among(label, self._regime[label]) if label in self._regime else usual

    def size(self, label: str, most: int, least: int = 1, step: int = 1) -> int:
        options: Sequence[int] = range(least, max(most, least) + 1, step)
        if label in self._held:
            options = self._held[label]
        elif label in self._regime:
            options = self._regime[label]
        elif "sizes" in self._regime:
            wider = range(least, least + 20 * step, step)
            options = [n for n in wider if n > 1 and n not in self.sizes][:2]
        if self._thrifty:
            fixed_by = label in self._held or label in self._regime
            allowed = options if fixed_by else range(least, least + 20 * step, step)
            # Many kernels need d_v = d_k, so only undirected cases have another.
            wanted = _USUAL.get(label, 0) + (label == "d_v" and not self._regime)
            usual = (n for n in allowed if n >= wanted and not self._least)
            options = [next(usual, allowed[0])]
        self.sizes.append(self._among(label, options))
        return self.sizes[-1]

    def _among(self, label: str, options: Sequence[_T]) -> _T:
        choice = options[self._choose(len(options)) if len(options) > 1 else 0]
        self.picks[label] = choice
        return choice


def fixed(regime: Regime) -> Draw:
    """Draws that are the same under every seed, for a probe that needs no search."""
    rng = np.random.default_rng(0)
    return Draw(lambda options: int(rng.integers(options)), regime, 0)
