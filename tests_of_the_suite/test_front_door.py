"""`pytest conformance_tests --target`, as a visitor runs it."""

import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from transformer_spec.requirements import requirements

FRONT = Path(__file__).parents[1] / "conformance_tests"
MASK = "import numpy as np\ndef causal_mask(length):\n    return np.tri(length, k={}, dtype=bool)\n"


@pytest.fixture
def front_door(tmp_path):
    """Gives the exit status, and each failure's message by its file and test."""

    def run(code, *options):
        (tmp_path / "model.py").write_text(code)
        arguments = FRONT, "--target", "model.py", "--junit-xml=out.xml", "-pno:cacheprovider"
        command = [sys.executable, "-m", "pytest", *arguments, *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
        return done.returncode, {
            f"{test.get('classname').rpartition('.')[2]}.{test.get('name')}": failure.text
            for test in ElementTree.parse(tmp_path / "out.xml").iter("testcase")
            for failure in test.iter("failure")
        }

    return run


def test_correct_code_passes(front_door):
    assert front_door(MASK.format(0)) == (0, {})


def test_a_leaking_mask_fails_in_the_file_on_causality(front_door):
    status, failures = front_door(MASK.format(1))
    assert status == 1
    assert [name.partition(".")[0] for name in failures] == ["test_causality", "test_whole_target"]
    assert "[causal-off-by-one]" in next(iter(failures.values()))


def test_a_finding_that_no_test_asks_about_still_fails(front_door):
    _, failures = front_door(MASK.format(1), "-k", "not test_causality.py")
    assert "MSK-1" in failures["test_whole_target.test_every_other_requirement_holds"]


def test_checking_nothing_is_no_pass(front_door):
    status, failures = front_door("answer = 42\n", "-k", "test_softmax.py")
    assert status == 1
    assert all("nothing was checked" in text for text in failures.values())


def test_each_requirement_has_a_test_of_its_own():
    """Those of scripts need `tspec watch`."""
    text = "".join(path.read_text("utf-8") for path in FRONT.glob("test_*.py"))
    named = re.findall(r'"([A-Z]+-\d+)"', text)
    assert len(named) == len(set(named)) > 0
    assert set(named) == {n for n, r in requirements().items() if r.chapter != "10-scripts.md"}


def test_the_law_in_the_readme_is_the_real_one(examples):
    (law,) = examples("conformance_tests/README.md", "python")
    assert law in (FRONT / "transformer_conformance/checks/general.py").read_text("utf-8")
