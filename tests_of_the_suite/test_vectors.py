"""Test vectors, through a port in JavaScript."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from transformer_conformance.porting.vectors import OFFERED

PORT = (Path(__file__).parents[1] / "examples" / "port.mjs").read_text()
STORED = Path(__file__).with_name("stored_vectors_v1")
PORTED = "--component", "attention", "--component", "layer_norm"


def answer(vectors, outputs):
    """As a perfect float32 port would."""
    Path(outputs).mkdir()
    for file in Path(vectors).glob("*.safetensors"):
        save_file(
            {"output": load_file(file)["expected"].astype(np.float32)}, Path(outputs, file.name)
        )


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
@pytest.mark.parametrize(
    ("old", "new", "status", "said"),
    [
        ("", "", 0, "2 conforms"),
        ("1e-6", "1e-5", 0, "norm_eps=1e-05"),
        ("** 2)) / x.length", "** 2)) / (x.length - 1)", 1, "[sample-variance]"),
        ("Math.sqrt(dK)", "dK", 1, "[scale-d-k]"),
    ],
)
def test_a_port_in_javascript(tspec, old, new, status, said):
    Path("port.mjs").write_text(PORT.replace(old, new))
    assert tspec("vectors", "vectors", *PORTED)[0] == 0
    subprocess.run(["node", "port.mjs", "vectors", "outputs"], check=True)
    found, out, _ = tspec("vectors", "vectors", "--judge", "outputs")
    assert (found, said in out) == (status, True), out


def test_every_component_has_vectors_that_only_the_right_answer_passes(tspec):
    assert tspec("vectors", "vectors")[0] == 0
    answer("vectors", "outputs")
    assert tspec("vectors", "vectors", "--judge", "outputs", "--json", "report.json")[0] == 0
    components = json.loads(Path("report.json").read_text())["components"]
    assert tuple(component["component"] for component in components) == OFFERED
    for file in Path("vectors").glob("*.safetensors"):
        arrays = load_file(file)
        assert (np.abs(arrays["expected"]) > arrays["tolerance"]).any()


@pytest.mark.parametrize(
    ("spoil", "status", "said"),
    [
        (lambda path, x: None, 0, "conforms"),
        (lambda path, x: path.unlink(), 2, "no such file"),
        (lambda path, x: path.write_bytes(path.read_bytes()[:-3]), 2, "not a safetensors file"),
        (lambda path, x: save_file({"y": x}, path), 2, "no tensor named output"),
        (lambda path, x: save_file({"output": x[None]}, path), 2, "an output of shape"),
        (lambda path, x: save_file({"output": x * np.nan}, path), 1, "got nan"),
    ],
)
def test_stored_vectors_of_format_1_pass_no_missing_or_malformed_output(tspec, spoil, status, said):
    answer(STORED, "outputs")
    path = Path("outputs/layer_norm-02.safetensors")
    spoil(path, load_file(path)["output"])
    found, out, _ = tspec("vectors", STORED, "--judge", "outputs")
    assert (found, said in out) == (status, True), out


def test_a_declared_variant_that_the_port_lacks_fails(tspec):
    answer(STORED, "outputs")
    assert tspec("vectors", STORED, "--judge", "outputs", "--expect", "norm_eps=1e-5")[0] == 1


def test_nothing_is_overwritten_and_a_later_format_is_refused(tspec):
    shutil.copytree(STORED, "vectors")
    assert "is not an empty folder" in tspec("vectors", "vectors")[2]
    Path("vectors/manifest.json").write_text('{"format_version": 2}')
    assert "its format is version 2" in tspec("vectors", "vectors", "--judge", ".")[2]


def test_vectors_fill_the_working_folder_and_a_deep_manifest_is_refused(tspec):
    assert tspec("vectors", ".", "--component", "softmax")[0] == 0
    assert (Path("manifest.json").exists(), list(Path().glob(".*"))) == (True, [])
    Path("manifest.json").write_text("[" * 10**5)
    status, _, said = tspec("vectors", ".", "--judge", ".")
    assert (status, "is no manifest" in said) == (2, True)
