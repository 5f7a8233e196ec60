"""Which named variants an implementation takes."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from transformer_conformance.checks import COMPONENTS
from transformer_conformance.diagnosis.probes import (
    CLEARLY_CLOSER,
    Explanation,
    Probes,
    probe,
    searchable,
)
from transformer_conformance.harness.candidate import SAMPLE, Candidate
from transformer_conformance.harness.component import Search
from transformer_conformance.harness.draw import DISTINCT
from transformer_conformance.harness.parameter_shapes import variants_of
from transformer_conformance.oracle.budget import OUTPUT_UNITS
from transformer_conformance.records.dtypes import DType
from transformer_conformance.records.exceptions import Uninformative, Violation
from transformer_spec.variants import VARIANTS, Choice, Choices

_EXACT_UNITS = 3
"""Probes that agree this well leave nothing for a variant to explain."""


def structural_choices(candidate: Candidate) -> dict[str, Choice]:
    """The variants that follow from which parameters it has."""
    name, own = candidate.component.name, candidate.parameter_names
    choices = {} if candidate.unmatched else variants_of(name, SAMPLE, own)
    if candidate.component.structure:
        choices |= candidate.component.structure(candidate)
    return choices | dict(candidate.entry.settled)


def free_variants(candidate: Candidate, choices: Choices) -> list[str]:
    """The variants that only its outputs can settle."""
    component = COMPONENTS[candidate.component.name]
    fixed = structural_choices(candidate) | {
        n: choices[n] for n in component.inherits if n in choices
    }
    settled = {name for name, value in fixed.items() if value != VARIANTS[name].default}
    return [
        name for search in component.searches for name in search.variants if name not in settled
    ]


def identify(
    candidate: Candidate, dtypes: Sequence[DType], inherited: Choices, expected: Choices
) -> Choices:
    """The value of each variant that concerns it, probed in the first of `dtypes` that it runs in.

    An `expected` value stays unless the outputs refute it.
    """
    component = COMPONENTS[candidate.component.name]
    choices = structural_choices(candidate) | dict(inherited)
    if candidate.unmatched:
        return choices
    runs = (
        d for d in dtypes if Probes.of([{}], partial(probe, candidate, choices, d, expected)).seen
    )
    dtype = next(runs, dtypes[-1])
    make_trial = partial(probe, candidate, choices, dtype, expected)
    if component.evident:
        with suppress(Violation, Uninformative):
            choices |= component.evident(make_trial(DISTINCT))
    free = free_variants(candidate, choices)
    if component.searches and "matmul_precision" in expected:
        choices["matmul_precision"] = expected["matmul_precision"]
    for search in component.searches:
        if any(need(candidate, choices) for need in search.needs):
            continue
        names = [name for name in search.variants if name in free]
        for name in names:
            value = expected.get(name, VARIANTS[name].default)
            choices[name] = value if value in searchable(name, value) else VARIANTS[name].default
        probes = Probes.of(search.probes, make_trial)
        on_cuda = candidate.library.device.startswith("cuda")
        choices |= explain_by_variants(
            probes, search, Explanation(dict(choices)), names, on_cuda
        ).choices
    if component.observe:
        with suppress(Violation, Uninformative):  # The checks will report it.
            choices |= component.observe(make_trial)
    searched = {name for search in component.searches for name in search.variants}
    return {name: v for name, v in choices.items() if name in searched or name not in inherited}


def explain_by_variants(
    probes: Probes, search: Search, start: Explanation, names: Sequence[str], on_cuda: bool
) -> Explanation:
    """The choices that reproduce the probes, or `start` if none do."""
    if not probes.seen or probes.units(start) <= _EXACT_UNITS:
        return start
    # One change at a time settles most code. A wrong number can blur a close discrete choice, and
    # the reverse, so the fit of the numbers alternates with the search.
    tried, singly = [], [[name] for name in (*names, *names)]
    for groups in (singly, [list(names)]):
        best = start
        # The first probe is one on which the numbers hardly show.
        for distance in (probes.first_distance, probes.distance):
            for group in groups if distance == probes.first_distance else singly:
                best = _nearest(distance, search, best, group)
            best = probes.fit_numbers(best, names)
            if probes.units(best) <= _EXACT_UNITS:
                return best
        tried.append(best)
    # A wrong discrete choice may have stood in for a number.
    best = min(*tried, probes.fit_numbers(start, names), key=probes.distance)
    options = [best, best.choosing({"matmul_precision": "tf32"})][: 1 + on_cuda]
    return next((option for option in options if probes.units(option) <= OUTPUT_UNITS), start)


def _nearest(
    distance: Callable[[Explanation], float],
    search: Search,
    best: Explanation,
    names: Sequence[str],
) -> Explanation:
    least = distance(best)
    for other in _alternatives(best, names):
        if search.admits(other.choices) and (closer := distance(other)) < CLEARLY_CLOSER * least:
            best, least = other, closer
    return best


def _alternatives(start: Explanation, names: Sequence[str]) -> list[Explanation]:
    """Every other choice of these variants, in order of how few of them change."""
    product = itertools.product(*(searchable(name, start.choices[name]) for name in names))
    changes = [dict(zip(names, values, strict=True)) for values in product]
    changes.sort(key=lambda change: sum(start.choices[name] != change[name] for name in names))
    return [start.choosing(change) for change in changes[1:]]
