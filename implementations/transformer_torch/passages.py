"""Turning lines into what the model takes, and its output back into lines."""

import heapq
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from transformer_torch.alphabet import Alphabet, Reading
from transformer_torch.decoding.search import Hypothesis
from transformer_torch.splitting import cut, joined
from transformer_torch.text import normalise, shown
from transformer_torch.training_lines import TrainingLines
from transformer_torch.vocabulary import Vocabulary


class Translation(NamedTuple):
    text: str
    score: float
    """The log-probability over the length penalty; summed over a line's pieces."""


_Scored = TypeVar("_Scored", bound=Hypothesis | Translation)


@dataclass(frozen=True)
class Passage:
    """As much of a line as a training line held: usually one sentence."""

    reading: Reading
    pieces: list[list[int]]
    """Its ids: in one piece, unless it is too long or has nothing that the model can read."""


class Passages:
    def __init__(self, vocabulary: Vocabulary, usual: TrainingLines, longest: int) -> None:
        self._vocabulary, self._usual, self._longest = vocabulary, usual, longest
        self._alphabet = Alphabet(vocabulary, needs_letters=usual.worded)

    def of(self, lines: Sequence[str], *, split: bool = True) -> list[list[Passage]]:
        """Those of each line. Without `split`, a line is one passage."""
        texts = (self._usual.split(line) if split else [line] for line in map(normalise, lines))
        readings = [list(map(self._alphabet.read, line)) for line in texts]
        ids = iter(self._vocabulary.encode([each.text for line in readings for each in line]))
        return [
            [Passage(each, cut(next(ids), self._longest, self._vocabulary)) for each in line]
            for line in readings
        ]

    def translations(
        self, line: Sequence[Passage], found: Iterator[list[Hypothesis]], n: int
    ) -> list[Translation]:
        """The `n` best of a line. `found` gives the hypotheses of each piece in turn."""
        options = []
        for passage in line:
            best = _best_together([next(found) for _ in passage.pieces], n)
            options.append(
                [
                    Translation(passage.reading.restored(self._vocabulary.decode(tokens)), score)
                    for tokens, score in best
                ]
            )
        return [
            Translation(joined(option.text for option in chosen), score)
            for chosen, score in _best_choices(options, n)
        ]


def _best_together(pieces: Sequence[list[Hypothesis]], n: int) -> list[Hypothesis]:
    """The `n` best translations of a sentence, from those of its pieces."""
    return [
        Hypothesis([token for option in chosen for token in option.tokens], score)
        for chosen, score in _best_choices(pieces, n)
    ]


def _best_choices(parts: Sequence[Sequence[_Scored]], n: int) -> list[tuple[list[_Scored], float]]:
    """The `n` ways to take one option of each part that have the highest total score."""
    best: list[tuple[list[_Scored], float]] = [([], 0.0)]
    for options in parts:
        longer = [
            ([*taken, option], total + option.score) for taken, total in best for option in options
        ]
        best = heapq.nlargest(n, longer, key=operator.itemgetter(1))
    return best


def notices(lines: Sequence[list[Passage]], first: int) -> Iterator[str]:
    """What the user is told of lines that the model could not read as they were."""
    folded = []
    for number, line in enumerate(lines, first):
        if carried := [text for passage in line for _, text in passage.reading.carried]:
            yield f"line {number}: copied what the model cannot read: {shown(' '.join(carried))}"
        if any(passage.reading.is_folded for passage in line):
            folded.append(number)
    if folded:
        yield f"{_named(folded)}: read in lower case where the model does not know a capital"


def _named(numbers: Sequence[int]) -> str:
    """Such as "lines 1-3, 7"."""
    spans = []
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{'lines' if len(numbers) > 1 else 'line'} {', '.join(spans)}"
