"""Test vectors, through a port in JavaScript."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import zoo
from transformer_conformance.porting.vectors import OFFERED

PORT = (Path(__file__).parents[1] / "examples" / "port.mjs").read_text()
STORED = Path(__file__).with_name("stored_vectors_v1")
PORTED = "--component", "attention", "--component", "layer_norm"


def answer(vectors, outputs):
    """As a perfect float32 port would."""
    Path(outputs).mkdir()
    for file in Path(vectors).glob("*.safetensors"):
        save_file(
            {"output": np.array(load_file(file)["expected"], np.float32)}, Path(outputs, file.name)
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


def run_port(adapter, vectors, outputs):
    """Answers each case with `zoo`, from nothing but what docs/porting.md describes."""
    Path(outputs).mkdir()
    for case in json.loads(Path(vectors, "manifest.json").read_text())["cases"]:
        stored = load_file(Path(vectors, f"{case['id']}.safetensors"))
        given = {n[6:]: torch.tensor(x) for n, x in stored.items() if n.startswith("input.")}
        given = {n: x.long() if x.dtype == torch.int32 else x for n, x in given.items()}
        given |= case["numbers"] | case["settings"]
        arguments = [given.pop(name) for name in case["arguments"]]
        if case["component"] == "sampler":
            given.setdefault("history", torch.zeros(len(arguments[0]), 0).long())
        output = adapter.components[case["component"]](*arguments, **given)
        save_file(
            {"output": torch.as_tensor(output).float().numpy()},
            Path(outputs, f"{case['id']}.safetensors"),
        )


YARN = {"rotary_scaling": "yarn", "rotary_factor": 8.0, "rotary_fraction": 0.5}


@pytest.mark.parametrize(
    ("options", "variants", "fault", "named"),
    [
        ("--component sampler", {}, "crossing dropped", "top-p-drops-crossing"),
        ("--component rate_schedule", {"final_rate": 0.1}, "early clock", "decay-clock-wrong"),
        ("--component balancing_loss", {}, "balance unscaled", "balance-unscaled"),
        ("--component rotary", YARN, "ramp reversed", "rotary-scaling-reversed"),
    ],
)
def test_a_port_of_one_of_todays_parts(tspec, options, variants, fault, named):
    declared = [f"--expect={name}={value}" for name, value in variants.items()]
    assert tspec("vectors", "vectors", *options.split(), *declared)[0] == 0
    run_port(zoo.build(**variants), "vectors", "right")
    status, out, _ = tspec("vectors", "vectors", "--judge", "right", "--strict")
    assert status == 0, out
    run_port(zoo.build(fault, **variants), "vectors", "wrong")
    status, out, _ = tspec("vectors", "vectors", "--judge", "wrong")
    assert (status, f"[{named}]" in out) == (1, True), out


@pytest.mark.parametrize(
    ("component", "variants", "added"),
    [
        ("rotary_attention", "head_norm=across output_gate=present", "q_norm.gain w_gate"),
        ("rotary_decoder", "block_norms=after", "decoder.0.feed_forward_output_norm.gain"),
        ("rotary_decoder", "attention_sinks=present", "decoder.0.self_attention.sinks"),
        ("mixture_of_experts", "shared_expert=gated expert_groups=2", "shared.w_g w_s"),
    ],
)
def test_vectors_hold_the_parameters_that_a_variant_adds(tspec, component, variants, added):
    declared = [f"--expect={variant}" for variant in variants.split()]
    assert tspec("vectors", "vectors", "--component", component, *declared)[0] == 0
    names = load_file(f"vectors/{component}-01.safetensors")
    assert {f"weight.{name}" for name in added.split()} <= names.keys()


def test_a_kernels_feature_has_vectors_once_it_is_asked_for(tspec):
    assert tspec("vectors", "vectors", "--component", "attention", "--check", "KER-8")[0] == 0
    arrays = load_file("vectors/attention-01.safetensors")
    q, k, v, sinks = (arrays[f"input.{name}"] for name in ("query", "key", "value", "sinks"))
    powers = np.exp(q @ k.mT / q.shape[-1] ** 0.5)
    output = powers / (powers.sum(-1, keepdims=True) + np.exp(sinks)[:, None, None]) @ v
    assert (np.abs(output - arrays["expected"]) <= arrays["tolerance"]).all()


@pytest.mark.parametrize("option", ["--expect=logit_cap=30", "--check=KER-8"])
def test_an_option_that_would_change_no_case_is_refused(tspec, option):
    status, _, said = tspec("vectors", "vectors", "--component", "softmax", option)
    assert (status, "vectors" in said, Path("vectors").exists()) == (2, True, False)
