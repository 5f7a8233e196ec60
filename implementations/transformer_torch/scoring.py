"""BLEU and chrF, as sacreBLEU computes them."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from transformer_spec import InputError
from transformer_spec.report_file import check_report_path
from transformer_torch.text import normalise

TOKENISERS = ("13a", "none", "intl", "char", "zh")
"""Those of sacreBLEU's that need no download and no further package."""


@dataclass(frozen=True)
class Scores:
    bleu: float
    chrf: float
    signature: str
    chrf_signature: str


def check_scores_path(path: Path | None) -> None:
    """Only a file that holds our scores, and nothing more, may be replaced."""
    check_report_path(path, '"bleu":')
    if not (path and path.is_file() and path.stat().st_size):
        return
    try:
        names = list(json.loads(path.read_bytes()))
    except (ValueError, RecursionError):
        names = []
    if names != [field.name for field in fields(Scores)]:
        raise InputError(f"{path} exists and is not an earlier report; left as it is")


class Scorer:
    """By default the tokeniser is 13a, or char where most references have no space."""

    def __init__(self, tokenize: str | None = None, *, quiet: bool = False) -> None:
        if tokenize not in (None, *TOKENISERS):
            raise InputError(f"no tokeniser {tokenize!r}; choose from {', '.join(TOKENISERS)}")
        self._tokenize, self._quiet = tokenize, quiet

    def __call__(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> Scores:
        """`references` holds one or more whole reference translations."""
        hypotheses = list(map(normalise, hypotheses))
        references = [list(map(normalise, lines)) for lines in references]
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
