"""Naming measured rotary frequencies: their base, and the scaling that slowed them."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from transformer_conformance.records.dtypes import Array
from transformer_reference.modern_variants import FREQUENCY_VARIANTS, named_frequencies
from transformer_reference.substitution import Reference
from transformer_spec.variants import VARIANTS, Choice, Choices

_CONTEXTS = [2.0**power for power in (12, 13, 11, *range(14, 21), *range(10, 3, -1))]
"""The usual ones first. A narrow head has too few pairs to tell all of them apart."""
_USUAL_BASES = (10_000.0, 500_000.0, 1_000_000.0)
_MOST_DIGITS = 7
_REFERENCE = Reference()


def name_frequencies(
    measured: Array, d_k: int, declared: Mapping[str, Choice] = {}, tolerance: float = 1e-5
) -> dict[str, Choice] | None:
    """The variants that give `measured`, one for each pair that turns, in a head of `d_k`.

    What is `declared` stays if it fits. Otherwise the roundest numbers win, and among those the
    plainest scaling. `tolerance` is relative. Frequencies of no known form give None.
    """
    plain = {name: VARIANTS[name].default for name in FREQUENCY_VARIANTS}

    def fits(choices: Choices) -> bool:
        named = named_frequencies(_REFERENCE, choices, d_k)
        return len(named) == len(measured) and np.allclose(named, measured, tolerance, 0)

    if not len(measured) or not np.all(measured > 0):
        return None
    start = plain | {name: declared[name] for name in FREQUENCY_VARIANTS if name in declared}
    plain["rotary_fraction"] = 2 * len(measured) / d_k
    with np.errstate(all="ignore"):
        if fits(start):
            return start
        for digits in range(1, _MOST_DIGITS + 1):
            guesses = (plain | guess for guess in _guesses(measured, digits))
            if found := next(filter(fits, guesses), None):
                return found
    return None


def _guesses(measured: Array, digits: int) -> Iterator[dict[str, Choice]]:
    """Each scaling, with the base and the factor that the fastest and slowest pairs imply."""
    pairs = len(measured)

    def rounded(number: float) -> float:
        return float(f"{number:.{digits}g}")

    # Scaling treats the two fastest pairs alike, or the two slowest, so their ratio is unchanged.
    ratios = [measured[0] / measured[1], measured[-2] / measured[-1]] if pairs > 1 else []
    found = [rounded(ratio**pairs) for ratio in ratios]
    bases = [base for base in dict.fromkeys([*found, *_USUAL_BASES]) if 1 < base < math.inf]
    for base in bases:
        yield {"rotary_base": base}
    for scaling in list(VARIANTS["rotary_scaling"].values)[1:]:
        has_ramp = scaling not in ("linear", "ntk")
        if pairs == 1 and scaling != "linear":
            continue
        for base in bases:
            for context in _CONTEXTS if has_ramp else _CONTEXTS[:1]:
                guess: dict[str, Choice] = {"rotary_scaling": scaling, "rotary_base": base}
                guess["rotary_context"] = context
                if 1 < (factor := rounded(_factor(guess, measured))) < math.inf:
                    yield guess | {"rotary_factor": factor}


def _factor(guess: Choices, measured: Array) -> float:
    """The slowest frequency is linear in 1 / factor, under every scaling."""
    at_1, at_2 = (
        named_frequencies(_REFERENCE, {**guess, "rotary_factor": factor}, 2 * len(measured))[-1]
        for factor in (1.0, 2.0)
    )
    return float(1 / (1 - (at_1 - measured[-1]) / (2 * (at_1 - at_2))))
