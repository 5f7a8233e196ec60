"""BLEU."""

from transformer_conformance.checks import general
from transformer_conformance.harness.component import Check, Component
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Case

_WORDS = ["the", "The", "a", "cat", "dog", "sat", "on", "mat", "grün", "猫"]
_MARKED = [
    "cat,",
    "dog.",
    "3.5",
    "1,000",
    "4-6",
    "well-known",
    "it's",
    "(a)",
    "&amp;",
    "„so“",
    "?!",
]


def _draw(trial: Trial) -> Case:
    draw, rng = trial.draw, trial.rng
    words = _WORDS + _MARKED * draw.directed("punctuation", False)
    sparse = draw.directed("sparse", False)

    def vary(sentence: list[str], keep: int) -> str:
        """The first `keep` words stay, so that every order of n-gram has a match."""
        rest = [str(rng.choice(words)) if rng.random() < 0.4 else w for w in sentence[keep:]]
        rest = [*rest, *rest[-2:]][: rng.integers(len(rest) + 3)]
        return " ".join(sentence[:keep] + rest)

    sentences = [list(map(str, rng.choice(words, 12))) for _ in range(draw.size("sentences", 4))]
    keep = 1 if sparse else 4
    hypotheses = [vary(sentence, keep) for sentence in sentences]
    count = draw.directed("references", 1)
    references = [[vary(sentence, keep) for sentence in sentences] for _ in range(count)]
    return Case({"hypotheses": hypotheses, "references": references})


COMPONENTS = [
    Component(
        name="bleu",
        draw=_draw,
        formula=lambda ref, case, choices: ref.bleu(*case.arguments.values()),
        dtypes=(),
        checks=[
            general.formula("BLEU-1", {"sentences": [3, 10]}, effort=3),
            Check(
                "BLEU-2",
                general.matches_reference,
                [{"punctuation": [True]}, {"sparse": [True]}, {"references": [2, 3]}],
                after_formula=True,
                effort=3,
            ),
        ],
    )
]
