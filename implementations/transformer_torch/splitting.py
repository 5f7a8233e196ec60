"""Cutting a line into sentences, and a sentence into pieces that the model can take."""

import itertools
from collections.abc import Iterable, Sequence

import regex
import sentencex

from transformer_spec import END
from transformer_torch.text import has_letters
from transformer_torch.vocabulary import Vocabulary

LANGUAGES = ("en", "de", "es", "fr", "it", "pt", "nl", "da", "fi", "pl", "sk", "ru", "bg", "el")
"""Whose abbreviations to respect. The rules for English also know the stops of other scripts."""

_QUOTE_OR_BRACKET = regex.compile(r"[\p{Quotation_Mark}\p{Ps}\p{Pe}`]")
_CLOSER = regex.compile(r'(["\p{Pe}”])(?: +|$)')
_ESCAPED_QUOTE = "&quot;"
"""As the Moses tokeniser writes it."""
_INNER_STOP = regex.compile(r"[\p{Sentence_Terminal}…][^\w\p{Sentence_Terminal}…]*\w")
_STOP_ALONE = regex.compile(r"(?<= )[.?!](?= )")
_QUESTION_OR_EXCLAMATION = regex.compile(r"[?!](?= )")
_UNSPACED_END = regex.compile(r"(?<! )[。！？][」』）]*$")
_CLEARLY_FEWER = 0.005
"""Mistakes a line; a smaller gain over the rules for English may be chance."""
_PAUSES = tuple(",;:，；：、")


def sentences(line: str, language: str = "en") -> list[str]:
    """They join to give the line, which has single spaces."""
    if not _INNER_STOP.search(line):
        return [line] if line else []
    plain = line.replace(_ESCAPED_QUOTE, '"'.ljust(len(_ESCAPED_QUOTE)))
    # The library ends a sentence at 。 always. At other stops it looks for an abbreviation, whose
    # stop a tokeniser would not have set apart, or for a capital, which a line may lack.
    plain = _STOP_ALONE.sub("。", plain)
    if plain.islower():
        plain = _QUESTION_OR_EXCLAMATION.sub("。", plain)
    ends = _ends(plain, language)
    # It keeps a quotation whole, however many sentences that has, and if it is never closed.
    unquoted = _QUOTE_OR_BRACKET.sub(" ", plain)
    for end in _ends(unquoted, language):
        stop = len(unquoted[:end].rstrip())
        if not _QUOTE_OR_BRACKET.match(plain, stop):
            ends.add(stop + 1 if plain.startswith(" ", stop) else stop)
    # Marks alone, or the number of an item in a list, are no sentence.
    spans = itertools.pairwise(sorted({0, *(_past_closers(plain, end) for end in ends), len(line)}))
    worded = [start for start, end in spans if has_letters(plain[start:end])]
    starts = [0, *worded[1:]]
    return [line[start:end] for start, end in itertools.pairwise([*starts, len(line)])]


def fitting_language(lines: Sequence[str]) -> str:
    """The one whose rules best keep each of these lines whole, and part it from the next."""
    inner = [line for line in lines if _INNER_STOP.search(line)]
    neighbours = list(itertools.pairwise(lines[:200]))

    def split(language: str) -> float:
        return sum(len(sentences(line, language)) > 1 for line in inner) / len(lines)

    def mistakes(language: str) -> float:
        missed = sum(not _parts(a, b, language) for a, b in neighbours)
        return split(language) + missed / max(1, len(neighbours))

    if (to_beat := split("en") - _CLEARLY_FEWER) <= 0:
        return "en"
    return min(["en", *(other for other in LANGUAGES if split(other) < to_beat)], key=mistakes)


def _parts(first: str, second: str, language: str) -> bool:
    ends = itertools.accumulate(map(len, sentences(f"{first} {second}", language)))
    return len(first) + 1 in ends


def _past_closers(line: str, end: int) -> int:
    """In tokenised text, a space comes between a stop and the marks that close its sentence."""
    while closer := _CLOSER.match(line, end):
        if closer[1] == '"' and line.count('"', 0, end) % 2 == 0:
            break
        end = closer.end()
    return end


def _ends(line: str, language: str) -> set[int]:
    return {found["end_index"] for found in sentencex.get_sentence_boundaries(language, line)}


def joined(parts: Iterable[str]) -> str:
    """With a space between sentences, unless they are written without spaces."""
    found: list[str] = []
    for part in filter(None, parts):
        if found and not _UNSPACED_END.search(found[-1]):
            found.append(" ")
        found.append(part)
    return "".join(found)


def cut(ids: list[int], longest: int, vocabulary: Vocabulary) -> list[list[int]]:
    """Pieces of at most `longest` ids, each with END, that hold every id once. None if empty."""
    if len(ids) <= longest:
        return [ids] if len(ids) > 1 else []
    texts, most, starts = vocabulary.pieces(ids[:-1]), longest - 1, [0]
    while len(texts) - (start := starts[-1]) > most:
        words = [p for p in range(start + 1, start + most + 1) if texts[p].startswith("▁")]
        late = range(start + most // 2 + 1, start + most + 1)
        pauses = [place for place in late if texts[place - 1].endswith(_PAUSES)]
        starts.append(max(pauses or words or [start + most]))
    return [[*ids[start:end], END] for start, end in itertools.pairwise([*starts, len(texts)])]
