"""Mistakes in scaled rotary frequencies, in their precision, and in a relative bias."""

from typing import Any

import numpy as np

from transformer_conformance.faults.fault import Evidence, Fault, each, seen_in
from transformer_conformance.records.dtypes import DTYPES
from transformer_reference.substitution import Function, Reference


def _frequencies_are_rounded(seen: Evidence) -> bool:
    def rounded_to(name: str) -> bool:
        def stand_in(ref: Reference, paper: Function, positions: Any, frequencies: Any) -> Any:
            return paper(positions, DTYPES[name].round(frequencies))

        return seen.passes({"length": [1025], "d_k": [8]}, (("rotary_angles", stand_in),))

    return not seen.is_precise and any(map(rounded_to, ("bfloat16", "float16")))


FAULTS = (
    Fault(
        "rotary-positions-rounded",
        "rotary",
        "positions or angles are held in the model's dtype, and bfloat16 rounds them above 256",
        "compute the angles in float32 whatever the model is cast to; cast only cos and sin",
    ),
    Fault(
        "rotary-frequencies-rounded",
        "rotary",
        "casting the model rounds its frequencies, so distant positions are turned wrongly",
        "keep the frequencies in float32, outside the buffers that a cast converts",
        signs=seen_in("ROT-1", saying="differs", when=_frequencies_are_rounded),
    ),
    Fault(
        "rotary-scaling-reversed",
        "rotary",
        "scaling slows the fast pairs and keeps the slow ones, or multiplies by its factor",
        "divide the low frequencies by the factor, and keep the high ones",
        each(
            "interpolated",
            lambda ref, paper, frequencies, factor, share: paper(frequencies, factor, 1 - share),
            lambda ref, paper, frequencies, factor, share: paper(frequencies, 1 / factor, share),
        ),
    ),
    Fault(
        "bias-mirrored",
        "relative_bias",
        "the distance has the wrong sign, or none, so earlier and later keys are confused",
        "give the upper half of the buckets to the keys after the query",
        each(
            "relative_bias",
            lambda ref, paper, table, distance, *rest: paper(table, -distance, *rest),
            lambda ref, paper, table, distance, *rest: paper(table, np.abs(distance), *rest),
        ),
    ),
    Fault(
        "bias-offset-lost",
        "relative_bias",
        "new queries get the bias of the first positions, as if the cache were empty",
        "count the queries' positions from the number of tokens in the cache",
        each("distances", lambda ref, paper, queries, keys: paper(keys, keys)[:queries]),
    ),
)
