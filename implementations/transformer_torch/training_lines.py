"""What a run's training lines were like. A model translates well only what is like them."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from transformer_spec.config import require_choice, require_count
from transformer_torch import splitting
from transformer_torch.run_ons import RunOns
from transformer_torch.text import has_letters

SAMPLE_LINES = 10_000
_SPLIT_LINES = 2000
"""Of those, as many as are split, by the rules of several languages."""


@dataclass(frozen=True)
class TrainingLines:
    """The defaults stand for a run that has no record of its text."""

    sentences: int = 1
    """In the median source line."""
    language: str = "en"
    """Whose rules for the end of a sentence fit the source best. It may be another language."""
    worded: bool = False
    """Whether nearly all have letters, unlike those of a task with digits."""
    run_ons: RunOns | None = None

    def __post_init__(self) -> None:
        require_count("sentences", self.sentences)
        require_choice("language", self.language, splitting.LANGUAGES)

    @classmethod
    def of(cls, lines: Sequence[str]) -> "TrainingLines":
        some = lines[:: max(1, len(lines) // _SPLIT_LINES)]
        language = splitting.fitting_language(some)
        counts = [len(splitting.sentences(line, language)) for line in some]
        usual = max(1, statistics.median_low(counts))
        worded = sum(map(has_letters, lines)) > 0.99 * len(lines)
        return cls(usual, language, worded, RunOns.learn(lines) if usual == 1 else None)

    @classmethod
    def from_json(cls, text: bytes) -> "TrainingLines":
        record = json.loads(text)
        run_ons = RunOns(**record["run_ons"]) if record["run_ons"] else None
        return cls(record["sentences"], record["language"], record["worded"], run_ons)

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), ensure_ascii=False).encode() + b"\n"

    def split(self, line: str) -> list[str]:
        """`line`, which has single spaces, in parts that are each like a training line."""
        found, count = splitting.sentences(line, self.language), self.sentences
        parts = ["".join(found[at : at + count]).strip() for at in range(0, len(found), count)]
        if self.run_ons:
            return [sentence for part in parts for sentence in self.run_ons.sentences(part)]
        return parts
