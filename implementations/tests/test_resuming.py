"""A run that stops, however it stops, ends with the weights of one that never did."""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import toy_corpus
from transformer_torch import Translator
from transformer_torch.recipe import RECIPES
from transformer_torch.run_folder import RunFolder
from transformer_torch.training import loop, monitor
from transformer_torch.vocabulary import Vocabulary

TESTS = Path(__file__).parent
SETTINGS = toy_corpus.SETTINGS.replace("dropout = 0.0", "dropout = 0.1") + (
    "dropout_ramp_epochs = 2\ncheckpoint_steps = 10\naverage = 2\n"
)


@pytest.fixture
def train(tspec, files, monkeypatch):
    """Three passes over the text. Gives the exit status and what was said."""
    Path("settings.toml").write_text(SETTINGS)
    monkeypatch.setattr(monitor.Monitor, "_look", lambda self: None)
    return lambda out, *more: tspec("train", *files, "--out", out, "--max-steps", 40, *more)[::2]


def weights(run):
    return Path(run, "model.safetensors").read_bytes()


def logged(run, key):
    records = map(json.loads, Path(run, "log.jsonl").read_text().splitlines())
    return [record[key] for record in records if key in record]


def at_update(monkeypatch, count, action):
    update, calls = loop.update, iter(range(1, 10**6))

    def acting(optimiser, rate):
        update(optimiser, rate)
        if next(calls) == count:
            action(optimiser)

    monkeypatch.setattr(loop, "update", acting)


