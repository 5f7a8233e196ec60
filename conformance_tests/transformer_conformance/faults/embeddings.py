"""Mistakes in embeddings and positions."""

import math
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.faults.fault import Evidence, Fault, Form, each, seen_in
from transformer_conformance.harness.strategies import SHORT_LIMIT
from transformer_reference.substitution import Function, Reference


def _unpaired(ref: Reference, paper: Function, positions: Any, d_model: int, step: int = 1) -> Any:
    column = np.arange(d_model)
    angle = ref.angles(positions, (column + (step - 1) * (column % 2)) / d_model)
    return np.where(column % 2 == 0, np.sin(angle), np.cos(angle))


def _cosine_first(ref: Reference, paper: Function, positions: Any, d_model: int) -> Any:
    return paper(positions, d_model + d_model % 2)[:, np.arange(d_model) ^ 1]


def _other_base(base: float, ref: Reference, paper: Function, positions: Any, powers: Any) -> Any:
    return paper(positions, powers * math.log(base, 10_000))


def _by_batch_index(ref: Reference, paper: Function, weights: Any, x: Any) -> Any:
    return paper(weights, x.swapaxes(0, 1)).swapaxes(0, 1)


def _gain_times(power: float, ref: Reference, paper: Function, weights: Any, tokens: Any) -> Any:
    return paper(weights, tokens) * weights["table"].shape[1] ** power


_FROM_ONE: Form = (
    ("sinusoids", lambda ref, paper, positions, d: paper(positions, d + 2)[:, 1 : d + 1]),
    ("angles", lambda ref, paper, at, powers: paper(at, powers * len(powers) / (len(powers) - 2))),
)


def _gain_last(ref: Reference, paper: Function, weights: Any, x: Any) -> Any:
    gain = math.sqrt(x.shape[-1])
    return paper(weights, x / gain) * gain


def _one_length_only(seen: Evidence) -> bool:
    return not seen.runs({"length": [2], "batch": [2]}) and seen.runs(
        {"length": [SHORT_LIMIT], "batch": [2]}
    )


FAULTS = (
    Fault(
        "gain-missing",
        "embedding",
        "embeddings are not multiplied by √d_model (§3.4)",
        "multiply them before the positions are added",
        each("embed", partial(_gain_times, -0.5)),
    ),
    Fault(
        "gain-twice",
        "embedding",
        "embeddings are multiplied by d_model, or by its root twice (§3.4)",
        "multiply by √d_model once",
        each("embed", partial(_gain_times, 0.5)),
    ),
    Fault(
        "gain-inverted",
        "embedding",
        "embeddings are divided by √d_model; the paper multiplies (§3.4)",
        "multiply by √d_model",
        each("embed", partial(_gain_times, -1.0)),
    ),
    Fault(
        "gain-after-positions",
        "transformer",
        "√d_model multiplies the positions as well as the embeddings (§3.4)",
        "scale the embeddings, then add the positions",
        each("positional_encoding", _gain_last),
    ),
    Fault(
        "positions-missing",
        "positional_encoding",
        "no positions are added, so order means nothing (§3.5)",
        "add the table to the embeddings, and keep the result",
        each("positional_encoding", lambda ref, paper, weights, x: x),
    ),
    Fault(
        "exponent-doubled",
        "positional_encoding",
        "the exponent is doubled: the column's number is already 2i (§3.5)",
        "use 10000^(column / d_model) for the even columns",
        each("angles", lambda ref, paper, positions, powers: paper(positions, 2 * powers)),
    ),
    Fault(
        "exponent-halved",
        "positional_encoding",
        "the exponent is i / d_model; the paper has 2i / d_model (§3.5)",
        "use 10000^(2i / d_model) for pair i",
        each("angles", lambda ref, paper, positions, powers: paper(positions, powers / 2)),
    ),
    Fault(
        "exponent-sign",
        "positional_encoding",
        "positions are multiplied by 10000^(2i / d_model); the paper divides (§3.5)",
        "negate the exponent, or divide",
        each("angles", lambda ref, paper, positions, powers: paper(positions, -powers)),
    ),
    Fault(
        "frequencies-unpaired",
        "positional_encoding",
        "the sine and the cosine of a pair have different frequencies (§3.5)",
        "give columns 2i and 2i + 1 the same angle",
        each("sinusoids", _unpaired, partial(_unpaired, step=2)),
    ),
    Fault(
        "frequency-base",
        "positional_encoding",
        "the frequencies have a base other than 10,000, or are all the same (§3.5)",
        "use 10000^(2i / d_model), in floating point",
        each("angles", *(partial(_other_base, base) for base in (1, 100, 1000, 100_000))),
    ),
    Fault(
        "cosine-first",
        "positional_encoding",
        "sines and cosines have changed places (§3.5)",
        "put the sines in the even columns, counting from 0",
        each("sinusoids", _cosine_first),
    ),
    Fault(
        "numbered-from-one",
        "positional_encoding",
        "columns are counted from 1, which shifts the table and swaps sines with cosines (§3.5)",
        "count columns and positions from 0",
        [_FROM_ONE],
    ),
    Fault(
        "positions-by-batch",
        "positional_encoding",
        "the table is indexed by the place in the batch, not in the sentence (§3.5)",
        "index it by the length axis; the code may expect (length, batch, d_model)",
        each("positional_encoding", _by_batch_index),
    ),
    Fault(
        "table-not-cut",
        "positional_encoding",
        "the table is not cut to the input's length, or its rows are hard-coded, so only one "
        "length works (§3.5)",
        "add its first `length` rows",
        signs=seen_in("POS-1", "GEN-1", when=_one_length_only),
    ),
    Fault(
        "angles-imprecise",
        "positional_encoding",
        "positions or angles are computed in half precision, which cannot tell late positions "
        "apart (§3.5)",
        "compute the table in float32, and cast the result",
        signs=seen_in(
            "POS-1",
            saying="differs",
            when=lambda seen: not seen.is_precise and seen.holds_in_float32(),
        ),
    ),
    Fault(
        "table-not-cast",
        "positional_encoding",
        "a table or another constant keeps its own dtype when the module is cast",
        "register it as a buffer",
        signs=[
            *seen_in(
                "GEN-2", when=lambda seen: seen.candidate.component.name == "positional_encoding"
            ),
            *seen_in(
                "GEN-1",
                "GEN-5",
                "MHA-1",
                "ENC-1",
                "DEC-1",
                "MOD-1",
                saying="^raises.*(same dtype|scalar type|mixed dtype)",
                when=lambda seen: seen.holds_in_float32(),
            ),
        ],
    ),
    Fault(
        "odd-width",
        "positional_encoding",
        "an odd d_model crashes with an error that does not say so",
        "cut the cosines to d_model // 2 columns, or refuse an odd width by name",
        signs=seen_in("POS-2", saying="^raises"),
    ),
)
