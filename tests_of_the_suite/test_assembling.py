"""A bare PyTorch model is built, called and observed. No verdict rests on a guess."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

from plants import PAPER, SPECIMENS
from renaming import anonymised
from transformer_conformance import verify

MODELS = (SPECIMENS / "whole_models.py").read_text()
LAYERS = MODELS.partition("class Tokens")[0]
PICTURES = LAYERS + MODELS[MODELS.index("class Pictures") : MODELS.index("class Translator")]
QUICK = {"profile": "quick", "dtypes": ["float32"]}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def check(name, *edits, text=MODELS, **options):
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    Path("m.py").write_text(text)
    return verify(f"m.py:{name}" if name else "m.py", **{**QUICK, **options})


def faults(component):
    return {
        name for finding in component.findings if finding.cause for name in finding.cause.faults
    }


@pytest.mark.parametrize(
    ("name", "inferred"),
    [
        ("MaskedModel", "attention_mask: the padding of input_ids, true attends (batch, keys)"),
        ("MaskedModel", "vocab_size=101, depth=3, max_len=48"),
        ("FromADictionary", "emb_dim=48, n_heads=3, n_layers=3"),
        ("Served", "then prepare(max_seq_len=56) ids: ids (3, 44); input_pos: positions (44,)"),
        ("Classifier", "vectors (3, 44, 33)"),
        ("Pictures", "image (3, 1, 28, 28)"),
        ("make_translator", "causal, true hides (queries, keys); batch first; encode then decode"),
    ],
)
def test_every_parameter_is_compared(name, inferred):
    (model,) = check(name).components
    assert (model.component, model.verdict) == ("transformer", "variant"), model.reason
    assert inferred in " ".join(model.conventions.values())
    compared = next(line for line in model.measured if line.startswith("compared")).split()
    assert compared[1] == compared[3]


def test_a_mask_that_one_layer_drops_is_found_at_that_layer():
    edit = "layer(x, mask)", "layer(x, None if layer is self.layers[1] else mask)"
    (model,) = check("MaskedModel", *edit).components
    assert faults(model) == {"padding-unmasked"}
    assert model.findings[0].location.startswith("stack.layers.1,")


def test_a_model_that_sees_both_ways_is_wrong_only_if_its_code_means_otherwise():
    report = check("FromADictionary", "self.tokens(ids), past", "self.tokens(ids)")
    assert (report.verdict, faults(report.components[0])) == ("differs", {"causality-missing"})


FLAGGED = "self, cfg):", "self, cfg, sharp: bool):\n        self.sharp = sharp"


@pytest.mark.parametrize(("leak", "verdict"), [("1 - self.sharp", "unverified"), ("1", "fails")])
def test_a_finding_counts_only_if_it_outlasts_the_guesses(leak, verdict):
    edit = "tril()\n        return self.head", f"tril({leak})\n        return self.head"
    (model,) = check("FromADictionary", *FLAGGED, *edit).components
    assert (model.verdict, "sharp was a guess" in model.reason) == (verdict, verdict != "fails")


def test_a_default_is_no_guess():
    edits = (
        "self, cfg):",
        "self, cfg, ahead=1):\n        self.ahead = ahead",
        "tril()",
        "tril(self.ahead)",
    )
    assert faults(check("FromADictionary", *edits).components[0]) == {"causal-off-by-one"}


def test_a_model_that_cannot_be_built_gets_the_lines_that_would_work():
    report = check(
        "MaskedModel", "self.tokens = Tokens(vocab_size, m", "self.tokens = Lost(vocab_size, m"
    )
    first, *code = report.components[0].reason.split("\n")
    assert (report.exit_code, "name 'Lost' is not defined" in first, len(code)) == (2, True, 3)
    assert code[1:] == [line.strip() for line in str(report).splitlines()[3:5]]


def test_a_live_instance_is_judged_as_it_is_and_left_alone():
    model = runpy.run_path(str(SPECIMENS / "whole_models.py"))["Pictures"]()
    model.stack.layers[1].mlp[1] = torch.nn.Identity()
    before = model.patches.weight.clone()
    (report,) = verify(model, components=["transformer"], **QUICK).components
    assert faults(report) == {"activation-missing"}
    assert model.training
    assert torch.equal(model.patches.weight, before)


def test_a_fault_that_a_part_and_its_model_both_show_is_told_once():
    report = check("", "x = x + self.drop(self.out", "x = self.drop(self.out", text=PICTURES)
    model, layer = report.components
    assert faults(model) == {"residual-missing"} <= faults(layer)
    assert str(report).count("cause    a sub-layer has no residual") == 1


def test_a_part_that_cannot_be_called_alone_is_judged_through_its_model():
    edits = "x, mask=None):\n        q,", "x, mask, pair):\n        _, _ = pair\n        q,"
    report = check("", *edits, "layer(x, mask)", "layer(x, mask, (1, 2))", text=PICTURES)
    assert (report.exit_code, report.skipped["m.py:Layer"]) == (0, "run by the checks of Pictures")


def test_the_formula_of_the_whole_still_selects_and_excuses_those_of_its_parts():
    edit, key = ("** 0.5", "** 0.7"), "Pictures-transformer-MOD-1"
    assert check("Pictures", *edit, checks=["MOD-1"]).exit_code == 1
    assert check("Pictures", *edit, known={key: "meant"}).exit_code == 0
    assert check("Pictures", known={key: "meant"}).stale == [key]


def test_half_precision_is_tried_unless_a_dtype_is_asked_for():
    edit = "self.places = nn.Parameter(", "self.places = ("
    report = check("Pictures", *edit, dtypes=[], expect={"other_parts": "present"})
    assert (report.verdict, faults(report.components[0])) == ("fragile", {"table-not-cast"})


def test_names_that_say_nothing_change_no_verdict():
    wrong = MODELS.replace("return x + self.drop(self.mlp", "return self.drop(self.mlp")
    for text, verdict in ((MODELS, "variant"), (wrong, "fails")):
        text = anonymised(text.partition("class FromADictionary")[0].replace("30522", "99"))
        (model,) = check("", text=text, components=["transformer"]).components
        assert model.verdict == verdict


def test_the_embedded_inputs_of_two_stacks_are_dropped():
    edit = "return self.dropout(self.positions(", "return (self.positions("
    (model,) = check("Transformer", *edit, text=PAPER).components
    assert (model.verdict, faults(model)) == ("fragile", {"dropout-missing"})
