"""Every check can fail, and every requirement has a check."""

import itertools

import numpy as np
import pytest

import zoo
from planted import EVERY_CHECK, mistakes, named_in
from transformer_conformance import verify
from transformer_spec import Adapter
from transformer_spec.requirements import requirements


def test_requirements_and_checks_cover_each_other():
    """One that only a whole model or a script can show has to be judged where those are."""
    checked = {requirement for _, requirement in EVERY_CHECK}
    assert checked <= requirements().keys()
    assert requirements().keys() - checked - named_in("observing", "watching") == set()
    assert len(set(EVERY_CHECK)) == len(EVERY_CHECK)


def test_every_check_has_a_planted_mistake():
    assert [check for check in EVERY_CHECK if not mistakes(*check)] == []


@pytest.mark.parametrize(
    ("component", "requirement", "build", "expect"),
    [
        pytest.param(component, requirement, build, expect, id=f"{component}-{requirement}-{name}")
        for component, requirement in EVERY_CHECK
        for name, build, expect in mistakes(component, requirement)
    ],
)
def test_the_check_catches_its_mistake(component, requirement, build, expect):
    options = {"components": [component], "checks": [requirement], "dtypes": ["float32"]}
    (report,) = verify(build(), expect=expect, **options).components
    (finding,) = report.findings
    must = requirements()[requirement].level == "MUST"
    assert (finding.requirement, report.verdict) == (requirement, "fails" if must else "fragile")
    assert requirement == "POS-2" or not finding.message.startswith("raises")


def test_trouble_in_a_dtype_counts_only_if_it_is_claimed():
    adapter, options = zoo.build("narrow angles"), {"components": ["positional_encoding"]}
    assert verify(adapter, **options).verdict == "fragile"
    assert verify(adapter, dtypes=["bfloat16"], **options).verdict == "fails"
    adapter.dtypes = ("float32", "bfloat16")
    assert verify(adapter, **options).verdict == "fails"


def test_stray_dropout_is_not_mistaken_for_a_broken_mask():
    (report,) = verify(
        zoo.build("fixed rate"), components=["encoder_layer"], dtypes=["float32"]
    ).components
    broken = {finding.requirement: finding.message for finding in report.findings}
    assert set(broken) == {"GEN-5", "DRP-4"}
    assert broken["GEN-5"] == "output is random in training mode, with a dropout rate of 0"


def test_a_failure_is_shrunk():
    adapter, calls, first_failure = Adapter("numpy"), itertools.count(), []

    @adapter.component
    def softmax(scores):
        """Right in the first probes and until it meets a large case, then wrong at any size."""
        if next(calls) > 4 and min(scores.shape) > 1 and not first_failure:
            first_failure.extend(scores.shape)
        return np.zeros((1, *scores.shape) if first_failure else scores.shape)

    (finding,) = verify(adapter, checks=["GEN-1"]).components[0].findings
    sizes = dict(pair.split("=") for pair in finding.smallest.split(":")[0].split(", "))
    assert sum(int(sizes[axis]) for axis in ("batch", "queries", "keys")) < sum(first_failure)
