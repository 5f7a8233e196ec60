"""Naming the rotary frequencies that were measured."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.attention_form import Rotation
from transformer_conformance.observing.parts.comparing import tidy
from transformer_conformance.observing.tracing.graph import Place
from transformer_conformance.records.dtypes import DTYPES, Array
from transformer_reference import positions

_CONTEXTS = sorted({m * 2**n for m in (1, 3, 5) for n in range(3, 21)}, key=lambda n: n & (n - 1))
"""Lengths that a scaled model may first have been trained on, the powers of two first."""


@dataclass(frozen=True)
class Rotary:
    pairs: str
    fraction: float
    base: float = 0.0
    """0 if the frequencies are of no named form."""
    scaling: str = "none"
    factor: float = 1.0
    context: float = 0.0

    def frequencies(self, width: int) -> Array:
        arguments = width, self.base, self.factor, self.context
        if self.scaling == "llama3":
            return positions.llama3_frequencies(*arguments)
        if self.scaling.startswith("yarn"):
            return positions.yarn_frequencies(*arguments, whole_pairs=self.scaling == "yarn")
        return positions.linear_frequencies(width, self.base, self.factor)

    def has_gain(self, multiplier: float) -> bool:
        """Whether this factor on the scores is YaRN's, at full strength or at DeepSeek's."""
        gains = (positions.yarn_gain(self.factor, strength) ** 2 for strength in (1.0, 0.707))
        is_yarn = self.scaling.startswith("yarn")
        return is_yarn and any(math.isclose(multiplier, gain, rel_tol=1e-3) for gain in gains)

    def __str__(self) -> str:
        details = [self.pairs, f"base {self.base:,.10g}" if self.base else "other frequencies"]
        if self.fraction < 1:
            details.append(f"{self.fraction:.0%} of each head")
        if self.scaling != "none":
            details.append(f"{self.scaling} scaling by {self.factor:g}")
        return ", ".join(details)


def judge_rotation(
    rotation: Rotation, d_k: int, tolerance: float, place: Place, ledger: Ledger
) -> Rotary:
    measured = np.abs(rotation.frequencies)
    unnamed = Rotary(rotation.pairs, 2 * len(measured) / d_k)
    ledger.holds("ROT-2")
    ledger.chooses("rotary_pairs", unnamed.pairs)
    ledger.chooses("rotary_fraction", unnamed.fraction)
    ledger.chooses("rotary_direction", "backward" if rotation.frequencies[0] < 0 else "forward")

    found = _named(unnamed, measured, 1e-5)
    if not found and (half := _half_format_of(measured)):
        found = _named(unnamed, measured, 2 * DTYPES[half].roundoff)
        message = f"the rotary frequencies are rounded to {half}"
        ledger.is_only_fragile(
            "ROT-1", message, place, "late positions drift, and early ones do not"
        )
    elif not (found := found or _named(unnamed, measured, tolerance)):
        shown = ", ".join(f"{frequency:.4g}" for frequency in measured[:6])
        message = f"the rotary frequencies are of no named form: {shown}"
        if _is_scaled_backwards(unnamed, measured, tolerance):
            ledger.breaks("ROT-1", message, place, "rotary-scaling-reversed")
        else:
            ledger.differs("ROT-1", message, place, choice=("rotary_table", "other"))
    if not found:
        return unnamed
    if found.factor < 1:
        message = f"the rotary frequencies are multiplied by up to {1 / found.factor:.4g}"
        choice = "rotary_factor", found.factor
        ledger.differs("ROT-1", message, place, "rotary-scaling-reversed", choice=choice)

    ledger.holds("ROT-1")
    ledger.chooses("rotary_base", found.base)
    ledger.chooses("rotary_scaling", found.scaling)
    ledger.chooses("rotary_factor", found.factor)
    if found.context:
        ledger.chooses("rotary_context", found.context)
    if rotation.gain != 1 and not found.has_gain(rotation.gain):
        message = f"the scores of rotated features are multiplied by {rotation.gain:g}"
        ledger.differs("ROT-1", message, place, choice=("rotary_gain", math.sqrt(rotation.gain)))
    return found


def _named(rotary: Rotary, measured: Array, tolerance: float) -> Rotary | None:
    for candidate in _candidates(rotary, measured, tolerance):
        if np.allclose(candidate.frequencies(2 * len(measured)), measured, tolerance, atol=0):
            return candidate
    return None


def _candidates(rotary: Rotary, measured: Array, tolerance: float) -> Iterator[Rotary]:
    pairs, factor = len(measured), tidy(1 / measured[0], tolerance)
    scaling = "none" if factor == 1 else "linear"
    if pairs == 1:
        yield replace(rotary, base=10_000.0, scaling=scaling, factor=factor)
        return
    base = tidy((measured[0] / measured[-1]) ** (pairs / (pairs - 1)), tolerance)
    if base > 1:
        yield replace(rotary, base=base, scaling=scaling, factor=factor)
    # The other scalings keep the fastest pairs, which give the base, and slow the last in full.
    base = tidy(measured[1] ** -pairs, tolerance * pairs / 10)
    if base > 1:
        slowed = positions.rotary_frequencies(2 * pairs, base)[-1] / measured[-1]
        factors = dict.fromkeys([tidy(slowed, tolerance), 4.0, 8.0, 16.0, 32.0, 40.0])
        names = ("llama3", "yarn", "yarn_unrounded")
        for factor, context, scaling in product(factors, _CONTEXTS, names):
            yield replace(rotary, base=base, scaling=scaling, factor=factor, context=float(context))


def _is_scaled_backwards(rotary: Rotary, measured: Array, tolerance: float) -> bool:
    """Whether a named scaling fits once its slowed and its kept shares are exchanged."""
    pairs, slowest = len(measured), measured[0]
    if pairs < 3 or not slowest < 1:
        return False
    plain = positions.rotary_frequencies(2 * pairs, measured[-1] ** (-pairs / (pairs - 1)))
    found = _named(rotary, plain * (1 + slowest) - measured, max(tolerance, 1e-4))
    return bool(found and found.context)


def _half_format_of(measured: Array) -> str:
    names = ("bfloat16", "float16")
    return next((n for n in names if np.allclose(DTYPES[n].round(measured), measured, 1e-6, 0)), "")
