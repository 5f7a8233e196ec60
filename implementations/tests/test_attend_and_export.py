from pathlib import Path

import ctranslate2
import numpy as np
import pytest
import sentencepiece

from transformer_torch import Translator, drawing, export


def test_the_weights_drawn_are_those_of_the_translation(run):
    translation, (encoder, decoder, cross) = drawing.attention_of(
        Translator.load(run, "cpu"), "one two six"
    )
    assert translation == "sechs zwei eins"
    assert (cross.queries, cross.keys) == (
        ["▁sechs", "▁zwei", "▁eins", "</s>"],
        ["▁one", "▁two", "▁six", "</s>"],
    )
    for kind in (encoder, decoder, cross):
        np.testing.assert_allclose(kind.weights.sum(-1), np.ones((1, 4, 4)), rtol=1e-5)
    assert not np.triu(decoder.weights, 1).any()
    assert np.triu(cross.weights, 1).any()


def test_labels_are_drawn_as_text_and_in_japanese():
    """A missing glyph is a warning, which is an error here."""
    labels = ["▁猫", "です", r"$\frac$", "ü"]
    kind = drawing.Attention("cross attention", np.eye(4)[None, None], labels, labels)
    assert drawing.draw([kind] * 3, "png").startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("sentence", "out", "cause"),
    [
        ("", "a.png", "this has 0"),
        ("one " * 65, "a.png", "this has 65"),
        ("one", "a.json", ".png"),
        ("one", "no/a.png", "no such folder"),
    ],
)
def test_attend_refuses(run, tspec, sentence, out, cause):
    status, _, said = tspec("attend", run, sentence, "--out", out)
    assert (status, cause in said, list(Path().iterdir())) == (2, True, [])


def test_attend(run, tspec):
    assert tspec("attend", run, "one two", "--out", "a.png")[:2] == (0, "zwei eins\n")
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_the_exported_model_translates_in_ctranslate2(run, tspec):
    assert tspec("export", run, "--out", "model")[0] == 0
    pieces = sentencepiece.SentencePieceProcessor("model/tokenizer.model")
    (result,) = ctranslate2.Translator("model").translate_batch(
        [pieces.encode("one two six", out_type=str)]
    )
    assert pieces.decode(result.hypotheses[0]) == "sechs zwei eins"
    assert "not an empty folder" in tspec("export", run, "--out", "model")[2]


def test_a_wrong_export_is_not_kept(run, tspec, monkeypatch):
    def without_bias(theirs, ours):
        theirs.gamma, theirs.beta = (x.detach().numpy() for x in (ours.gain, 0 * ours.bias))

    monkeypatch.setattr(export, "_copy_norm", without_bias)
    status, _, said = tspec("export", run, "--out", "model")
    assert (status, "nothing was written" in said, list(Path().iterdir())) == (2, True, [])
