"""The recurrent components: correct code passes, bound or adapted, and faults are named."""

import pytest

import zoo
from plants import SPECIMENS, Plant
from transformer_conformance import verify

QUICK = {"profile": "quick", "dtypes": ["float32"]}
BIASED = {"attention_bias": "present"}


@pytest.mark.parametrize(
    ("name", "component", "inferred", "variants"),
    [
        ("LSTMCell", "lstm_cell", "gates f, i, o, g", {}),
        (
            "GRUCell",
            "lstm_cell",
            "",
            {"cell": "gru", "cell_bias": "absent", "gru_update": "replaces"},
        ),
        ("Encoder", "bidirectional_encoder", "sequence first", {"cell_bias": "both"}),
        ("BiLSTM", "bidirectional_encoder", "batch first", {"cell_bias": "both"}),
        ("BahdanauAttention", "additive_attention", "true hides (keys, batch)", BIASED),
        ("Attn", "luong_attention", "left=general", {**BIASED, "attentional_state": "inside"}),
        ("LuongLocalAttention", "luong_attention", "W_a=k, W_p=p, v_p=u", {}),
    ],
)
def test_a_style_is_inferred_and_matches_the_reference(name, component, inferred, variants):
    (report,) = verify(f"{SPECIMENS / 'recurrent.py'}:{name}", profile="quick").components
    assert (report.component, report.findings, report.reason) == (component, [], "")
    assert report.variants == variants
    assert inferred in str(report.conventions)


@pytest.mark.parametrize(("name", "state"), [("Bahdanau", "previous"), ("Luong", "current")])
def test_a_decoder_that_asks_with_the_right_state_is_no_finding_and_no_pass(name, state):
    report = verify(f"{SPECIMENS / 'recurrent.py'}:{name}Decoder", **QUICK)
    assert f"attends with its {state} state" in str(report)
    assert (report.components, report.exit_code) == ((), 2)


@pytest.mark.parametrize(
    ("name", "old", "new", "fault"),
    [
        ("BahdanauAttention", "softmax(dim=0)", "softmax(dim=1)", "softmax-axis"),
        ("LuongLocalAttention", "softmax(dim=1)", "softmax(dim=0)", "softmax-axis"),
        ("Attn", ".softmax(-1)", ".softmax(1)", "softmax-axis"),
        ("BahdanauAttention", "energy = energy.masked_fill", "energy.masked_fill", "mask-ignored"),
        ("BahdanauAttention", "pad_mask, -torch.inf", "pad_mask, 0", "mask-fill-zero"),
        ("Attn", "self.right(h_s)).tanh()", "self.right(h_s))", "score-tanh-missing"),
        ("BiLSTM", "row[:n].flip(0), row[n:]", "row.flip(0)", "backward-reads-padding"),
    ],
)
def test_a_fault_is_named_through_binding(tmp_path, name, old, new, fault):
    target, _ = Plant(name, (old, new), file="recurrent.py").target(tmp_path)
    (report,) = verify(target, **QUICK).components
    assert report.verdict == "fails"
    assert (fault,) in {finding.cause.faults for finding in report.findings if finding.cause}


def test_a_missing_mask_is_not_put_down_to_another_fault(tmp_path):
    edits = "torch.tanh(", "torch.relu(", ", pad_mask=None):", "):\n        pad_mask = None"
    target, _ = Plant("BahdanauAttention", edits, file="recurrent.py").target(tmp_path)
    causes = {f.requirement: f.cause.faults for f in verify(target, **QUICK).components[0].findings}
    assert causes == {"BAH-1": ("score-activation",), "MSK-9": ("padding-attended",)}


def test_an_unknown_formula_neither_passes_nor_fails(tmp_path):
    plant = Plant("BahdanauAttention", ("torch.tanh(", "torch.sin("), file="recurrent.py")
    assert verify(plant.target(tmp_path)[0], **QUICK).verdict == "unverified"


@pytest.mark.parametrize(
    ("component", "fault", "named"),
    [
        ("bahdanau", "queried by the cell", "query-not-previous"),
        ("bahdanau", "reads padding", "backward-reads-padding"),
        ("bahdanau", "no tanh", "score-tanh-missing"),
        ("luong", "queried by the past", "query-not-current"),
        ("luong", "wide gaussian", "gaussian-width"),
    ],
)
def test_a_fault_is_named_in_a_whole_model(component, fault, named):
    adapter = zoo.build(fault)
    adapter.components = {component: adapter.components[component]}
    (report,) = verify(adapter, checks=["BAH-2", "LUO-3"], **QUICK).components
    assert report.findings[0].cause.faults == (named,)


@pytest.mark.parametrize("component", ["bahdanau", "luong"])
def test_a_second_whole_model_conforms_under_many_variants(component):
    variants = {"cell": "gru", "cell_bias": "both", "gru_reset": "product", **BIASED}
    variants["embedding_gain"] = "absent"
    (report,) = verify(zoo.build(**variants), components=[component], **QUICK).components
    assert (report.findings, report.variants, report.reason) == ([], variants, "")
