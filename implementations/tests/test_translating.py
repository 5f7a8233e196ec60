import io
import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import toy_corpus
from transformer_reference import decoding, model
from transformer_spec import END, START, InputError
from transformer_torch import Translator
from transformer_torch.decoding.search import Search, beam_search
from transformer_torch.model import Transformer
from transformer_torch.text import LONGEST_LINE, windows

# Longer than anything in training, so that the model is unsure and the search matters.
HARD = [" ".join(pair) for pair in zip(*[iter(toy_corpus.pairs(24, 9)[0])] * 2, strict=True)]


def test_translate_keeps_lines_and_their_order(run, tspec_process):
    text = "\ufeffsix one two\r\n\r\nfive\r\n  \r\n猫 ☃\ntwo\x85 three\u2028four"
    lines = tspec_process("translate", run, input=text.encode()).stdout.decode().split("\n")
    assert lines[:4] == ["zwei eins sechs", "", "fünf", ""]
    assert lines[5:] == ["vier drei zwei", ""]


def test_each_line_is_answered_before_the_next_is_given(run):
    command = [sys.executable, "-m", "transformer_spec", "translate", run, "--n-best", "2"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        for line, expected in (b"one two\n", "zwei eins"), (b"six\n", "sechs"):
            process.stdin.write(line)
            best, second = json.loads(process.stdout.readline())
            assert best["text"] == expected != second["text"]
            assert 0 > best["score"] > second["score"]
        _, error = process.communicate(b"f\xfcnf\n")
    assert (process.returncode, b"line 3: not UTF-8" in error) == (2, True)


def test_windows_hold_whole_lines():
    text = "".join(f"{'猫' * (n % 50)}\n" for n in range(9000)).encode()
    found = list(windows(io.BufferedReader(io.BytesIO(text)), "input"))
    assert len(found) > 3
    numbered = [pair for first, lines in found for pair in enumerate(lines, first)]
    assert numbered == list(enumerate(text.decode().splitlines(), 1))
    with pytest.raises(InputError, match="line 9001 has over"):
        list(windows(io.BufferedReader(io.BytesIO(text + "猫".encode() * 10**6)), "input"))


@pytest.mark.parametrize("traced", [True, False])
@pytest.mark.parametrize("beam", [1, 4])
def test_the_reference_translates_the_same_in_any_batch(run, beam, traced, monkeypatch):
    translator = Translator.load(run, "cpu")
    monkeypatch.setattr(translator, "_traced", traced)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    config = translator.model.config
    weights = {n: w.astype(float) for n, w in load_file(run / "model.safetensors").items()}
    expected = []
    for source in map(np.array, translator.vocabulary.encode(HARD)):

        def predict(prefix, source=source):
            return model.transformer(weights, source, np.array([START, *prefix]), config)[-1]

        search = decoding.greedy_search if beam == 1 else decoding.beam_search
        tokens = search(predict, len(source)).tokens
        expected.append(translator.vocabulary.decode([t for t in tokens if t != END]))
    for size in (1, 5, None):
        assert translator.translate(HARD, beam=beam, batch_size=size) == expected


def test_each_of_the_n_best_has_the_score_that_the_model_gives_it(run):
    translator = Translator.load(run, "cpu")
    sources = translator.vocabulary.encode(HARD)
    lists = translator.search(sources, Search(beam=5, n_best=3), 4)
    assert [found[0].tokens for found in lists] == [
        best.tokens for (best,) in translator.search(sources, Search(beam=5), 4)
    ]
    for source, found in zip(sources, lists, strict=True):
        assert len({tuple(tokens) for tokens, _ in found}) == 3
        for tokens, score in found:
            logits = translator.model(torch.tensor([source]), torch.tensor([[START, *tokens]]))[0]
            log_p = logits.log_softmax(-1)[range(len(logits)), [*tokens, END]].sum().item()
            assert score == pytest.approx(log_p / ((6 + len(tokens)) / 6) ** 0.6, abs=1e-4)


def test_stopping_early_gives_up_only_a_hypothesis_that_is_behind():
    """END is likelier than a word at first, but that word starts a certain sentence of twelve."""

    def search(early):
        lengths = []

        def step(kept, parents, tokens):
            lengths.append(len(lengths) + 1)
            log_p = [-0.6, -0.8] if len(lengths) == 1 else [0.0, -50.0]
            ids = [END, 4] if len(lengths) in (1, 13) else [4, 5]
            return (np.broadcast_to(x, (*tokens.shape, 2)) for x in (log_p, ids))

        return beam_search(step, [50], Search(beam=2, stop_early=early))[0][0].tokens

    assert (search(False), search(True)) == ([4] * 12, [])


def test_int8_translates_as_well_and_ignores_batch_mates(run):
    translator, (sources, targets) = Translator.load(run, int8=True), toy_corpus.pairs(40, 1)
    assert translator.translate(sources) == targets
    together, alone = (list(translator.n_best(HARD, 1, batch_size=size)) for size in (12, 1))
    assert [best.text for (best,) in together] == [best.text for (best,) in alone]
    assert together != list(Translator.load(run, "cpu").n_best(HARD, 1, stop_early=True))


@pytest.mark.parametrize("change", [{"d_v": 3}, {"learned_positions": True}, {"max_length": 8}])
def test_other_shapes_of_model_translate(run, change):
    trained = Translator.load(run, "cpu")
    untrained = Transformer(replace(trained.model.config, **change))
    assert len(Translator(untrained, trained.vocabulary, 256).translate(HARD[:3], beam=60)) == 3


def test_a_long_line_is_translated_in_pieces(run):
    trained = Translator.load(run, "cpu")
    translator = Translator(trained.model, trained.vocabulary, longest=4)
    line = "one two three four five six two"
    assert translator.translate([line]) == ["drei zwei eins sechs fünf vier zwei"]
    scores = [option.score for option in next(translator.n_best([line], 3))]
    assert len(scores) == 3
    assert scores == sorted(scores, reverse=True)


@pytest.mark.parametrize(
    ("lines", "options", "cause"),
    [
        (["one", "a" * (LONGEST_LINE + 1)], {}, "line 2 has over 100,000 characters"),
        (["one"], {"beam": 0}, "beam must be"),
        (["one"], {"beam": 10**6}, "at most 256"),
        (["one"], {"alpha": float("nan")}, "alpha must be"),
        (["one"], {"batch_size": 0}, "batch_size must be"),
    ],
)
def test_the_translator_refuses(run, lines, options, cause):
    with pytest.raises(InputError, match=cause):
        Translator.load(run).translate(lines, **options)


def test_a_string_is_not_a_list_of_lines(run):
    with pytest.raises(TypeError, match="list of sentences"):
        Translator.load(run).translate("one two")


def test_onnx_runtime_is_told_not_to_report_before_it_loads():
    watch = (
        "import os, sys; sys.addaudithook(lambda event, arguments: event == 'import' and "
        "arguments[0] == 'onnxruntime' and print(os.environ.get('ORT_DISABLE_TELEMETRY')));"
        "from transformer_torch import Translator"
    )
    unset = {name: v for name, v in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", watch], env=unset) == b"1\n"
