"""The examples in the docs of training and translating run as they are written."""

import shutil
from pathlib import Path

from transformer_torch.recipe import resolve


def test_the_readme_trains_translates_and_scores(examples, shell, files, tmp_path):
    """On toy text that lies where the clone would, and for two updates."""
    (folder := tmp_path / "data/multi30k-dataset/data/task1/tok").mkdir(parents=True)
    for part in ("train", "val", "test_2016_flickr"):
        for side in ("en", "de"):
            lines = (tmp_path / f"train.{side}").read_text().splitlines(keepends=True)
            (folder / f"{part}.lc.norm.tok.{side}").write_text("".join(lines[:8]))
    script = examples("README.md", "sh")[-1].replace("git clone", ": ")
    done = shell(script.replace("--max-minutes 15", "--max-steps 2"))
    assert (done.returncode, "BLEU" in done.stdout) == (0, True), done.stderr


def test_translating_from_python(examples, run, tspec, capsys):
    shutil.copytree(run, "runs/m30k")
    Path("in.txt").write_text("one two\n")
    own, exported = examples("docs/translating.md", "python")
    exec(own)
    assert "zwei eins" in capsys.readouterr().out
    assert tspec("export", run, "--out", "DIR")[0] == 0
    exec(exported.replace("a dog runs .", "one two"))
    assert capsys.readouterr().out == "zwei eins\n"


def test_the_settings_are_accepted(examples, tmp_path):
    (path := tmp_path / "settings.toml").write_text(examples("docs/training.md", "toml")[0])
    assert resolve("small", path) != resolve("small")
