"""No sentence of a line is lost, and nothing is invented for what the model cannot read."""

import json
import random
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies

import toy_corpus
from transformer_spec import END
from transformer_torch import Translator
from transformer_torch.alphabet import Alphabet, Reading
from transformer_torch.splitting import cut, joined, sentences
from transformer_torch.text import normalise, read_lines
from transformer_torch.training_lines import TrainingLines
from transformer_torch.vocabulary import Vocabulary

TESTS = Path(__file__).parent
seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(
    "expected",
    [
        ["a dog runs . ", "so do i . ", "why ? ", "2 men talk in st. louis ."],
        ["a dog runs. ", "why? ", "mr. smith is 3.5 m tall."],
        ["Dr. Smith left the U.S. in spring. ", '"Stop!" he said. ', "Why?"],
        ['He said: "Go home. ', 'It is late." ', "We went."],
        ["A dog (in red. ", "A man runs. ", "It is wet)."],
        ['" go . " ', '" he runs ( far . ) " ', "&quot; a b . &quot; ", "c d ."],
        ["1. Open the door. ", "Go in. ..."],
        ["私は猫です。", "「名前はない！」", "本当？", "はい"],
        ["私 は 猫 で す 。 ", "名前 は な い 。"],
        ["यह घर है। ", "वह बड़ा है।"],
    ],
)
def test_sentences(expected):
    assert sentences("".join(expected)) == expected


@seeded
@given(strategies.text("aB1.!? \"'(猫。」&;", max_size=40).map(normalise))
def test_sentences_hold_every_character(line):
    assert "".join(sentences(line)) == line


def test_sentences_are_joined_as_their_script_joins_them():
    assert joined(["猫だ。", "犬だ。"]) == "猫だ。犬だ。"
    assert joined(["猫 だ 。", "", "a dog .", "A cat."]) == "猫 だ 。 a dog . A cat."


WORDS = Vocabulary.learn(["a bb ccc, dd! 猫 。 「 犬 」"], 22)


@seeded
@given(strategies.text("abcd,! 猫。」☃", max_size=60), strategies.integers(2, 12))
def test_pieces_fit_and_hold_every_token(text, longest):
    (ids,) = WORDS.encode([text])
    pieces = cut(ids, longest, WORDS)
    assert all(1 < len(piece) <= longest and piece[-1] == END for piece in pieces)
    assert [token for piece in pieces for token in piece[:-1]] == ids[:-1]


def test_a_long_sentence_is_cut_at_a_pause():
    (ids,) = WORDS.encode(["a bb ccc, a a"])
    assert list(map(WORDS.decode, cut(ids, len(ids) - 1, WORDS))) == ["a bb ccc,", "a a"]


def captions(count):
    rng = random.Random(0)
    parts = ["A", "Two"], ["red", "wet old"], ["dog", "man"], ["runs by", "sees"], ["a", "the"]
    ends = ["lake.", "park.", "red ball."]
    return [" ".join(map(rng.choice, (*parts, ends))) for _ in range(count)]


def test_sentences_with_no_stop_between_them_are_parted():
    usual, lines = TrainingLines.of(captions(300)), [line[:-1] for line in captions(25)]
    assert TrainingLines.from_json(usual.to_json()) == usual
    assert usual.split(" ".join(lines)) == lines
    assert [usual.split(line) for line in lines] == [[line] for line in lines]


def test_a_model_that_learned_from_paragraphs_gets_paragraphs():
    lines = captions(300)
    paragraphs = [" ".join(lines[at : at + 3]) for at in range(0, 300, 3)]
    assert TrainingLines.of(paragraphs).split(" ".join(lines[:6])) == paragraphs[:2]


def test_the_abbreviations_are_those_of_the_training_text():
    lines = [f"Am {day}. Mai kam ein Hund bzw. eine Katze." for day in range(1, 30)]
    assert TrainingLines.of(lines).split(" ".join(lines[:2])) == lines[:2]


