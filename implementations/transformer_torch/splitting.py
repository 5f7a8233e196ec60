"""Cutting a line that is longer than any in training into pieces that the model can take."""

import re
from collections.abc import Iterator

from transformer_spec import END
from transformer_torch.vocabulary import Vocabulary

_SENTENCE_END = re.compile(r"""[.!?…]["'”’“»)]*$""")
_UNSPACED_END = re.compile(r"[。！？][」』）]*$")


def split(ids: list[int], longest: int, vocabulary: Vocabulary) -> list[list[int]]:
    """Pieces of at most `longest` ids, each with END, that hold every id once. None if empty."""
    if len(ids) <= longest:
        return [ids] if len(ids) > 1 else []
    texts = vocabulary.pieces(ids[:-1])
    return [[*ids[start:end], END] for start, end in _spans(texts, longest - 1)]


def _spans(texts: list[str], most: int) -> Iterator[tuple[int, int]]:
    """Sentences; one that is still too long is cut between words, if it has any."""
    start = word = 0
    for place in range(1, len(texts)):
        opens_word = texts[place].startswith("▁")
        word = place if opens_word else word
        before = "".join(texts[max(start, place - 3) : place])
        if (opens_word and _SENTENCE_END.search(before)) or (
            _UNSPACED_END.search(before) and not _UNSPACED_END.search(before + texts[place])
        ):
            end = place
        elif place - start == most:
            end = word if word > start else place
        else:
            continue
        yield start, end
        start = end
    yield start, len(texts)
