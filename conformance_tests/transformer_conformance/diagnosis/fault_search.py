"""Which catalogued faults, under which variants, reproduce a wrong output."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from transformer_conformance.checks import COMPONENTS
from transformer_conformance.diagnosis.probes import Explanation, Probes, searchable
from transformer_conformance.diagnosis.variant_search import free_variants
from transformer_conformance.faults import FAULTS
from transformer_conformance.faults.fault import Form
from transformer_conformance.harness.candidate import Candidate
from transformer_conformance.harness.component import Check, Component
from transformer_conformance.harness.draw import Regime
from transformer_conformance.harness.trial import Trial
from transformer_conformance.oracle.budget import OUTPUT_UNITS
from transformer_spec.variants import Choices

_MOST_FAULTS, _MOST_CHANGES, _KEPT, _FITTED = 3, 6, 3, 8
_PROGRESS = 0.8
"""The search gives up once two changes have not cut the distance to this share."""
_FAR = 0.1
"""A relative distance that rounding never explains, which saves computing a budget."""


@dataclass(frozen=True)
class Diagnosis:
    choices: Choices
    faults: tuple[tuple[str, int], ...] = ()
    """Each fault's id, and which of its forms."""

    @property
    def ids(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.faults)

    def explanation(self) -> Explanation:
        forms: list[Form] = [FAULTS[name].forms[form] for name, form in self.faults]
        return Explanation(self.choices, tuple(change for form in forms for change in form))


def diagnose(
    candidate: Candidate,
    check: Check,
    make_trial: Callable[[Regime], Trial],
    choices: Choices,
    parts: Sequence[Diagnosis],
) -> Diagnosis | None:
    """Faults that reproduce a few outputs. The caller has to confirm them on fresh cases."""
    component = COMPONENTS[candidate.component.name]
    free = [name for name in free_variants(candidate, choices) if name in choices]
    searches = [
        s for s in component.searches if not any(need(candidate, choices) for need in s.needs)
    ]
    regimes = [
        *check.telling,
        *(regime for search in searches[:1] for regime in search.probes),
    ]
    probes = Probes.of(regimes, make_trial)
    return search_faults(probes, component, choices, free, parts) if probes.seen else None


def search_faults(
    probes: Probes,
    component: Component,
    choices: Choices,
    free: Sequence[str],
    parts: Sequence[Diagnosis],
) -> Diagnosis | None:
    """A beam search that adds one fault or changes one of the `free` variants at a time.

    It also starts from what is known of the component's `parts`.
    """
    start = Diagnosis(choices)
    known = {
        n: value
        for part in parts
        for n, value in part.choices.items()
        if n in free and value != "learned"
    }
    inherited = tuple(sorted({name: form for part in parts for name, form in part.faults}.items()))
    beam, tried = [start, Diagnosis({**choices, **known}, inherited)], set[str]()

    most = max(_MOST_FAULTS, len(inherited) + 2)
    distances: dict[str, float] = {}

    def distance(diagnosis: Diagnosis) -> float:
        if repr(diagnosis) not in distances:
            distances[repr(diagnosis)] = probes.distance(diagnosis.explanation())
        return distances[repr(diagnosis)]

    def fits(diagnosis: Diagnosis) -> bool:
        explanation = diagnosis.explanation()
        return probes.distance(explanation) < _FAR and probes.units(explanation) <= OUTPUT_UNITS

    def neighbours(diagnosis: Diagnosis) -> Iterator[Diagnosis]:
        for name in free:
            for value in searchable(name, diagnosis.choices[name]):
                changed = {**diagnosis.choices, name: value}
                if all(search.admits(changed) for search in component.searches):
                    yield Diagnosis(changed, diagnosis.faults)
        for fault in FAULTS.values() if len(diagnosis.faults) < most else ():
            if fault.part in (component.name, *component.parts) and fault.id not in diagnosis.ids:
                for form in range(len(fault.forms)):
                    faults = tuple(sorted([*diagnosis.faults, (fault.id, form)]))
                    yield Diagnosis(diagnosis.choices, faults)

    nearest = [math.inf] * 2
    for _ in range(_MOST_CHANGES):
        beam.sort(key=distance)
        nearest.append(distance(beam[0]))
        if nearest[-1] > _PROGRESS * nearest[-3]:
            break
        # In a small component it is cheap to fit the numbers under each fault in turn.
        fitted = (
            Diagnosis(probes.fit_numbers(each.explanation(), free).choices, each.faults)
            for each in beam[: 1 if component.parts else _FITTED]
        )
        best = min(fitted, key=distance)
        if fits(best):
            return _pruned(best, choices, fits)
        fresh = {repr(d): d for old in (best, *beam[:_KEPT]) for d in neighbours(old)}
        beam = [diagnosis for key, diagnosis in fresh.items() if key not in tried]
        tried |= fresh.keys()
        if not beam:
            break
    return None


def _pruned(
    found: Diagnosis, start: Choices, fits: Callable[[Diagnosis], bool]
) -> Diagnosis | None:
    """The diagnosis without any fault or variant that the outputs can be explained without."""
    for fault in found.faults:
        fewer = Diagnosis(found.choices, tuple(other for other in found.faults if other != fault))
        found = fewer if fits(fewer) else found
    for name, value in start.items():
        plainer = Diagnosis({**found.choices, name: value}, found.faults)
        found = plainer if plainer != found and fits(plainer) else found
    return found if found.faults else None
