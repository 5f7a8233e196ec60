"""Corpus BLEU, with the tokenisation and smoothing that sacreBLEU uses by default."""

import math
import re
import string
from collections import Counter
from collections.abc import Callable, Sequence

ORDERS = (1, 2, 3, 4)

_ENTITIES = {"&quot;": '"', "&amp;": "&", "&lt;": "<", "&gt;": ">"}
_ALWAYS_APART = "".join(mark for mark in string.punctuation if mark not in "'-.,")


def tokenise_13a(line: str) -> list[str]:
    """Punctuation stands apart, except apostrophes, hyphens in words and marks in numbers."""
    line = line.rstrip().replace("<skipped>", "").replace("-\n", "").replace("\n", " ")
    for entity, character in _ENTITIES.items():
        line = line.replace(entity, character)
    line = re.sub(f"([{re.escape(_ALWAYS_APART)}])", r" \1 ", f" {line} ")
    line = re.sub(r"([^0-9])([.,])", r"\1 \2 ", line)
    line = re.sub(r"([.,])([^0-9])", r" \1 \2", line)
    return re.sub(r"([0-9])-", r"\1 - ", line).split()


def ngrams(words: Sequence[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[i : i + n]) for i in range(len(words) - n + 1))


def clipped_matches(words: Sequence[str], references: Sequence[Sequence[str]], n: int) -> int:
    """An n-gram counts at most as often as it occurs in any one reference."""
    allowed: Counter[tuple[str, ...]] = Counter()
    for reference in references:
        allowed |= ngrams(reference, n)
    return (ngrams(words, n) & allowed).total()


def closest_length(words: Sequence[str], references: Sequence[Sequence[str]]) -> int:
    """The shorter on a tie."""
    return min(map(len, references), key=lambda length: (abs(length - len(words)), length))


def brevity_penalty(length: int, reference_length: int) -> float:
    return math.exp(min(0, 1 - reference_length / length))


def precisions(matches: Sequence[int], totals: Sequence[int]) -> list[float]:
    """The j-th order that has no match is given 1 / 2^j of one."""
    result, credit = [], 1.0
    for matched, total in zip(matches, totals, strict=True):
        credit /= 1 if matched else 2
        result.append((matched or credit) / total)
    return result


def bleu(
    hypotheses: Sequence[str],
    references: Sequence[Sequence[str]],
    tokenise: Callable[[str], list[str]] = tokenise_13a,
) -> float:
    """From 0 to 100. `references` holds whole translations, each as long as `hypotheses`."""
    segments = [
        (tokenise(hypothesis), [tokenise(line) for line in lines])
        for hypothesis, *lines in zip(hypotheses, *references, strict=True)
    ]
    matches = [sum(clipped_matches(*segment, n) for segment in segments) for n in ORDERS]
    totals = [sum(max(0, len(words) - n + 1) for words, _ in segments) for n in ORDERS]
    if not any(matches) or not all(totals):
        return 0.0
    penalty = brevity_penalty(totals[0], sum(closest_length(*segment) for segment in segments))
    return 100 * penalty * math.exp(sum(map(math.log, precisions(matches, totals))) / len(ORDERS))
