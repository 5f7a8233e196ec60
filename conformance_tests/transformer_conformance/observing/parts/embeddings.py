"""The two ends of a model: the embedding's gain, the table of positions, and the output matrix."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import torch

from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.attention_form import Padding
from transformer_conformance.observing.parts.comparing import Sample, dtype_of, forms_of, tidy
from transformer_conformance.observing.parts.sums import Sum
from transformer_conformance.observing.tracing.graph import Place
from transformer_conformance.observing.tracing.taps import Lookup, Tap
from transformer_reference.substitution import Reference
from transformer_reference.variants import reference_for
from transformer_spec.variants import VARIANTS, Choices

_TABLE_FAULTS = (
    "exponent-doubled",
    "exponent-halved",
    "exponent-sign",
    "frequencies-unpaired",
    "frequency-base",
    "cosine-first",
    "numbered-from-one",
    "positions-by-batch",
    "gain-after-positions",
)


def judge_constant(added: Sum, padding: Padding, has_tokens: bool, ledger: Ledger) -> str:
    """Of a sum that adds a constant. Gives the kind of positions that it is, if it is any."""
    assert added.constant is not None
    table, stretch = added.constant, added.stretch
    table = _for_one_sample(table) if ledger.has_several_samples else table
    is_real = ~padding.get(len(table), np.zeros(len(table), bool))

    def formula(ref: Reference, x: Any) -> Any:
        return ref.positional_encoding({}, x)[0][is_real]

    # The reference rounds its table once, so it is added to something as large as itself.
    ones = np.ones((1, *table.shape))
    sample = Sample([ones], (table.numpy() + 1)[is_real], dtype_of(stretch.dtype))
    for choices in _layouts():
        if sample.matches(formula, reference_for(choices)):
            ledger.holds("POS-1")
            for name, value in choices.items():
                ledger.chooses(name, value)
            return "sinusoids"
    if stretch.parameters:
        if (table == table[0]).all():
            return ""  # A bias, or the vector of the only segment.
        ledger.holds("POS-1")
        ledger.chooses("positions", "learned")
        return "learned positions"

    difference = sample.difference(formula)
    message = f"the table of positions: {sample.described(difference)}"
    alone = Sample([0 * ones], table.numpy()[is_real], sample.dtype)
    for choices, (fault, form) in product(_layouts(), list(forms_of(_TABLE_FAULTS))):
        # A wrong table may have angles so large that float32 loses their last digits.
        if alone.error(formula, reference_for(choices, form)) < 2e-2 + 8 * sample.dtype.roundoff:
            ledger.breaks("POS-1", message, stretch.place, fault)
            return "sinusoids"
    if has_tokens:
        ledger.differs("POS-1", message, stretch.place, choice=("position_table", "other"))
    else:
        ledger.cannot_judge("a fixed table of another kind", stretch.place)
    return "a fixed table"


def _for_one_sample(table: torch.Tensor) -> torch.Tensor:
    """A model that takes only its example's batch repeats the table for each sample."""
    lengths = (n for n in range(2, len(table)) if len(table) % n == 0)
    return next((table[:n] for n in lengths if torch.equal(table[n:], table[:-n])), table)


def _layouts() -> Iterator[Choices]:
    for offset, layout in product(VARIANTS["position_offset"].values, VARIANTS["positions"].values):
        if layout != "learned":
            yield {"positions": layout, "position_offset": offset}


def judge_gain(
    lookup: Lookup, gain: float, beside_sinusoids: bool, place: Place, ledger: Ledger
) -> None:
    width = lookup.output.width
    tolerance = max(1e-5, 2 * torch.finfo(lookup.output.dtype).eps)
    powers = {0.5: "", 0.0: "gain-missing", 1.0: "gain-twice", -0.5: "gain-inverted"}
    fault = next(
        (f for p, f in powers.items() if math.isclose(gain, width**p, rel_tol=tolerance)), None
    )
    message = f"embeddings are multiplied by {gain:.4g}, where √{width} is {math.sqrt(width):.4g}"
    if fault == "" or (fault == "gain-missing" and not beside_sinusoids):
        ledger.holds("EMB-1")
        ledger.chooses("embedding_gain", "absent" if fault else "lookup")
    elif fault == "gain-missing":
        ledger.differs("EMB-1", message, place, fault, choice=("embedding_gain", "absent"))
    elif fault and not (ledger.is_published or ledger.is_configured(gain)):
        ledger.breaks("EMB-1", message, place, fault)
    else:
        choice = "embedding_multiplier", tidy(gain, tolerance)
        ledger.differs("EMB-1", message, place, choice=choice, constant=gain)


def judge_tying(head: Tap, lookups: list[Lookup], ledger: Ledger) -> str:
    """Of the last product: tied, untied, or nothing if it gives no score for each token."""
    # A table of two segments is no vocabulary, even beside a head for two classes.
    least = min(16, max(x.table.shape[0] for x in lookups))
    tables = [x.table for x in lookups if least <= x.table.shape[0] == head.output.width]
    if not tables:
        return ""
    if any(table.node.parameters & head.weight.node.parameters for table in tables):
        ledger.chooses("embedding_tying", "tied")
        return "tied"
    if any(torch.equal(table.value.T, head.weight.value) for table in tables):
        message = "the output matrix equals the embeddings, but is a copy that training will change"
        ledger.differs("MOD-1", message, head.step.place, choice=("embedding_tying", "untied"))
    else:
        ledger.chooses("embedding_tying", "untied")
    return "untied"
