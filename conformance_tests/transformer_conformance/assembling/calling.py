"""Finding a call of a whole model that goes through.

Each argument starts at the likeliest of its candidates. While the call raises, the one change
that takes it furthest is made.
"""

from collections.abc import Iterator
from inspect import Parameter

import torch

from transformer_conformance.assembling.arguments import (
    Argument,
    Arguments,
    Counting,
    Mask,
    Sequence,
    candidates,
    is_named_a_sequence,
    sequences_for,
)
from transformer_conformance.assembling.probe import THROUGH, WITH_NAN, Probe, moved
from transformer_conformance.binding import hints
from transformer_conformance.binding.hints import Fixed
from transformer_conformance.binding.layouts import (
    BATCH_FIRST,
    LAYOUTS,
    ONE_SAMPLE,
    SEQUENCE_FIRST,
    UNBATCHED,
    Layout,
)
from transformer_conformance.binding.pins import Pin
from transformer_conformance.binding.recipe import parameters_of

LENGTHS = (44, 40)
"""Of the first sequence and of any other. Unlike lengths show which of them a mask hides."""

_OTHER_LENGTHS = ((40, 40), (14, 12), (7, 6))
_MOST_CALLS = 400
_PINNED: dict[object, Argument] = {
    "causal": Fixed(True),
    **dict.fromkeys(("need_weights", "training"), Fixed(False)),
}


class Caller:
    def __init__(self, probe: Probe, pin: Pin, heads: int, sizes: list[int]) -> None:
        """`sizes` are the numbers that the model was built with."""
        self._probe, self._pin, self._heads, self._sizes = probe, pin, heads, sizes
        self.parameters = parameters_of(probe.model.forward) or []
        self._batch = 2 if heads == 3 else 3

    def find(self) -> Arguments | None:
        """In the first layout that keeps the samples apart, or else in the first that runs."""
        if not self.parameters:
            return None
        if pinned := self._pin.layout:
            return self._climb(LAYOUTS[pinned], LENGTHS)
        # A model with room for few positions takes many short samples, and so seems to run too.
        exchanged = None
        for lengths in (LENGTHS, *_OTHER_LENGTHS):
            usual = self._climb(BATCH_FIRST, lengths)
            if usual and self._keeps_samples_apart(usual):
                return usual
            other = self._climb(SEQUENCE_FIRST, lengths)
            if other and self._keeps_samples_apart(other):
                return other
            exchanged = exchanged or other
            lone = (self._climb(layout, lengths) for layout in (ONE_SAMPLE, UNBATCHED))
            if found := usual or next(filter(None, lone), None):
                return found
        return exchanged

    def find_at(self, length: int) -> Arguments | None:
        return self._climb(BATCH_FIRST, (length, length), most=1)

    def reaching_more(self, arguments: Arguments) -> Arguments:
        """With each optional sequence that brings further parameters into use."""
        probe = self._probe
        used = probe.sight(arguments).parameters
        for name in self.left_at_none(arguments):
            if used >= dict(probe.model.named_parameters()).keys() or hints.matches(
                hints.MASK, name
            ):
                continue
            first, *others = arguments.sequences
            fitting = list(sequences_for(probe.model, min(arguments.length(first), LENGTHS[1]), []))
            tried: list[Argument] = [*fitting[:1], Counting(first, 0), *fitting[2:4]]
            for argument in [Counting(first, 0)] if others else tried:
                other = arguments.but(name, argument)
                if (
                    probe.progress(other) == THROUGH
                    and (now := probe.sight(other).parameters) > used
                ):
                    arguments, used = other, now
                    break
        return arguments

    def left_at_none(self, arguments: Arguments) -> list[str]:
        values = {p.name: arguments.given.get(p.name, Fixed(p.default)) for p in self.parameters}
        pinned = [name for name, role in self._pin.arguments.items() if role != "mask"]
        return [name for name, x in values.items() if x == Fixed(None) and name not in pinned]

    def _climb(
        self, layout: Layout, lengths: tuple[int, int], most: int = _MOST_CALLS
    ) -> Arguments | None:
        options = dict(self._options(lengths))
        required = [p.name for p in self.parameters if p.default is p.empty]
        start = {
            name: own[0]
            for name, own in options.items()
            if name in (*required, self.parameters[0].name, *self._pin.arguments)
        }
        best = Arguments(start, 1 if layout.one_by_one else self._batch, self._heads, layout)
        if not best.sequences:
            return None
        furthest, calls, is_stuck = self._probe.progress(best), 1, False
        while furthest != THROUGH and not is_stuck:
            is_stuck = True
            for name, own in options.items():
                for other in (best.but(name, x) for x in own if x != best.given.get(name)):
                    if furthest == THROUGH or (calls := calls + 1) > most or not other.sequences:
                        break
                    if (progress := self._probe.progress(other)) > furthest:
                        best, furthest, is_stuck = other, progress, False
        return best if furthest >= WITH_NAN else None

    def _options(self, lengths: tuple[int, int]) -> Iterator[tuple[str, list[Argument]]]:
        model, pin, first = self._probe.model, self._pin, self.parameters[0].name
        own, others = (list(sequences_for(model, n, self._sizes)) for n in lengths)
        named = [p.name for p in self.parameters[1:] if is_named_a_sequence(p.name)]
        for parameter in self.parameters:
            name, role = parameter.name, pin.arguments.get(parameter.name)
            nearest = named[0] if named and hints.matches(hints.TARGET, name) else first
            if isinstance(role, Fixed) or role in _PINNED:
                yield name, [role if isinstance(role, Fixed) else _PINNED[role]]
            elif form := pin.masks.get(name):
                yield name, [Fixed(None), Mask(form, nearest, nearest)]
            elif name == first or role in ("query", "key", "value"):
                yield name, [*(own if name == first else others)]
            elif role == "mask":
                yield name, candidates(parameter.replace(name="mask"), [], first, nearest)
            elif parameter.default is Parameter.empty:
                yield name, candidates(parameter, others, first, nearest)
            elif parameter.default is None:
                yield name, candidates(parameter, others[:4], first, nearest)

    def _keeps_samples_apart(self, arguments: Arguments) -> bool:
        """Other contents in one sample move no more than its share of the output."""
        name, x = next(iter(self._probe.example(arguments).items()))
        if not isinstance(arguments.given[name], Sequence):
            return True
        other, axis = x.clone(), int(arguments.layout is SEQUENCE_FIRST)
        other.select(axis, 0).copy_(x.select(axis, 1))
        before, after = (self._probe.output(arguments, {name: y}) for y in (x, other))
        if before is None or after is None or before.shape != after.shape:
            return True
        # With the axes exchanged, one position of every sample has changed. Under a causal mask
        # that moves all the later ones, since it is the first.
        return float(moved(before, after).to(torch.float32).mean()) < 1 / arguments.batch + 0.1
