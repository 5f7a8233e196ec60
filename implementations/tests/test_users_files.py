"""Text as people save it, corpora that are wrong, and files that are not ours to replace."""

import io
import json
import unicodedata
from pathlib import Path

import pytest
from PIL import Image

import toy_corpus
from transformer_spec import PRESETS, InputError
from transformer_torch import capacity, pairing, text
from transformer_torch.scoring import Scorer
from transformer_torch.training.corpus import Corpus, survey
from transformer_torch.vocabulary import Vocabulary


def from_file(content, tmp_path):
    (tmp_path / "text").write_bytes(content)
    return list(text.read_lines(tmp_path / "text"))


def from_stream(content, _):
    found = text.windows(io.BufferedReader(io.BytesIO(content)), "input")
    return [line for _, lines in found for line in lines]


@pytest.mark.parametrize("read", [from_file, from_stream])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"one\rtwo", "end in CR alone"),
        (b"one\rtwo\rsix\r\n", "end in CR alone"),
        pytest.param(b"one two\r" * 10**5, "end in CR alone", id="large"),
        ("one\ntwo\n".encode("utf-16-le"), "line 1: not UTF-8 .* NUL"),
        ("one\ntwo\n".encode("utf-16-be"), "line 1: not UTF-8 .* NUL"),
    ],
)
def test_text_that_would_be_misread_is_refused(read, content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        read(content, tmp_path)


@pytest.mark.parametrize("read", [from_file, from_stream])
def test_a_stray_carriage_return_ends_no_line(read, tmp_path):
    assert read(b"a\rb\rc\rd\r\ne\rf", tmp_path) == ["a\rb\rc\rd", "e\rf"]


def test_references_score_the_same_in_either_normal_form():
    line = "fünf grüne äpfel für müller"
    assert Scorer()([line], [[unicodedata.normalize("NFD", line)]]).bleu == pytest.approx(100)


@pytest.mark.parametrize("line", ["quick " * 2000, "quick ▅ " * 9, "quick" * 20_000])
def test_the_vocabulary_is_learned_from_any_line(line):
    vocabulary = Vocabulary.learn([line], 10**23)
    assert any("quick" in piece for piece in vocabulary.pieces(range(len(vocabulary))))


def test_the_smallest_vocabulary_is_the_one_that_the_message_gives():
    with pytest.raises(InputError, match="alone need 8"):
        Vocabulary.learn(["abc"], 7)
    assert len(Vocabulary.learn(["abc"], 8)) == 8
    with pytest.raises(InputError, match="no character"):
        Vocabulary.learn(["▁ ▅"], 100)


def test_an_overlong_line_is_counted_and_never_tokenised(tmp_path, monkeypatch):
    (path := tmp_path / "text").write_text(f"one\n{'two ' * 10**5}\nsix\n")
    assert survey((path, path), 9, 256)[1] == [("one", "one"), ("six", "six")]
    Corpus.write(tmp_path, text.read_pairs(path, path), Vocabulary.learn(["one six"], 99), 256)
    corpus = Corpus(tmp_path, 256)
    assert (len(corpus), corpus.empty, corpus.too_long) == (2, 0, 1)
    assert (tmp_path / "ids.int32").stat().st_size < 100
    monkeypatch.setattr(text, "_LARGEST_LINE_BYTES", 1000)
    with pytest.raises(InputError, match="line 2: over"):
        list(text.read_lines(path))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--valid", "valid.de", "valid.en"], "look swapped against the --train files: 40 of 40"),
        (["--valid", "valid.en", "valid.en"], "do not match the --train files: 40 of 40"),
        (["--train", "both.tsv", "both.tsv"], "the same tab-separated text, in 50 of 50"),
        (["--valid", "both.tsv", "both.tsv"], "the same tab-separated text"),
        (["--seed", "9" * 23], "seed must be below"),
        (["--vocab-size", "2"], "characters alone need"),
        (["--config", "deep.toml"], "not valid TOML"),
        (["--config", "d_model.toml"], "GB of memory"),
        (["--config", "d_ff.toml"], "GB of memory"),
        (["--config", "max_length.toml"], "GB of memory"),
        (["--config", "layers.toml"], "layers must be at most"),
    ],
)
def test_training_stops_before_it_starts(tspec, files, options, cause):
    rows = zip(*toy_corpus.pairs(50, 0), strict=True)
    Path("both.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in rows), encoding="utf-8")
    Path("deep.toml").write_text("a = " + "[" * 10**5)
    for name in ("d_model", "d_ff", "max_length", "layers"):
        Path(f"{name}.toml").write_text(f"[model]\n{name} = {2**30}")
    status, _, said = tspec("train", *files, "--out", "run", "--max-steps", 1, *options)
    assert (status, cause in said, Path("run").exists()) == (2, True, False), said


def test_the_largest_preset_fits_an_ordinary_machine(monkeypatch):
    monkeypatch.setattr(capacity, "memory_limit", lambda: 16 * 10**9)
    capacity.require_room_to_train(PRESETS["big"], 2048)
    monkeypatch.setattr(capacity, "memory_limit", lambda: 3 * 10**9)
    with pytest.raises(InputError, match=r"there are 3\.0 GB"):
        capacity.require_room_to_train(PRESETS["big"], 2048)


def test_tasks_with_like_sides_are_not_taken_for_swapped():
    english, german = toy_corpus.pairs(500, 0)
    names = Path("source"), Path("target")
    for sides in (english, english), (english + german, german + english):
        pairs = list(zip(*sides, strict=True))
        pairing.require_two_sides(names, pairs)
        pairing.require_same_direction(names, pairs, names, pairs[-40:])
    with pytest.raises(InputError, match="swapped"):
        pairing.require_same_direction(names, pairs[:500], names, pairs[-40:])


def test_text_in_a_message_is_short_and_plain():
    assert text.shown("a\x1b[2J\rb\u202e猫") == r"a\x1b[2J\rb\u202e猫"
    assert text.shown("a" * 5000) == "a" * 99 + "…"


@pytest.mark.parametrize("name", ["a.png", "a.svg", "a.pdf"])
def test_attend_replaces_only_its_own_unedited_picture(run, tspec, name):
    for sentence in ("one", "two"):
        assert tspec("attend", run, sentence, "--out", name)[0] == 0
    if name == "a.png":
        with Image.open(name) as picture:
            picture.verify()
    for theirs in (b"%PDF-1.5 a thesis", Path(name).read_bytes() + b"an edit"):
        Path(name).write_bytes(theirs)
        status, _, said = tspec("attend", run, "one", "--out", name)
        assert (status, "left as it is" in said, Path(name).read_bytes()) == (2, True, theirs)


def test_evaluate_replaces_only_its_own_scores(run, tspec, files):
    command = "evaluate", run, "--test", "valid.en", "valid.de", "--json", "s.json"
    assert [tspec(*command)[0] for _ in range(2)] == [0, 0]
    ours = json.loads(Path("s.json").read_text())
    for theirs in ('{"bleu": 3}', json.dumps(ours | {"notes": 1}), '{"bleu":' + "[" * 10**5):
        Path("s.json").write_text(theirs)
        assert (tspec(*command)[0], Path("s.json").read_text()) == (2, theirs)


def test_export_fills_the_working_folder(run, tspec):
    assert tspec("export", run, "--out", ".")[0] == 0
    assert Path("model.bin").exists()
    assert not list(Path().glob(".*"))
