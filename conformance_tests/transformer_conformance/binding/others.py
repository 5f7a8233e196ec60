"""BLEU and checkpoint averaging, in the few ways in which code commonly offers them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.attempts import Binding
from transformer_conformance.binding.entries import entry_for
from transformer_conformance.binding.hints import Fixed
from transformer_conformance.binding.recipe import PROBE, Recipe, Subject
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.records.dtypes import FLOAT32
from transformer_conformance.records.exceptions import Raised, Uninformative, Unverifiable

_ADAPTER = "write an adapter (see docs/adapters.md)"
_CORPUS = ["a b c d e f", "g h i j k"]


def _first(
    subject: Subject, component: str, ways: Iterator[tuple[str, Any, Callable[[], bool]]]
) -> Binding:
    """Each way is a description, a function for the protocol, and a probe that it has to pass."""
    recipe = Recipe(subject, {})
    for called, make, works in ways:
        try:
            with target_code():
                if not works():
                    continue
        except Raised as error:
            if error.is_fatal:
                raise
            continue
        unsure = f"it differs from the spec's in no known way, as a variant might; {_ADAPTER}"
        return Binding(
            entry_for(recipe, component, make, called, tentative=unsure * (component == "bleu")),
            recipe,
        )
    raise Unverifiable(f"no usual way of calling it goes through; {_ADAPTER}")


def _call(subject: Subject, *values: Any) -> Any:
    """With `values` for its first arguments."""
    built = Recipe(subject, {}).build(PROBE)
    names = [parameter.name for parameter in built.parameters()]
    if hints.matches(r".*(ref|target|truth|label|gold).*", names[0]) and len(values) == 2:
        values = values[::-1]
    return built.call({name: Fixed(value) for name, value in zip(names, values, strict=False)}, {})


def bind_bleu(subject: Subject) -> Binding:
    def score(
        split: bool, several: bool, scale: int, hypotheses: Sequence[str], references: Any
    ) -> float:
        if len(references) > 1 and not several:
            raise Uninformative("it takes one reference")
        form = str.split if split else str
        each = [[form(line) for line in lines] for lines in zip(*references, strict=True)]
        return scale * float(
            _call(subject, [*map(form, hypotheses)], each if several else [r[0] for r in each])
        )

    def ways() -> Iterator[Any]:
        for split, several, scale in itertools.product((False, True), (False, True), (1, 100)):
            make = partial(score, split, several, scale)
            longer = [f"{line} x" for line in _CORPUS]
            # Code that reads letters for tokens, or one sentence for a corpus, misses this value.
            expected = 100 * np.exp(1 - 13 / 11)
            called = f"a corpus of {'tokens' if split else 'lines'}; up to {100 // scale}"
            yield called, make, lambda m=make, r=longer, e=expected: abs(m(_CORPUS, [r]) - e) < 0.5

    return _first(subject, "bleu", ways())


def bind_average(subject: Subject) -> Binding:
    def make(checkpoints: Any) -> Any:
        return _call(subject, checkpoints)

    def works() -> bool:
        return "w" in make([{"w": subject.library.array(np.ones(2), FLOAT32)} for _ in range(2)])

    return _first(subject, "checkpoint_average", iter([("a list of dictionaries", make, works)]))
