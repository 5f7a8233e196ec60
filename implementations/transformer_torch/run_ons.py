"""Finding where sentences meet with no stop between them, as captions and headings do.

A naive Bayes model, learned from the training lines, weighs each gap by the words on its two sides
and by the lengths of the sentences that it would leave.
"""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_EVIDENCE = 3.5
"""The log-odds that a cut must have: about one sentence in thirty is taken to lack its stop."""
_LEAST_COUNT = 3
_LEAST_SPREAD = 0.25
_LOOK_BACK = 32
"""The most gaps that a sentence may span, unless it starts the text. It bounds the work."""


@dataclass(frozen=True)
class RunOns:
    openers: Mapping[str, float]
    """For a word, how much it raises the log-odds that a sentence starts with it."""
    closers: Mapping[str, float]
    """The same for the end of a sentence."""
    log_length: float
    """The mean logarithm of a sentence's number of words."""
    spread: float
    """Its standard deviation."""

    @classmethod
    def learn(cls, lines: Sequence[str]) -> "RunOns":
        texts = [words for line in lines if (words := _words(line))]
        every = Counter(itertools.chain.from_iterable(texts))
        firsts, lasts = (Counter(words[place] for words in texts) for place in (0, -1))
        usual = (len(texts) + 1) / (every.total() + 2)

        def lift(count: int, word: str) -> float:
            share = (count + 2 * usual) / (every[word] + 2)
            return round(math.log(share / (1 - share) * (1 - usual) / usual), 2)

        lengths = [math.log(len(words)) for words in texts] or [0.0]
        return cls(
            {word: lift(n, word) for word, n in firsts.items() if n >= _LEAST_COUNT},
            {
                word: lift(lasts[word], word)
                for word, n in every.items()
                if lasts[word] or n >= _LEAST_COUNT
            },
            statistics.fmean(lengths),
            max(_LEAST_SPREAD, statistics.pstdev(lengths)),
        )

    def sentences(self, text: str) -> list[str]:
        """The likeliest way to cut it, by the Viterbi algorithm. Most texts stay whole."""
        words = _words(text)
        gaps = {
            place: opens + (_look_up(self.closers, words[place - 1]) or 0) - _EVIDENCE
            for place in range(1, len(words))
            if (opens := _look_up(self.openers, words[place])) is not None
        }
        if not gaps:
            return [text]
        places, best, previous = [0], {0: 0.0}, {}
        for end in (*gaps, len(words)):
            score, previous[end] = max(
                (best[start] + self._log_density(end - start), start)
                for start in (0, *places[-_LOOK_BACK:])
            )
            best[end] = score + gaps.get(end, 0)
            places.append(end)
        starts = [previous[len(words)]]
        while starts[-1]:
            starts.append(previous[starts[-1]])
        spans = itertools.pairwise([*reversed(starts), None])
        whole = text.split()
        return [" ".join(whole[start:end]) for start, end in spans]

    def _log_density(self, length: int) -> float:
        """Log-normal, but with a short tail: a model fails on a line far longer than it knows."""
        distance = (math.log(length) - self.log_length) / self.spread
        excess = max(0, length - math.exp(self.log_length + 4 * self.spread))
        scale = length * self.spread * math.sqrt(2 * math.pi)
        return -(distance**2) / 2 - math.log(scale) - excess


def _words(text: str) -> list[str]:
    return text.rstrip(" .!?。！？").split()


def _look_up(table: Mapping[str, float], word: str) -> float | None:
    return table.get(word, table.get(word.lower()))
