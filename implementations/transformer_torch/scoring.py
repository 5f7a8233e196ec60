"""BLEU and chrF, as sacreBLEU computes them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from transformer_spec import InputError

TOKENISERS = ("13a", "none", "intl", "char", "zh")
"""Those of sacreBLEU's that need no download and no further package."""


@dataclass(frozen=True)
class Scores:
    bleu: float
    chrf: float
    signature: str
    chrf_signature: str


class Scorer:
    """By default the tokeniser is 13a, or char where most references have no space."""

    def __init__(self, tokenize: str | None = None, *, quiet: bool = False) -> None:
        if tokenize not in (None, *TOKENISERS):
            raise InputError(f"no tokeniser {tokenize!r}; choose from {', '.join(TOKENISERS)}")
        self._tokenize, self._quiet = tokenize, quiet

    def __call__(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
        """`references` holds one or more whole reference translations."""
        words = Counter(min(2, len(line.split())) for line in references[0])
        tokenize = self._tokenize or ("char" if words[1] > words[2] else "13a")
        # With "none" the user has said that the text is tokenised, so sacreBLEU need not warn.
        bleu, chrf = BLEU(tokenize=tokenize, force=self._quiet or tokenize == "none"), CHRF()
        return Scores(
            bleu.corpus_score(hypotheses, references).score,
            chrf.corpus_score(hypotheses, references).score,
            str(bleu.get_signature()),
            str(chrf.get_signature()),
        )
