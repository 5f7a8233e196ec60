"""Which variants or faults account for outputs that are given, where no more can be asked for."""

from collections.abc import Sequence

from transformer_conformance.diagnosis.fault_search import Diagnosis, search_faults
from transformer_conformance.diagnosis.probes import Explanation, Probes
from transformer_conformance.diagnosis.variant_search import explain_by_variants
from transformer_conformance.harness.component import Component
from transformer_conformance.oracle.budget import OUTPUT_UNITS
from transformer_conformance.oracle.evaluation import Formula
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import FLOAT32, Array, DType
from transformer_spec.variants import VARIANTS, Choices


def account_for(
    component: Component,
    formula: Formula,
    seen: Sequence[tuple[Case, Array]],
    dtype: DType,
    choices: Choices,
) -> Diagnosis | None:
    """With no faults, it is a variant. In half precision many causes fit, so none is named."""
    probes = Probes(seen, formula, dtype)
    if dtype.roundoff > FLOAT32.roundoff or len(probes.seen) < len(seen):
        return None
    free = [name for search in component.searches for name in search.variants]
    found = start = Explanation({name: VARIANTS[name].default for name in free} | dict(choices))
    for search in component.searches:
        found = explain_by_variants(probes, search, found, search.variants, on_cuda=False)
    if probes.units(found) <= OUTPUT_UNITS:
        return Diagnosis(found.choices)
    return search_faults(probes, component, start.choices, free, [])