@pytest.mark.parametrize(
    ("folder", "train", "valid", "least"),
    [
        ("multi30k-tok", "train.lc.norm.tok.en", "val.lc.norm.tok.en", 0.94),
        ("multi30k", "train.en.gz", "val.en.gz", 0.98),
        ("tanaka", "train.ja", "dev.ja", 0.98),
    ],
)
def test_real_paragraphs_come_apart_into_their_lines(real_data, folder, train, valid, least):
    train, valid = (list(map(normalise, read_lines(real_data(folder) / n))) for n in (train, valid))
    usual = TrainingLines.of(train[::3])
    found = {s for at in range(0, len(valid), 25) for s in usual.split(" ".join(valid[at:][:25]))}
    assert sum(line in found for line in valid) > least * len(valid)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run_translates_each_sentence(version):
    translator, said = Translator.load(TESTS / f"stored_run_v{version}"), []
    found = translator.translate(["One two six. " * 25], say=said.append)
    assert found == [" ".join(["sechs zwei eins ."] * 25)]
    assert [notice.split(":")[0] for notice in said] == ["line 1", "line 1"]


def test_a_run_without_its_record_is_measured_on_its_corpus(run, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    (tmp_path / "run/lines.json").unlink()
    assert Translator.load(tmp_path / "run").translate(["Six", "---"]) == ["sechs", "---"]


def test_what_cannot_be_read_is_copied_and_named(run, tspec_process):
    pairs = {
        "one two": "zwei eins",
        "Two SIX": "sechs zwei",
        "私は猫です。": "私は猫です。",
        "😀": "😀",
        "one two 👍🏽": "zwei eins 👍🏽",
        "one Zoë two": "zwei Zoë eins",
        "Привет, мир. One": "Привет, мир. eins",
        "ｓｉｘ t\u200bwo": "zwei sechs",
    }
    done = tspec_process("translate", run, input="\n".join(pairs).encode())
    assert done.stdout.decode().splitlines() == list(pairs.values())
    assert done.stderr.decode().splitlines() == [
        "line 3: copied what the model cannot read: 私は猫です。",
        "line 4: copied what the model cannot read: 😀",
        "line 5: copied what the model cannot read: 👍🏽",
        "line 6: copied what the model cannot read: Zoë",
        "line 7: copied what the model cannot read: Привет, мир.",
        "lines 2, 7: read in lower case where the model does not know a capital",
    ]


def test_the_n_best_of_a_paragraph_are_ranked_by_their_total(run):
    translator = Translator.load(run)
    first, second, both = translator.n_best(["one two.", "six.", "one two. six."], 3, say=print)
    totals = [(a.score + b.score, f"{a.text} {b.text}") for a in first for b in second]
    expected = sorted(totals, reverse=True)[:3]
    assert [option.text for option in both] == [text for _, text in expected]
    assert [option.score for option in both] == pytest.approx([s for s, _ in expected], abs=1e-4)


def test_a_line_can_be_kept_whole(run, tspec):
    Path("source").write_text("one. two three four\n")
    Path("reference").write_text("eins . vier drei zwei\n")
    for option, is_perfect in ("--split", True), ("--no-split", False):
        tspec("evaluate", run, "--test", "source", "reference", "--json", "s.json", option)
        assert (json.loads(Path("s.json").read_text())["bleu"] > 99) == is_perfect


def test_text_is_spelt_as_the_training_text_was():
    def read(sentence, *text):
        return Alphabet(Vocabulary.learn(text, 60), needs_letters=False).read(sentence)

    assert read("A dog, a cat.", "a dog , a cat .") == Reading("a dog , a cat .", is_folded=True)
    assert read("a (dog), a (cat.)", "a ( dog ) , a cat .").text == "a ( dog ) , a ( cat . )"
    assert read("A dog’s cat.", "A dog's cat.") == Reading("A dog's cat.")
    assert read("a dog's", "a dog &apos;s", "&apos;") == Reading("a dog &apos;s")
    assert read("1 2", "1 2 3") == Reading("1 2")
    assert read("私は狐です", "私は猫です").carried[0][1] == "狐"


def test_ordinary_lines_reach_the_model_as_they_are(run):
    translator, (sources, _) = Translator.load(run), toy_corpus.pairs(200, 3)
    pieces = [passage.pieces for (passage,) in translator.passages.of(sources)]
    assert pieces == [[ids] for ids in translator.vocabulary.encode(sources)]
