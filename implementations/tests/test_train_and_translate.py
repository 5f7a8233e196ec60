import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import toy_corpus
from transformer_spec import Config, parameter_shapes
from transformer_torch import Translator
from transformer_torch.text import read_lines

STORED = Path(__file__).parent / "stored_run_v1"


def test_the_run_folder(run):
    settings = json.loads((run / "config.json").read_text())
    weights = load_file(run / "model.safetensors")
    assert settings["format_version"] == 3
    assert {n: w.shape for n, w in weights.items()} == parameter_shapes(Config(**settings["model"]))
    assert len(list((run / "checkpoints").iterdir())) == 5
    log = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
    steps = [line for line in log if "step" in line]
    assert steps[-1]["step"] == 800
    assert steps[-1]["loss"] < steps[0]["loss"] / 2
    assert steps[-1]["rate"] < max(line["rate"] for line in steps) / 100
    for total in ("target_tokens", "train_seconds"):
        assert (np.diff([line[total] for line in steps]) > 0).all()
    assert [line["averaged"] for line in log if "averaged" in line] == [2, 3, 4, 5]
    assert log[-1]["valid_bleu"] > 95
    assert (run / "curve.png").read_bytes().startswith(b"\x89PNG")
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [s["step"] for s in steps]


def test_evaluate(run, tspec):
    status, out, _ = tspec(
        "evaluate", run, "--test", *sorted(run.parent.glob("valid.*"))[::-1], "--json", "s.json"
    )
    scores = json.loads(Path("s.json").read_text())
    assert (status, scores["bleu"] > 95, scores["chrf"] > 95) == (0, True, True)
    assert "tok:13a" in scores["signature"]
    assert scores["signature"] in out


def test_a_stored_run_of_format_1_opens():
    assert Translator.load(STORED).translate(["one two six"]) == ["sechs zwei eins"]


def test_the_same_seed_and_text_give_the_same_weights_however_the_files_were_saved(tspec, files):
    def weights(name, *options):
        assert tspec("train", *files, "--out", name, "--max-steps", 5, *options)[0] == 0
        return Path(name, "model.safetensors").read_bytes()

    clean = weights("clean")
    assert weights("other", "--seed", 1) != clean
    windows = "\ufeff" + Path("train.de").read_text().rstrip("\n").replace("\n", "\r\n")
    Path("windows.gz").write_bytes(gzip.compress(windows.encode()))
    Path("padded.en").write_text(Path("train.en").read_text() + "\n \n")
    assert weights("windows", "--train", "padded.en", "windows.gz") == clean


def test_a_time_budget_ends_the_run(tspec, files):
    assert tspec("train", *files, "--out", "run", "--max-minutes", 0.02)[0] == 0
    recipe = json.loads(Path("run/config.json").read_text())["recipe"]
    assert (recipe["max_steps"], recipe["schedule"]) == (None, "linear")
    assert Translator.load("run").translate([""]) == [""]


@pytest.mark.parametrize(
    ("table", "setting"),
    [("recipe", 'precision = "bfloat16"'), ("model", "learned_positions = true")],
)
def test_other_settings_learn_too(tspec, files, table, setting):
    Path("settings.toml").write_text(
        toy_corpus.SETTINGS.replace(f"[{table}]", f"[{table}]\n{setting}")
    )
    assert tspec("train", *files, "--out", "run", "--max-steps", 40)[0] == 0
    log = [json.loads(line) for line in Path("run/log.jsonl").read_text().splitlines()]
    assert min(line.get("valid_loss", 99) for line in log) < 0.6 * log[0]["loss"]
    assert Translator.load("run").model.embedding.table.dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--train", "train.en", "missing.de"], "missing.de: No such file"),
        (["--train", "train.en", "valid.de"], "train.en has 1,500 lines but valid.de has 40"),
        (["--valid", "empty", "empty"], "no sentence pairs"),
        (["--valid", "latin", "latin"], "latin, line 2: not UTF-8"),
        (["--valid", "cut.gz", "cut.gz"], "cut.gz is not a whole gzip file"),
        (["--valid", "long", "long"], "0 usable pairs"),
        (["--valid", ".", "."], "Is a directory"),
        (["--out", "."], "is not an empty folder"),
        (["--out", "latin"], "is not an empty folder"),
        (["--preset", "huge"], "no preset 'huge'"),
        (["--max-steps", "0"], "max_steps must be"),
        (["--max-minutes", "nan"], "max_minutes must be"),
        (["--vocab-size", "10"], "characters alone need"),
        (["--device", "tpu"], "no device 'tpu'"),
        (["--config", "typo.toml"], "[model] has no setting 'layer'"),
        (["--config", "train.en"], "is not valid TOML"),
    ],
)
def test_bad_training_input_gets_a_message_and_writes_nothing(tspec, files, options, cause):
    Path("empty").touch()
    Path("latin").write_bytes(b"one\nf\xfcnf\n")
    Path("long").write_text("one " * 500)
    Path("cut.gz").write_bytes(gzip.compress(b"one\n" * 99)[:-9])
    Path("typo.toml").write_text("[model]\nlayer = 2\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, error = tspec("train", *files, "--out", "run", *options)
    assert (status, cause in error.splitlines()[-1]) == (2, True), error
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "it has no config.json"),
        ("config.json", b'{"model_type": "bart"}', "is not from a run of tspec train"),
        ("config.json", b'{"format_version": 99}', "its format is version 99"),
        ("config.json", b"[", "cannot use run/config.json"),
        pytest.param("config.json", b"[" * 10**5, "cannot use run/config.json", id="deep"),
        ("tokenizer.model", b"junk", "cannot use run/tokenizer.model"),
        ("model.safetensors", b"junk", "cannot use run/model.safetensors"),
    ],
)
def test_a_folder_that_is_no_run(tspec, name, content, cause):
    assert "there is no such folder" in tspec("translate", "run")[2]
    shutil.copytree(STORED, "run")
    Path("run", name).unlink()
    if content:
        Path("run", name).write_bytes(content)
    status, _, error = tspec("translate", "run")
    assert (status, error.count("\n"), cause in error) == (2, 1, True), error


def test_real_files_keep_their_line_counts(real_data):
    assert len(list(read_lines(real_data("wmt") / "newstest2009.de"))) == 2525
    assert len(list(read_lines(real_data("multi30k") / "train.de.gz"))) == 29_000
