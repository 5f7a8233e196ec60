"""One part that departs from all the others of its kind, such as a norm with a default eps."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.tracing.graph import Place

Naming = Callable[[Hashable, Hashable], str]
"""From the odd value and the usual one to the fault that this is, or to nothing."""


def judge_siblings(
    trait: str,
    values: Sequence[tuple[Hashable, Place]],
    ledger: Ledger,
    fault: Naming = lambda odd, usual: "",
    ends_may_differ: bool = False,
) -> None:
    """Where layers of two kinds take turns, a short model has one of them only first or last."""
    counts = Counter(value for value, _ in values).most_common()
    if len(values) < 3:
        return
    odd = [index for index, (value, _) in enumerate(values) if value != counts[0][0]]
    # The two sub-layers of one layer count as one departure, in a model that is deep enough.
    is_alone = len(odd) == 1 or (len(odd) == 2 == odd[1] - odd[0] + 1 and len(values) >= 6)
    if not is_alone or (ends_may_differ and odd[0] in (0, len(values) - 1)):
        ledger.holds("MOD-5")
        return
    for value, place in (values[index] for index in odd):
        if ledger.has_finding_at(place):
            continue  # That finding says more, and may have spoilt this measurement.
        message = f"{trait} is {value} here, and {counts[0][0]} in the {counts[0][1]} others"
        faults = filter(None, [fault(value, counts[0][0])])
        ledger.differs("MOD-5", message, place, *faults, choice=("layers", "mixed"))
