"""`watch(function)` names each mistake, and passes legitimate practice without changing it."""

from dataclasses import replace

import pytest
import torch

from script_edits import (
    DECODING_ONLY,
    LEGITIMATE,
    LEGITIMATE_DECODING,
    MISTAKES,
    RATE_BY_HAND,
    TRAINING_ONLY,
    edited,
)
from transformer_conformance import watch
from transformer_conformance.faults import FAULTS
from transformer_conformance.records.settings import Settings
from transformer_conformance.watching.model import Models
from transformer_conformance.watching.report import make_report
from transformer_conformance.watching.watcher import Watcher
from transformer_spec import InputError
from transformer_spec.requirements import requirements

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
OF_RANKS = {"BATCH-8": "ranks-share-batches", "UPD-8": "ranks-drift"}


@pytest.fixture(autouse=True)
def without_the_layers(monkeypatch):
    """They take most of the time, and are in test_watched_models.py."""
    monkeypatch.setattr(Models, "verify", lambda *_: None)


def watched(edits, **settings):
    """The report, and the script's variables."""
    names, code = {}, compile(edited(edits), "script.py", "exec")
    return watch(lambda: exec(code, names), **settings), names


def found(report):
    findings = (finding for part in report.components for finding in part.findings)
    return {(f.requirement, *f.cause.faults) for f in findings if f.cause}


@pytest.mark.parametrize(("requirement", "fault", "edits"), MISTAKES, ids=[m[1] for m in MISTAKES])
def test_a_mistake_is_named(requirement, fault, edits):
    part = {"STEP": DECODING_ONLY, "MODE": {}}.get(requirement[:4], TRAINING_ONLY)
    report, _ = watched(edits | part)
    assert (requirement, fault) in found(report), str(report)
    assert report.exit_code == 1
    assert not any(item.blocks for item in report.unjudged), str(report)


def test_ranks_that_share_batches_or_drift_apart_are_named():
    ledgers = []
    for rank in (0, 1):
        with (watcher := Watcher(Settings())).watching():
            exec(edited({"0.01)": f"0.0{1 + rank})", **TRAINING_ONLY}), {})
        ledgers.append(replace(watcher.finish(), rank=rank))
    assert found(make_report("script", ledgers, Settings(), frozenset())) == {*OF_RANKS.items()}


def test_every_requirement_and_fault_of_scripts_is_planted():
    own = {name for name, r in requirements().items() if r.chapter == "10-scripts.md"}
    assert own == {"RUN-1", *OF_RANKS, *(requirement for requirement, _, _ in MISTAKES)}
    planted = {*OF_RANKS.values(), *(fault for _, fault, _ in MISTAKES)}
    assert {name for name, fault in FAULTS.items() if fault.part == "script"} <= planted


PRACTICES = {
    **{f"training: {name}": edits | TRAINING_ONLY for name, edits in LEGITIMATE.items()},
    **{f"decoding: {name}": edits | DECODING_ONLY for name, edits in LEGITIMATE_DECODING.items()},
}


@pytest.mark.parametrize("name", PRACTICES)
def test_legitimate_practice_passes_and_computes_the_same(name):
    report, ours = watched(PRACTICES[name])
    assert report.exit_code == 0, str(report)
    state, theirs = torch.get_rng_state(), {}
    with torch.compiler.set_stance("force_eager"):
        exec(edited(PRACTICES[name]), theirs)
    assert torch.equal(state, torch.get_rng_state())
    pairs = zip(ours["model"].parameters(), theirs["model"].parameters(), strict=True)
    assert all(torch.equal(one, other) for one, other in pairs)


def test_the_report_states_what_was_measured():
    report, _ = watched({'reduction="sum"': 'reduction="sum", label_smoothing=0.1'})
    assert {
        "form       cross-entropy over 48 classes, with smoothing 0.1",
        "step       AdamW, β 0.9 and 0.999, ε 1e-08, weight decay 0.01",
        "rate       0.0001, 0.0002, 0.0003",
        "sampler    temperature 0.8, top-p 0.9",
    } <= set(report.measured)
    assert "peak 0.01 at its step 100;" in str(report)


def test_a_rate_function_with_an_effect_is_not_called():
    counted = {
        "    if step < 100:": "    calls.append(step)\n    if step < 100:",
        "= 3\n": "= 3\ncalls = []\n",
    }
    report, names = watched(RATE_BY_HAND | counted | TRAINING_ONLY)
    assert (report.exit_code, names["calls"]) == (0, [0, 1, 2])


def test_only_what_differs_can_be_declared_as_meant():
    means = {"/ count": "/ real[:, 1:].sum() / 2", **TRAINING_ONLY}
    assert watched(means, expect={"mean-of-means": "meant"})[0].exit_code == 0
    stale = {"optimiser.zero_grad()": "", **TRAINING_ONLY}
    assert watched(stale, expect={"gradients-not-cleared": "meant"})[0].exit_code == 1
    with pytest.raises(InputError, match="mean-of-means=meant"):
        watched(means, expect={"mean-of-means": "yes"})


def test_a_crash_or_no_model_is_unverified():
    report, _ = watched({"sample()\nsearch()": "{}['beam']"})
    assert (report.exit_code, report.reason) == (2, "it raises KeyError: 'beam'")
    assert "updates: 3" in str(report)
    report = watch(lambda: torch.ones(3).sum())
    assert (report.exit_code, report.reason) == (2, "no PyTorch model was seen to run")
