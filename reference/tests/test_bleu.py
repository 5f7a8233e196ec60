import csv
import math

import pytest
import sacrebleu
from hypothesis import given, settings
from hypothesis import strategies as st
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

from transformer_reference.bleu import bleu, tokenise_13a

PIECES = [
    *"ab1 2 .,-'\"(?&;\n\t\xa0\x85„猫",
    " a ",
    " b ",
    "&amp;",
    "&quot;",
    "&lt;",
    "&apos;",
    "<skipped>",
]
LINES = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=300)


def test_by_hand():
    got = bleu(["a b c d a"], [["a b c d e f"]])
    assert got == pytest.approx(100 * math.exp(1 - 6 / 5) * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25)


@SEEDED
@given(LINES)
def test_tokenising_equals_sacrebleu(line):
    assert tokenise_13a(line) == Tokenizer13a()(line.rstrip()).split()


@SEEDED
@given(st.lists(st.tuples(LINES, LINES, LINES, LINES), min_size=1, max_size=4), st.integers(1, 2))
def test_scores_equal_sacrebleu(rows, count):
    hypotheses, *references = zip(*([row[0] + end for end in row[1:]] for row in rows), strict=True)
    expected = sacrebleu.corpus_bleu(hypotheses, references[:count], force=True).score
    assert bleu(hypotheses, references[:count]) == pytest.approx(expected, abs=1e-9)


def test_published_scores_of_wmt17_systems(real_data):
    folder = real_data("wmt17-systems")

    def lines(name):
        return (folder / f"{name}.de").read_bytes().decode().removesuffix("\n").split("\n")

    with (folder / "expected.tsv").open() as table:
        expected = {
            row["system"]: float(row["bleu"]) for row in csv.DictReader(table, delimiter="\t")
        }
    assert len(expected) == 4
    assert {
        name: round(bleu(lines(name), [lines("reference")]), 2) for name in expected
    } == expected
