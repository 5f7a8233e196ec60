"""Signs that two files are not the two sides of a translation."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from transformer_spec import InputError
from transformer_torch.text import normalise, shown

Files = tuple[Path, Path]
Pairs = Sequence[tuple[str, str]]

SAMPLE_PAIRS = 2000
"""As many as these tests look at."""

_CHARACTERS = 300
"""Of each line."""
_MARGIN = 0.3
"""In nats a trigram. Two samples of one language differ by far less, and two languages by more."""
_MOST = 0.8


def require_two_sides(files: Files, pairs: Pairs) -> None:
    """One table given as both sides would teach a model to copy its rows."""
    filled = [pair for pair in _spread(pairs) if pair[0].strip()]
    rows = [left for left, right in filled if left == right and "\t" in left.strip()]
    if len(rows) > _MOST * len(filled):
        raise InputError(
            f"{files[0]} and {files[1]} are the same tab-separated text, in {len(rows):,} of "
            f'{len(filled):,} lines tried, such as "{shown(rows[0].expandtabs(1))}"; give each '
            "column as a file of its own, as `cut -f1` and `cut -f2` write them"
        )


def require_same_direction(
    train_files: Files, train: Pairs, valid_files: Files, valid: Pairs
) -> None:
    """Each side of the validation text must be more like its own side of the training text."""
    sides = [_Trigrams(pair[side] for pair in _spread(train)) for side in (0, 1)]
    filled = [pair for pair in _spread(valid) if all(map(str.strip, pair))]
    wrong = [
        [
            pair[side]
            for pair in filled
            if sides[1 - side].likeness(pair[side]) > sides[side].likeness(pair[side]) + _MARGIN
        ]
        for side in (0, 1)
    ]
    evidence = [
        f"{len(lines):,} of {len(filled):,} lines tried in {valid_files[side]} are more like "
        f'{train_files[1 - side]} than {train_files[side]}, such as "{shown(lines[0])}"'
        for side, lines in enumerate(wrong)
        if len(lines) > _MOST * len(filled)
    ]
    # One side alone may be so by design, as where the training source is the noisier.
    is_one_text = len(filled) > 1 and all(source == target for source, target in filled)
    if len(evidence) == 2 or (evidence and is_one_text):
        problem = "look swapped against" if len(evidence) == 2 else "do not match"
        raise InputError(
            f"the --valid files {problem} the --train files: {'; '.join(evidence)}. "
            "Give the source and then the target to both"
        )


class _Trigrams:
    """How often each run of three characters occurs in a text."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._counts = Counter(trigram for line in lines for trigram in _trigrams(line))
        self._total = max(1, self._counts.total())

    def likeness(self, line: str) -> float:
        """The mean log-frequency of its trigrams. An unseen one costs the same in every text."""
        shares = [self._counts[trigram] / self._total + 1e-5 for trigram in _trigrams(line)]
        return sum(map(math.log, shares)) / max(1, len(shares))


def _trigrams(line: str) -> list[str]:
    text = f" {normalise(line[:_CHARACTERS]).lower()} "
    return [text[start : start + 3] for start in range(len(text) - 2)]


def _spread(pairs: Pairs) -> Pairs:
    return pairs[:: max(1, math.ceil(len(pairs) / SAMPLE_PAIRS))]
