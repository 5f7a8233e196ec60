"""Positions after the paper: the frequencies of each rotary form, and T5's relative bias.

A frequency is in radians for each position. `width` counts the features that are rotated, and
`context` is the length that the model was first trained on.
"""

import math

import numpy as np
from jaxtyping import Float, Int

from transformer_reference.weights import Array, Ids

Frequencies = Float[Array, " pairs"]


def rotary_frequencies(width: int, base: float = 10_000.0) -> Float[Array, " {width}//2"]:
    """Su et al., 2021: base^(−2i / width) for pair i."""
    frequencies: Array = base ** (-2 * np.arange(width // 2) / width)
    return frequencies


def interpolated(
    frequencies: Frequencies, factor: float, share: Frequencies | float
) -> Frequencies:
    """A `share` of each frequency is slowed by `factor`, and the rest is kept."""
    return share * frequencies / factor + (1 - share) * frequencies


def ramp(x: Frequencies, start: float, end: float) -> Frequencies:
    """0 up to `start`, 1 from `end` on, and a straight line between them."""
    return np.clip((x - start) / (end - start or 1e-3), 0.0, 1.0)


def linear_frequencies(width: int, base: float, factor: float) -> Frequencies:
    """Chen et al., 2023: every position is divided by `factor`."""
    return interpolated(rotary_frequencies(width, base), factor, 1.0)


def ntk_frequencies(width: int, base: float, factor: float) -> Frequencies:
    """Peng et al., 2023: a larger base, which slows the last pair by `factor`."""
    return rotary_frequencies(width, base * factor ** (width / (width - 2)))


def dynamic_ntk_factor(factor: float, length: int, context: int) -> float:
    """The factor for an input of `length`. It is 1 within the context, and grows beyond it."""
    return 1 + factor * max(length / context - 1, 0)


def llama3_frequencies(
    width: int, base: float, factor: float, context: float, slow: float = 1.0, fast: float = 4.0
) -> Frequencies:
    """Llama 3.1. A pair that turns under `slow` times in the context is slowed in full.

    One that turns over `fast` times is kept. In between, the share is linear in the turns.
    """
    frequencies = rotary_frequencies(width, base)
    turns = context * frequencies / (2 * math.pi)
    return interpolated(frequencies, factor, 1 - ramp(turns, slow, fast))


def pair_that_turns(turns: float, width: int, base: float, context: float) -> float:
    """The number, not rounded, of the pair that makes so many turns in the context."""
    return width / 2 * math.log(context / (2 * math.pi * turns), base)


def ramped_frequencies(
    width: int, base: float, factor: float, first: float, last: float
) -> Frequencies:
    """The share that is slowed grows from none at pair `first` to all at pair `last`."""
    share = ramp(np.arange(width // 2, dtype=float), first, last)
    return interpolated(rotary_frequencies(width, base), factor, share)


def yarn_frequencies(
    width: int,
    base: float,
    factor: float,
    context: float,
    slow: float = 1.0,
    fast: float = 32.0,
    whole_pairs: bool = True,
) -> Frequencies:
    """Peng et al., 2023, as in their code: the share is linear in the pair's number.

    Their code widens the ramp to `whole_pairs`; gpt-oss does not.
    """
    first, last = (pair_that_turns(turns, width, base, context) for turns in (fast, slow))
    if whole_pairs:
        first, last = float(math.floor(first)), float(math.ceil(last))
    return ramped_frequencies(width, base, factor, max(first, 0.0), min(last, width - 1.0))


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    """0.1 ln(factor) + 1. It multiplies both queries and keys, so the scores get its square."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def distance_buckets(
    distance: Int[Ids, "*shape"], buckets: int, farthest: int
) -> Int[Ids, "*shape"]:
    """Half of the buckets hold one distance each. The others widen geometrically to `farthest`."""
    exact = buckets // 2
    growth = np.log(np.maximum(distance, exact) / exact) / math.log(farthest / exact)
    # Rounding must not push a distance that opens a bucket into the one before.
    wide = exact + np.floor(growth * (buckets - exact) + 1e-9).astype(np.int64)
    return np.where(distance < exact, distance, np.minimum(wide, buckets - 1))


def causal_buckets(distance: Int[Ids, "*shape"], buckets: int, farthest: int) -> Int[Ids, "*shape"]:
    """T5's decoder. `distance` is how far the key lies before the query."""
    return distance_buckets(np.maximum(distance, 0), buckets, farthest)


def two_sided_buckets(
    distance: Int[Ids, "*shape"], buckets: int, farthest: int
) -> Int[Ids, "*shape"]:
    """T5's encoder: keys after the query have the upper half of the buckets."""
    half = buckets // 2
    return distance_buckets(np.abs(distance), half, farthest) + np.where(distance < 0, half, 0)


def relative_bias(
    table: Float[Array, "buckets heads"], distance: Int[Ids, "queries keys"], farthest: int = 128
) -> Float[Array, "heads queries keys"]:
    """Raffel et al., 2020: a learned number for each head and bucket, added to the scores."""
    return table[two_sided_buckets(distance, table.shape[0], farthest)].swapaxes(-3, -1).mT
