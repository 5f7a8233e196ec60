"""Bahdanau's and Luong's models, through the commands that serve the Transformer."""

import json
import operator
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import toy_corpus
from benchmarks.recurrent_baseline import RecurrentBaseline
from transformer_spec import PRESETS, Config, InputError, parameter_shapes
from transformer_torch import Translator
from transformer_torch.architectures import build
from transformer_torch.drawing import attention_of
from transformer_torch.recipe import resolve
from transformer_torch.training import monitor

SETTINGS = "[recipe]\nbatch_tokens = 400\npeak_rate = 0.02\n[model]\nd_model = 32\ndropout = 0.0\n"
STORED = Path(__file__).with_name("stored_run_v3")
LEARNED = 90
"""A BLEU that only a model which knows the toy task reaches. It may still slip on a sentence."""


def bleu_in(text):
    return float(re.search(r"BLEU (\S+)", text)[1].rstrip(","))


@pytest.mark.parametrize(
    ("architecture", "more"),
    [
        ("bahdanau", ""),
        ("luong", "window = 'local-p'\nwindow_radius = 3"),
        ("luong", "score = 'dot'\ninput_feeding = false"),
    ],
)
def test_it_learns_translates_and_draws(tspec, tmp_path, monkeypatch, architecture, more):
    monkeypatch.setattr(monitor.Monitor, "_look", lambda self: None)
    files = toy_corpus.write(tmp_path, toy_corpus.ENOUGH)
    Path("settings.toml").write_text(SETTINGS + more)
    options = "--architecture", architecture, "--max-steps", 200, "--out", "run"
    assert tspec("train", *files, *options)[0] == 0
    config = Config(**json.loads(Path("run/config.json").read_text())["model"])
    shapes = {name: x.shape for name, x in load_file("run/model.safetensors").items()}
    assert shapes == parameter_shapes(config)

    translator, (sources, targets) = Translator.load("run"), toy_corpus.pairs(40, 1)
    translations = translator.translate(sources)
    assert translations == translator.translate(sources, batch_size=1)
    assert sum(map(operator.eq, translations, targets)) >= 0.9 * len(targets)
    assert bleu_in(tspec("evaluate", "run", "--test", "valid.en", "valid.de")[1]) > LEARNED
    drawn = tspec("attend", "run", "one two", "--out", "a.png")[:2]
    assert drawn == (0, translator.translate(["one two"])[0] + "\n")
    (alignment,) = attention_of(translator, "one two six")[1]
    assert alignment.weights.shape == (1, 1, 4, 4)
    assert "only Transformers" in tspec("export", "run", "--out", "exported")[2]
    _, out, err = tspec("evaluate", "run", "--test", "valid.en", "valid.de", "--int8")
    assert "no local window" in err if "window" in more else bleu_in(out) > LEARNED


@pytest.mark.parametrize("architecture", ["bahdanau", "luong"])
@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_has_a_gradient_for_every_parameter(preset, architecture):
    config, recipe, _ = resolve(preset, architecture=architecture, vocab_size=9, d_model=4)
    model, ids = build(config), torch.tensor([[4, 5, 6], [7, 8, 0]])
    with torch.autocast("cpu", torch.bfloat16):
        model.loss(ids, ids, 0.1).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())
    assert (recipe.compile, recipe.cuda_graphs) == (False, False)


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("bahdanau", "[model]\nheads = 2", "heads applies only to the architecture transformer"),
        ("bahdanau", "[model]\nscore = 'dot'", "score applies only to the architecture luong"),
        (None, "[model]\nwindow = 'local-p'", "window applies only to the architecture luong"),
        ("luong", "[model]\nwindow_radius = 3", "window_radius applies only to a local window"),
        ("luong", "[recipe]\ncompile = true", "compile applies only to the architecture transf"),
        ("luong", "[model]\nscore = 'cosine'", "score must be one of dot, general, concat"),
        ("lstm", "", "architecture must be one of transformer, bahdanau, luong"),
    ],
)
def test_what_does_not_apply_is_refused(tmp_path, architecture, settings, message):
    (file := tmp_path / "settings.toml").write_text(settings)
    with pytest.raises(InputError, match=message):
        resolve("small", file, architecture=architecture)


def test_a_stored_run_of_format_3_translates_and_continues(tspec, files):
    shutil.copytree(STORED, "run")
    assert Translator.load("run").translate(["one two six"]) == ["sechs zwei eins"]
    options = "--config", "run/settings.toml", "--out", "run", "--max-steps", 410
    status, _, said = tspec("train", *files, *options)
    assert (status, "from step 400" in said) == (0, True)


@pytest.mark.parametrize("architecture", ["bahdanau", "luong"])
def test_the_benchmarks_baseline_is_the_same_model(architecture):
    config, *_ = resolve("small", architecture=architecture, vocab_size=9, d_model=6)
    ours, theirs = build(config).eval(), RecurrentBaseline(config).eval()
    theirs.adopt(ours.state_dict())
    ids = torch.tensor([[4, 5, 6], [7, 8, 0]])
    torch.testing.assert_close(theirs(ids, ids), ours.loss(ids, ids, config.smoothing))
