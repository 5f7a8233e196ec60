"""The label-smoothed loss."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.attempts import Binding, Failures, best, builds
from transformer_conformance.binding.bench import BATCH, LENGTH
from transformer_conformance.binding.call import returned_arrays
from transformer_conformance.binding.entries import entry_for, refusals
from transformer_conformance.binding.recipe import (
    PROBE,
    Built,
    Recipe,
    Subject,
    Value,
    assignments,
    describe,
)
from transformer_conformance.discovery.kinds import says
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.records.dtypes import DTYPES
from transformer_conformance.records.exceptions import Raised, Uninformative, Unverifiable
from transformer_reference.training import log_softmax
from transformer_spec import PAD

_SHAPES = ("tokens, vocabulary", "batch, length, vocabulary", "batch, vocabulary, length")
_TARGET = (
    r"(?!.*(pad|smooth|idx|size|vocab)).*\b(targets?|trg|tgt|gold|labels?|true|truth|real)\b.*"
)
_USUAL_SMOOTHING = 0.1


@dataclass(frozen=True)
class _Way:
    recipe: Recipe
    roles: Mapping[str, Value]
    shape: str
    scores: str
    shifts: bool = False
    """Whether it pairs each position's logits with the next position's target."""

    def __call__(self, logits: Any, target: Any, smoothing: float) -> Any:
        config = replace(PROBE, vocab_size=logits.shape[-1], smoothing=smoothing)
        with refusals():
            built = self.recipe.build(config)
        library = built.library
        if self.shifts:
            join = library.namespace.concatenate
            logits, target = join([logits, logits[:, :1]], 1), join([target[:, :1], target], 1)
        if self.scores != "logits":
            logits = logits.log_softmax(-1) if library.name == "torch" else log_softmax(logits)
            logits = library.namespace.exp(logits) if self.scores == "probabilities" else logits
        if self.shape == _SHAPES[0]:
            logits, target = logits.reshape(-1, config.vocab_size), target.reshape(-1)
        elif self.shape == _SHAPES[2]:
            logits = library.rearranged(logits, 1, 2)
        values = {"query": logits, "target": target, "mask": target != PAD}
        given = {n: values[r] for n, r in self.roles.items() if isinstance(r, str) and r in values}
        result = built.call(self.roles, given)
        scalars = (x for x in returned_arrays(library, result) if not x.shape)
        return next(scalars, result[0] if isinstance(result, tuple) else result)


def bind_loss(subject: Subject) -> Binding:
    failures = Failures(subject)
    return best(failures, _bindings(failures))


def _bindings(failures: Failures) -> Iterator[Binding]:
    subject, library = failures.subject, failures.subject.library
    rng, dtype = np.random.default_rng(0), DTYPES[library.dtypes[0]]
    logits = library.array(rng.standard_normal((BATCH, LENGTH, PROBE.vocab_size)), dtype)
    target = library.array(rng.integers(1, PROBE.vocab_size, (BATCH, LENGTH)), dtype)
    for built in builds(failures):
        for roles in _roles(subject, built):
            # Feeding log-probabilities to code that is meant for logits would hide its faults.
            first = next((name for name, role in roles.items() if role == "query"), "")
            normalises = r"soft ?max|cross entropy|logsumexp|^exp$"
            raw = hints.matches(".*logit.*", first) or says(
                normalises, subject.definition.all_mentions
            )
            forms = (
                ["logits"]
                if raw and "prob" not in first
                else ["log-probabilities", "probabilities"]
            )
            for shape, scores in itertools.product(_SHAPES, forms):
                way = _Way(built.recipe, roles, shape, scores)
                try:
                    with target_code():
                        value = library.numpy(way(logits, target, _USUAL_SMOOTHING))
                except Raised as error:
                    failures.note(f"{built.recipe}({describe(roles)})", error, built.recipe.guessed)
                    continue
                if not value.shape:
                    other = library.namespace.concatenate([logits[:, :-1], logits[:, :1]], 1)
                    with target_code():
                        unread = value == library.numpy(way(other, target, _USUAL_SMOOTHING))
                    way = replace(way, shifts=bool(unread) and shape != _SHAPES[0])
                    yield Binding(_entry(way), built.recipe, not np.isfinite(value))


def _roles(subject: Subject, built: Built) -> Iterator[dict[str, Value]]:
    own = built.parameters()
    keywords = re.findall(r"kwargs\['(\w+)'\]", subject.definition.code)
    own += [Parameter(name, Parameter.KEYWORD_ONLY) for name in dict.fromkeys(keywords)]
    free = [p.name for p in own if p.default is p.empty and p.name not in subject.pinned]
    named = [name for name in free if hints.matches(_TARGET, name)]
    target = (named or free[1:])[:1]
    scores = [name for name in free if name not in target][:1]
    arrays = dict.fromkeys(scores, "query") | dict.fromkeys(target, "target")
    arrays |= {name: "mask" for name in free if hints.matches(hints.MASK, name)}
    for values, _ in assignments(subject, [p for p in own if p.name not in arrays]):
        yield {**arrays, **values}


def _entry(way: _Way) -> Any:
    definition, taken = way.recipe.subject.definition, way.recipe.taken
    fixed = "smoothing" not in taken
    if fixed and not re.search(r"\b0\.1\b", definition.code):
        raise Unverifiable("its smoothing cannot be set; write an adapter")
    pads = (
        "pad" in taken
        or "mask" in way.roles.values()
        or re.search("pad|ignore|!= 0", definition.code)
    )

    def make(logits: Any, target: Any, smoothing: float) -> Any:
        if fixed and smoothing != _USUAL_SMOOTHING:
            raise Uninformative(f"its smoothing is always {_USUAL_SMOOTHING}")
        if not pads and (target == PAD).any():
            raise Uninformative("it has no way to be told of padding")
        return way(logits, target, smoothing)

    called = f"({describe(way.roles)}); ({way.shape})".replace("=query", f"={way.scores}")
    called += "; shifts the targets itself" * way.shifts
    return entry_for(way.recipe, "label_smoothed_loss", make, called)
