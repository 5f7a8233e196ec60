"""Known failures, JUnit XML and the web page."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

import zoo
from transformer_conformance import verify
from transformer_conformance.reporting.html_page import to_html
from transformer_conformance.reporting.junit import to_junit
from transformer_conformance.reporting.report import Report
from transformer_conformance.reporting.results import (
    CheckResult,
    ComponentReport,
    Finding,
    Unjudged,
)
from transformer_spec import InputError

pytest_plugins = "pytester"

HOSTILE = "</pre><script>document.title = 'run'</script><img src=x>\x1b[2J"
ATTENTION = {"components": ["attention"], "dtypes": ["float32"], "profile": "quick"}


@pytest.mark.parametrize(
    ("fault", "known", "status", "outcomes"),
    [
        ("scale by d_k", {}, 1, {"failed": 1}),
        ("scale by d_k", {"attention-ATT-1": "being rewritten"}, 0, {"xfailed": 1, "passed": 1}),
        ("scale by d_k", {"ATT-10": "another"}, 1, {"failed": 1, "passed": 1}),
        (None, {"ATT-1": "mended since"}, 1, {"failed": 1, "passed": 1}),
    ],
)
def test_a_known_failure_is_accepted_until_it_is_stale(pytester, fault, known, status, outcomes):
    options = {**ATTENTION, "checks": ["ATT-1"], "known": known}
    report = verify(zoo.build(fault), **options)
    assert report.exit_code == status
    assert ElementTree.fromstring(to_junit(report)).get("failures") == str(status)
    pytester.makepyfile(
        "import zoo\nfrom transformer_conformance import conformance_tests\n"
        f"test_mine = conformance_tests(zoo.build({fault!r}), **{options!r})"
    )
    pytester.runpytest_inprocess("-p", "no:xdist").assert_outcomes(**outcomes)


def test_a_known_failure_needs_a_reason():
    with pytest.raises(InputError, match="needs a reason"):
        verify(known={"ATT-1": ""})


@pytest.mark.parametrize("option", ["--junit", "--html"])
def test_only_an_earlier_report_is_overwritten(tspec, option):
    quick = "verify", "--component", "causal_mask", option
    assert tspec(*quick, "report")[0] == tspec(*quick, "report")[0] == 0
    Path("mine").write_text("<html>mine</html>")
    assert (tspec(*quick, "mine")[0], Path("mine").read_text()) == (2, "<html>mine</html>")


@pytest.fixture
def hostile_report():
    def softmax(scores):
        raise RuntimeError(HOSTILE)

    adapter = zoo.build("scale by d_k")
    adapter.components["softmax"] = softmax
    return verify(adapter, **{**ATTENTION, "components": ["softmax", "attention", "causal_mask"]})


def test_the_xml_is_well_formed_whatever_the_target_says(hostile_report):
    messages = [
        e.get("message") for e in ElementTree.fromstring(to_junit(hostile_report)).iter("failure")
    ]
    assert any("<script>" in message for message in messages)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(hostile_report, tmp_path):
    (path := tmp_path / "report.html").write_text(to_html(hostile_report), encoding="utf-8")
    with sync_playwright() as playwright:
        page, requests = (
            playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(),
            [],
        )
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert (page.title(), requests) == ("adapter: fails", [path.as_uri()])
        assert (page.locator("script, img").count(), "<script>" in page.inner_text("body")) == (
            0,
            True,
        )
        assert page.locator("td[style*=hsl]").first.is_visible()
        page.get_by_text("The smallest failing input").last.click()
        assert "query = array" in page.inner_text("body")


def made_up(verdict=None, unjudged=()):
    finding = verdict and Finding(
        requirement="ATT-1",
        verdict=verdict,
        message="the scale is 0.3",
        dtype="float32",
        location="layers.1.mixer, model.py:41",
        accept="--expect scale=0.3",
    )
    status = "broken" if finding else "passed"
    check = CheckResult(requirement="ATT-1", dtype="float32", status=status, finding=finding)
    part = ComponentReport(
        component="attention", target="m", measured=("2 layers",), checks=(check,)
    )
    settings = {"device": "cpu", "profile": "quick", "seed": 0, "strict": False}
    return Report(target="m", components=(part,), absent=(), unjudged=unjudged, **settings)


def every_format(report):
    return str(report), json.dumps(report.to_json()), to_junit(report), to_html(report)


def test_a_difference_exits_1_and_says_where_it_is_and_how_to_accept_it():
    report = made_up("differs", (Unjudged(name="A", kind="module", reason="idle", blocks=True),))
    assert (report.verdict, report.exit_code) == ("differs", 1)
    assert ElementTree.fromstring(to_junit(report)).get("failures") == "1"
    for text in every_format(report):
        assert all(part in text for part in ("2 layers", "model.py:41", "--expect scale=0.3"))


@pytest.mark.parametrize(
    ("blocks", "verdict", "status"), [(0, "conforms", 0), (1, "unverified", 2)]
)
def test_what_no_check_reached_is_in_every_format(blocks, verdict, status):
    item = Unjudged(name="m.py:Mixer", kind="module", reason="never run", blocks=bool(blocks))
    report = made_up(unjudged=(item,))
    assert (report.verdict, report.exit_code) == (verdict, status)
    assert all("m.py:Mixer" in text and "never run" in text for text in every_format(report))
    root = ElementTree.fromstring(to_junit(report))
    # These are all the attributes that Jenkins's junit-10.xsd allows on the root, but for the time.
    assert root.attrib == {"name": "tspec", "tests": "2", "failures": "0", "errors": str(blocks)}