def test_a_failure_at_any_write_loses_nothing(train, monkeypatch):
    """Each attempt gets one file further than the one before, and then the disk is full."""
    assert train("unbroken")[0] == 0
    fsync, room = os.fsync, 0

    def filling(descriptor):
        nonlocal room
        if (room := room - 1) < 0:
            raise OSError(28, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", filling)
    for attempt in (*range(11), *[1, 2, 3, 4, 5] * 10):
        room = attempt
        status, said = train("broken")
        if status == 0:
            break
        assert (status, "No space left" in said) == (2, True), said
    assert (status, weights("broken")) == (0, weights("unbroken"))
    for key in ("step", "loss", "valid_step", "valid_loss"):
        assert logged("broken", key) == logged("unbroken", key)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(train, monkeypatch, number):
    train("unbroken")
    at_update(monkeypatch, 17, lambda _: signal.raise_signal(number))
    status, said = train("broken")
    assert (status, "saved at step 17" in said) == (128 + number, True)
    status, said = train("broken")
    assert (status, "from step 17" in said, weights("broken")) == (0, True, weights("unbroken"))


@pytest.mark.parametrize("folder", ["resume", "checkpoints"])
@pytest.mark.parametrize("damage", [lambda b: b[:-99], lambda b: b[:-9] + bytes(9)])
def test_a_damaged_newest_file_is_made_again(train, monkeypatch, folder, damage):
    train("unbroken")
    at_update(monkeypatch, 30, lambda _: signal.raise_signal(signal.SIGTERM))
    train("broken")
    newest = Path("broken", folder, "step-00000030.safetensors")
    newest.write_bytes(damage(newest.read_bytes()))
    shutil.rmtree("broken/corpus")
    status, said = train("broken")
    assert (status, weights("broken")) == (0, weights("unbroken"))
    assert logged("broken", "averaged") == [2]
    assert ("from step 20" in said) == (folder == "resume")


def test_a_finished_run_says_so_and_a_larger_budget_extends_it(train):
    train("run")
    before = weights("run")
    status, said = train("run")
    assert (status, "finished at step 40" in said, weights("run")) == (0, True, before)
    assert train("run", "--max-steps", 80)[0] == 0
    steps = logged("run", "step")
    assert (steps == sorted(set(steps)), steps[-1], weights("run") != before) == (True, 80, True)


def test_a_run_keeps_its_recipe_when_the_preset_changes(train, monkeypatch):
    train("unbroken")
    at_update(monkeypatch, 17, lambda _: signal.raise_signal(signal.SIGTERM))
    train("broken")
    monkeypatch.setitem(RECIPES, "small", replace(RECIPES["small"], weight_decay=0.5))
    status, said = train("broken")
    assert (status, "keeps its weight_decay = 0.0" in said) == (0, True)
    assert weights("broken") == weights("unbroken")


def test_a_budget_that_is_already_spent_ends_a_stopped_run(train, monkeypatch):
    at_update(monkeypatch, 3, lambda _: signal.raise_signal(signal.SIGTERM))
    train("run")
    assert "holds step 3" in train("run", "--max-steps", 2)[1]


def test_what_would_spoil_a_run_is_refused(train):
    train("run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    for options, cause in (
        (["--seed", 1], "seed is 0, not 1"),
        (["--vocab-size", 30], "vocab_size is 8000, not 30"),
        (["--train", "train.de", "train.en"], "its --train text is another"),
    ):
        status, said = train("run", "--max-steps", 80, *options)
        assert (status, cause in said) == (2, True), said
    with RunFolder(Path("run")).owned():
        assert "another process is training" in train("run", "--max-steps", 80)[1]
    assert {path: path.read_bytes() for path in before} == before
    shutil.rmtree("run/resume")
    assert "no usable state" in train("run")[1]
    assert weights("run") == before[Path("run/model.safetensors")]


@pytest.mark.parametrize("step", [15, 20])
def test_weights_that_are_not_finite_reach_no_file(train, monkeypatch, step):
    at_update(monkeypatch, step, lambda o: o[0].param_groups[0]["params"][1].data.fill_(torch.nan))
    status, said = train("run")
    assert (status, "lower peak_rate" in said) == (2, True)
    stored = list(Path("run").rglob("*.safetensors"))
    assert len(stored) == 3
    assert all(x.isfinite().all() for path in stored for x in load_file(path).values())


def test_a_stored_run_of_format_1_is_left_alone(train):
    shutil.copytree(TESTS / "stored_run_v1", "run")
    assert "format version 1" in train("run")[1]
    assert weights("run") == weights(TESTS / "stored_run_v1")


def test_a_stored_run_of_format_2_translates_and_continues(tspec, files):
    shutil.copytree(TESTS / "stored_run_v2", "run")
    assert Translator.load("run").translate(["one two six"]) == ["sechs zwei eins"]
    options = "--config", "run/settings.toml", "--out", "run", "--max-steps", 610
    status, _, said = tspec("train", *files, *options)
    assert (status, "from step 600" in said, logged("run", "loss")[-1] < 0.9) == (0, True, True)


def test_two_processes_give_the_weights_of_one(tspec, files):
    settings = toy_corpus.SETTINGS.replace("400", "15") + "precision = 'float32'"
    Path("settings.toml").write_text(settings.replace("0.01", "0.001"))
    options = ["train", *files, "--max-steps", "10", "--device", "cpu", "--out"]
    tspec(*options, "one")
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run(
        [sys.executable, *launcher, "-m", "transformer_spec", *options, "two"], check=True
    )
    assert logged("two", "target_tokens") == logged("one", "target_tokens")
    one, two = (load_file(f"{run}/model.safetensors") for run in ("one", "two"))
    torch.testing.assert_close(two, one)


@pytest.mark.parametrize("rate", ["1e12", "1e30"])
def test_a_run_that_diverged_takes_a_lower_rate(train, rate):
    train("unbroken")
    Path("high.toml").write_text(SETTINGS.replace("0.01", rate))
    for _ in range(2):
        status, said = train("run", "--config", "high.toml")
        assert (status, "lower peak_rate from 1e+" in said) == (2, True), said
    assert (train("run")[0], weights("run")) == (0, weights("unbroken"))
    Path("low.toml").write_text(SETTINGS.replace("0.01", "0.001"))
    assert "peak_rate is 0.01, not 0.001" in train("run", "--config", "low.toml")[1]


def test_a_run_that_diverged_late_keeps_its_progress(train, monkeypatch):
    at_update(monkeypatch, 25, lambda o: o[0].param_groups[0]["params"][1].data.fill_(torch.nan))
    assert train("run")[0] == 2
    Path("low.toml").write_text(SETTINGS.replace("0.01", "0.005"))
    status, said = train("run", "--config", "low.toml")
    assert (status, "from step 20" in said, max(logged("run", "rate")[-2:]) < 0.005) == (
        0,
        True,
        True,
    )


@pytest.mark.parametrize("stop", [25, None])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 999)])
def test_lost_weights_are_restored(train, tspec, monkeypatch, stop, damage):
    train("unbroken")
    at_update(monkeypatch, stop, lambda _: signal.raise_signal(signal.SIGTERM))
    train("run")
    damage(Path("run/model.safetensors"))
    assert "`tspec train` command to restore it" in tspec("translate", "run")[2]
    status, said = train("run")
    assert (status, "restored" in said, weights("run")) == (0, True, weights("unbroken"))


def test_a_torn_log_loses_only_its_torn_lines(tspec, files):
    command = "train", *files, "--out", "run", "--max-steps"
    tspec(*command, 4)
    first, _, *rest = Path("run/log.jsonl").read_bytes().splitlines(keepends=True)
    Path("run/log.jsonl").write_bytes(b"".join([first, b'{"st\0\0\xff\n7\n', *rest, b'{"step']))
    assert (tspec(*command, 8)[0], logged("run", "step")) == (0, [1, 4, 8])


@pytest.mark.parametrize("has_checksum", [True, False])
def test_another_tokenizer_of_the_same_size_is_refused(train, tspec, has_checksum):
    train("run", "--vocab-size", 40)
    record = json.loads(Path("run/config.json").read_text())
    if not has_checksum:
        del record["tokenizer_sha256"]
    Path("run/config.json").write_text(json.dumps(record))
    assert Translator.load("run").translate([""]) == [""]
    other = Vocabulary.learn(["un deux trois quatre cinq six sept huit neuf dix"], 40)
    Path("run/tokenizer.model").write_bytes(other.serialised)
    for status, said in (tspec("translate", "run")[::2], train("run", "--vocab-size", 40)):
        assert (status, "not the tokenizer that this model was trained with" in said) == (2, True)
