"""The joint SentencePiece vocabulary."""

import io
import re
import unicodedata
from collections.abc import Iterable, Sequence

import sentencepiece

from transformer_spec import END, PAD, START, UNKNOWN, InputError


class Vocabulary:
    def __init__(self, serialised: bytes) -> None:
        self.serialised = serialised
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(serialised)

    @classmethod
    def learn(cls, lines: Iterable[str], size: int) -> "Vocabulary":
        """Byte-pair encoding with `size` pieces, or fewer if the text runs out of merges."""
        model, lines, characters = io.BytesIO(), list(lines), set[str]()
        for line in lines:
            characters.update(unicodedata.normalize("NFC", line))
        try:
            sentencepiece.SentencePieceTrainer.Train(
                sentence_iterator=map(_normalise, lines),
                model_writer=model,
                model_type="bpe",
                vocab_size=size,
                normalization_rule_name="identity",
                hard_vocab_limit=False,
                character_coverage=1.0,
                # Coverage alone loses the rarest of a large text, and those of tags like <unk>.
                required_chars="".join(sorted(filter(_is_learnable, characters))),
                pad_id=PAD,
                unk_id=UNKNOWN,
                bos_id=START,
                eos_id=END,
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            needed = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
            cause = f"the text's characters alone need {needed[1]}" if needed else error
            raise InputError(f"cannot learn a vocabulary of {size} pieces: {cause}") from error
        return cls(model.getvalue())

    def __len__(self) -> int:
        return int(self._processor.GetPieceSize())

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Each line's ids, followed by END."""
        ids: list[list[int]] = self._processor.Encode(list(map(_normalise, lines)), add_eos=True)
        return ids

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Their text, with ▁ where a word starts."""
        return [str(self._processor.IdToPiece(token)) for token in ids]

    def decode(self, ids: list[int]) -> str:
        return str(self._processor.Decode(ids))


def _is_learnable(character: str) -> bool:
    """SentencePiece reserves the others."""
    return not character.isspace() and character not in "\0▁▅"


def _normalise(line: str) -> str:
    """NFC and single spaces. SentencePiece's own NFKC would rob a model of ， and ²."""
    return " ".join(unicodedata.normalize("NFC", line).split())
