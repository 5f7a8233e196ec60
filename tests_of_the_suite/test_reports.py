"""Known failures, JUnit XML and the web page."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

import zoo
from transformer_conformance import verify
from transformer_conformance.reporting.html_page import to_html
from transformer_conformance.reporting.junit import to_junit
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
