"""Softmax, with or without a mask."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from transformer_conformance.binding.attempts import Binding, Failures, best, builds
from transformer_conformance.binding.bench import BATCH, LENGTH
from transformer_conformance.binding.call import Call, MaskUse
from transformer_conformance.binding.entries import entry_for
from transformer_conformance.binding.first_call import call_roles
from transformer_conformance.binding.layouts import BATCH_FIRST, UNBATCHED
from transformer_conformance.binding.mask_forms import PER_QUERY
from transformer_conformance.binding.mask_search import sample_mask
from transformer_conformance.binding.recipe import Built, Subject
from transformer_conformance.discovery.kinds import says
from transformer_conformance.harness.interface import with_signature
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.records.dtypes import DTYPES, Array
from transformer_conformance.records.exceptions import Raised


def bind_softmax(subject: Subject) -> Binding:
    failures = Failures(subject)
    return best(failures, _bindings(failures))


def _bindings(failures: Failures) -> Iterator[Binding]:
    subject = failures.subject
    # Code that names no axis is meant for one vector.
    names_an_axis = says(r"^(axis|dim)$|soft ?max", subject.definition.mentions)
    for built in builds(failures):
        for roles, guessed in call_roles(subject, built.parameters(), 1):
            masks = {name: MaskUse() for name, role in roles.items() if role == "mask"}
            for rank in (3, 2, 1)[: 2 if names_an_axis else 3]:
                call = Call(roles, BATCH_FIRST if rank == 3 else UNBATCHED, masks)
                try:
                    yield _bind(built, call, rank)
                except Raised as error:
                    failures.note(call, error, guessed)


def _bind(built: Built, call: Call, rank: int) -> Binding:
    library, names = built.library, list(call.masks)[:1]
    scores = np.random.default_rng(0).standard_normal((BATCH, LENGTH, LENGTH))

    def run(call: Call, x: Any, mask: Any = None) -> Any:
        masks = {} if mask is None else {names[0]: library.numpy(mask) != 0}
        if not masks and names and not call.masks[names[0]].optional:
            masks = {names[0]: np.ones(tuple(x.shape), bool)}
        rows = x.reshape(-1, x.shape[-1]) if rank == 1 else x
        result = call.run(built, {"query": rows}, masks, {})
        return result.reshape(x.shape) if rank == 1 else result

    def probe(call: Call, mask: Array | None = None) -> Array:
        with target_code():
            return library.numpy(run(call, library.array(scores, DTYPES[library.dtypes[0]]), mask))

    graded = []
    for form in PER_QUERY if names and rank > 1 else ():
        other, mask = call.with_masks({names[0]: MaskUse(form, optional=False)}), sample_mask(form)
        with suppress(Raised):
            weights, free = probe(other, mask), probe(other)
            if weights.shape == mask.shape:
                hides = np.where(mask, weights > 0, weights < 1e-6).all()
                graded.append((bool(hides), bool(np.ptp(free) > 0), other))
    if graded:
        call = max(graded, key=lambda grade: grade[:2])[2]
        with suppress(Raised):
            probe(
                optional := call.with_masks(
                    {names[0]: replace(call.masks[names[0]], optional=True)}
                )
            )
            call = optional
    weights = probe(call)
    make = with_signature(
        lambda x, mask=None: run(call, x, mask), ["scores"], ["mask"] * bool(graded)
    )
    called = str(call) + "; one row at a time" * (rank == 1)
    normalised = weights.shape == scores.shape and np.allclose(
        weights.sum(-1), 1, atol=1e-4 + 4 * DTYPES[library.dtypes[0]].roundoff
    )
    # Calling a kernel one row at a time would hide what its programs do to each other.
    normalised |= library.runs_kernels and rank == 2 and not np.isclose(weights.sum(), 1, atol=0.01)
    entry = entry_for(built.recipe, "softmax", make, called)
    if _follow_the_exponential(weights, scores):  # Then a wrong sum is no reason for doubt.
        entry = replace(entry, tentative="")
    return Binding(entry, built.recipe, not normalised)


def _follow_the_exponential(weights: Array, scores: Array) -> bool:
    if weights.shape != scores.shape or not (weights > 0).all():
        return False
    return bool(np.ptp(np.log(weights) - scores, axis=-1).max() < 1e-3)
