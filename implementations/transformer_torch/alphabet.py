"""Fitting text to the characters that a model knows, and carrying the rest over."""

import unicodedata
from dataclasses import dataclass

import regex

from transformer_spec import END
from transformer_torch.text import has_letters, normalise
from transformer_torch.vocabulary import Vocabulary

_UNIT = regex.compile(r"(?:\p{Cased}\p{M}*)+|\X")
"""A word in a script with capitals, or else one character as a reader sees it."""
_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}\p{Cc}]")
_TYPEWRITER = str.maketrans("‘’‚“”„‐‑–—−", "'''\"\"\"-----")
_MOSES_ESCAPES = {"'": " &apos;", '"': " &quot; "}
_ATTACHED_MARK = regex.compile(
    r"""(?<=[\w)"”])(?<!&\w+)(?:[,;:!?](?=[ )"”]|$)|\.(?=[)"”]*$))|\((?=\S)|(?<=\S)\)"""
)
"""One that a tokeniser would have set apart. The semicolon of `&quot;` is none."""
_COMMONEST_PIECES = 50


@dataclass(frozen=True)
class Reading:
    """A sentence as the model gets it."""

    text: str
    carried: tuple[tuple[float, str], ...] = ()
    """What was taken out, each after the share of `text` that came before it."""
    is_folded: bool = False
    """Whether a capital was read as its small letter."""

    def restored(self, translation: str) -> str:
        """What was taken out goes back between words, about as far along."""
        if not self.carried:
            return translation
        words = translation.split()
        count = len(words)
        for share, text in reversed(self.carried):
            words.insert(round(share * count), text)
        return " ".join(words)


class Alphabet:
    def __init__(self, vocabulary: Vocabulary, *, needs_letters: bool) -> None:
        """`needs_letters` if the model never saw a line of only digits and marks."""
        self._needs_letters = needs_letters
        pieces = vocabulary.pieces(range(END + 1, len(vocabulary)))
        self._known = {" ", *(piece for piece in pieces if len(piece) == 1)} - {"▁"}
        # Pieces are in order of frequency, and only tokenised text has many a space before a stop.
        self._is_tokenised = "▁." in pieces[:_COMMONEST_PIECES]
        self._escapes = _MOSES_ESCAPES if {"apos", "quot"} & set(pieces) else {}

    def read(self, sentence: str) -> Reading:
        spaced = sentence
        if self._is_tokenised:
            spaced = normalise(_ATTACHED_MARK.sub(r" \g<0> ", sentence))
        reading = Reading(spaced) if self._known.issuperset(spaced) else self._respelt(spaced)
        # From marks, or from the scraps of a foreign sentence, a model would invent a whole one.
        if reading.carried:
            unread = sum(c.isalpha() for _, part in reading.carried for c in part)
            if 2 * sum(map(str.isalnum, reading.text)) <= unread:
                return Reading("", ((0, sentence),))
        if self._needs_letters and reading.text.strip() and not has_letters(reading.text):
            return Reading("", ((0, sentence),))
        return reading

    def _respelt(self, sentence: str) -> Reading:
        text, is_folded, carried = "", False, list[tuple[int, str]]()
        for unit in _UNIT.findall(sentence):
            if (spelling := self._spelling(unit)) is not None:
                is_folded |= unit != unit.lower() and spelling == spelling.lower()
                text += spelling
            elif carried and not text[carried[-1][0] :].strip():
                place, before = carried[-1]
                text, carried[-1] = text[:place], (place, before + text[place:] + unit)
            else:
                text += " "
                carried.append((len(text), unit))
        length = max(1, len(text.strip()))
        shares = tuple((len(text[:place].strip()) / length, part) for place, part in carried)
        return Reading(text, shares, is_folded)

    def _spelling(self, unit: str) -> str | None:
        """The nearest way to write it that the model knows."""
        if self._known.issuperset(unit):
            return unit
        plain = _INVISIBLE.sub("", unicodedata.normalize("NFKC", unit)).translate(_TYPEWRITER)
        spellings = unit.lower(), plain, plain.lower(), self._escapes.get(plain, unit)
        return next(filter(self._known.issuperset, spellings), None)
