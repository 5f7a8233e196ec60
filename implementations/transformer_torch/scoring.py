"""BLEU and chrF, as sacreBLEU computes them."""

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
    def __init__(self, tokenize: str = "13a", *, quiet: bool = False) -> None:
        if tokenize not in TOKENISERS:
            raise InputError(f"no tokeniser {tokenize!r}; choose from {', '.join(TOKENISERS)}")
        # With "none" the user has said that the text is tokenised, so sacreBLEU need not warn.
        self._bleu, self._chrf = BLEU(tokenize=tokenize, force=quiet or tokenize == "none"), CHRF()

    def __call__(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
        """`references` holds one or more whole reference translations."""
        return Scores(
            self._bleu.corpus_score(hypotheses, references).score,
            self._chrf.corpus_score(hypotheses, references).score,
            str(self._bleu.get_signature()),
            str(self._chrf.get_signature()),
        )
