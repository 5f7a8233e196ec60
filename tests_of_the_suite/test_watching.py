"""`watch(function)` names each mistake, and passes legitimate practice without changing it."""

import pytest
import torch

from script_edits import LEGITIMATE, MISTAKES, edited
from transformer_conformance import watch
from transformer_conformance.faults import FAULTS
from transformer_spec.requirements import requirements

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
OF_RANKS = {"BATCH-8": "ranks-share-batches", "UPD-8": "ranks-drift"}


def watched(edits, **settings):
    """The report, and the script's variables."""
    names, code = {}, compile(edited(edits), "script.py", "exec")
    return watch(lambda: exec(code, names), **settings), names


def found(report):
    findings = (finding for part in report.components for finding in part.findings)
    return {(f.requirement, *f.cause.faults) for f in findings if f.cause}


@pytest.mark.parametrize(("requirement", "fault", "edits"), MISTAKES, ids=[m[1] for m in MISTAKES])
def test_a_mistake_is_named(requirement, fault, edits):
    report, _ = watched(edits)
    assert (requirement, fault) in found(report), str(report)
    assert report.exit_code == 1
    assert not any(item.blocks for item in report.unjudged), str(report)


def test_every_requirement_and_fault_of_scripts_is_planted():
    """Those of several processes are planted in test_watch_command.py."""
    own = {name for name, r in requirements().items() if r.chapter == "10-scripts.md"}
    assert own == {"RUN-1", *OF_RANKS, *(requirement for requirement, _, _ in MISTAKES)}
    planted = {*OF_RANKS.values(), *(fault for _, fault, _ in MISTAKES)}
    assert {name for name, fault in FAULTS.items() if fault.part == "script"} <= planted


@pytest.mark.parametrize("name", LEGITIMATE)
def test_legitimate_practice_passes_and_computes_the_same(name):
    report, ours = watched(LEGITIMATE[name])
    assert report.exit_code == 0, str(report)
    state, theirs = torch.get_rng_state(), {}
    with torch.compiler.set_stance("force_eager"):
        exec(edited(LEGITIMATE[name]), theirs)
    assert torch.equal(state, torch.get_rng_state())
    pairs = zip(ours["model"].parameters(), theirs["model"].parameters(), strict=True)
    assert all(torch.equal(one, other) for one, other in pairs)
