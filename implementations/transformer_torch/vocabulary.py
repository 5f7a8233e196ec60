"""The joint SentencePiece vocabulary."""

import hashlib
import io
import re
from collections.abc import Iterable, Iterator, Sequence

import sentencepiece

from transformer_spec import END, PAD, START, UNKNOWN, InputError
from transformer_torch.text import normalise

LONGEST_PIECE = 16
"""In characters."""

_MOST_PIECES = 2**30
"""SentencePiece counts them in 32 bits."""
_RESERVED = re.compile("[\0▁▅]")
"""SentencePiece has its own uses for these."""
_STRETCH = re.compile(r"\S.{0,999}(?= |$)|\S{1,1000}")
"""Whole words, in under the 4,192 bytes past which SentencePiece would skip a line."""


class Vocabulary:
    def __init__(self, serialised: bytes) -> None:
        self.serialised = serialised
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(serialised)

    @classmethod
    def learn(cls, lines: Iterable[str], size: int) -> "Vocabulary":
        """Byte-pair encoding with `size` pieces, or fewer if the text runs out of merges."""
        model, lines, characters, length = io.BytesIO(), list(lines), set[str](), 0
        for stretch in _stretches(lines):
            characters.update(stretch)
            length += len(stretch) + 1
        characters.discard(" ")
        if not characters:
            raise InputError("cannot learn a vocabulary: the text has no character to learn")
        # Beside the characters, it holds the reserved ids and the mark of a word's start.
        if size < (needed := len(characters) + END + 2):
            raise InputError(
                f"cannot learn a vocabulary of {size} pieces: "
                f"the text's characters alone need {needed}"
            )
        sentencepiece.SentencePieceTrainer.Train(
            sentence_iterator=_stretches(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=min(size, needed + LONGEST_PIECE * length, _MOST_PIECES),
            max_sentencepiece_length=LONGEST_PIECE,
            normalization_rule_name="identity",
            hard_vocab_limit=False,
            character_coverage=1.0,
            # Coverage alone loses the rarest of a large text, and those of tags like <unk>.
            required_chars="".join(sorted(characters)),
            pad_id=PAD,
            unk_id=UNKNOWN,
            bos_id=START,
            eos_id=END,
            minloglevel=2,
        )
        return cls(model.getvalue())

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.serialised).hexdigest()

    def __len__(self) -> int:
        return int(self._processor.GetPieceSize())

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Each line's ids, followed by END."""
        ids: list[list[int]] = self._processor.Encode(list(map(normalise, lines)), add_eos=True)
        return ids

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Their text, with ▁ where a word starts."""
        return [str(self._processor.IdToPiece(token)) for token in ids]

    def decode(self, ids: list[int]) -> str:
        return str(self._processor.Decode(ids))


def _stretches(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        yield from _STRETCH.findall(normalise(_RESERVED.sub(" ", line)))
