"""The examples in the docs of the suite do what the docs say."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from transformer_conformance import verify
from transformer_conformance.records.settings import Settings, declarations
from transformer_spec import Adapter

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "adapters.md").read_text("utf-8")
MODEL, ADAPTER, SEARCH = re.findall(r"```python\n(.*?)```", PAGE, re.S)


def test_the_example_fails_until_it_is_mended(tmp_path, tspec_process):
    def verify(model):
        (tmp_path / "model.py").write_text(model)
        options = ["--dtype", "float32", "--profile", "quick"]
        return tspec_process("verify", "adapter.py", *options, cwd=tmp_path, text=True)

    (tmp_path / "adapter.py").write_text(ADAPTER)
    before = verify(MODEL)
    assert before.returncode == 1
    assert re.search(
        r"^attention +fragile.*^multi_head_attention +FAILS", before.stdout, re.S | re.M
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter.py", "model.py"]
    assert "heads-reshaped" in before.stdout
    assert verify(MODEL.replace("heads.reshape", "heads.transpose(1, 2).reshape")).returncode == 0


def test_the_example_needs_no_adapter(tmp_path):
    (path := tmp_path / "model.py").write_text(MODEL)
    _, report = verify(path, profile="quick", dtypes=["float32"]).components
    assert any(f.cause and f.cause.faults == ("heads-reshaped",) for f in report.findings)


def test_the_stand_in_for_a_search():
    def search(model, source, beam, alpha, limit, bos, eos):
        memory, live, done = model.encode(source), [(0.0, [bos])], []
        for length in range(1, limit + 1):
            rows = model.decode(torch.tensor([ids for _, ids in live]), memory)[:, -1]
            pairs = zip(live, rows.log_softmax(-1).tolist(), strict=True)
            more = [(s + p, [*ids, t]) for (s, ids), row in pairs for t, p in enumerate(row)]
            best = sorted(more, key=lambda option: -option[0])[: 2 * beam]
            done += [
                (s / ((5 + length) / 6) ** alpha, ids[:-1]) for s, ids in best if ids[-1] == eos
            ]
            live = [(s, ids) for s, ids in best if ids[-1] != eos][:beam]
            if done and max(done)[0] >= live[0][0] / ((5 + limit) / 6) ** alpha:
                break
        return max(done or live, key=lambda option: option[0])[1][1:]

    adapter = Adapter("torch")
    exec(
        SEARCH,
        {
            "adapter": adapter,
            "SimpleNamespace": SimpleNamespace,
            "mine": SimpleNamespace(search=search),
        },
    )
    assert verify(adapter, profile="quick").verdict == "conforms"


KERNEL = """
import torch

def my_attention(q, k, v, mask=None, causal=False):
    assert q.shape[-1] in (16, 32)
    keep = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool)
    keep = (keep.tril() if causal else keep) & (True if mask is None else mask)
    scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~keep, -torch.inf)
    return scores.softmax(-1) @ v
"""


def test_a_kernel_in_its_own_ci_passes_until_its_known_failure_is_stale(examples, shell, tmp_path):
    (test,), (settings,), (workflow,) = (
        examples("docs/ci.md", language) for language in ("python", "toml", "yaml")
    )
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_conformance.py").write_text(test)
    (tmp_path / "pyproject.toml").write_text(settings)
    (tmp_path / "kernel.py").write_text(KERNEL)
    command = re.search("tspec verify .*", workflow)[0]
    done = shell(f"{command}; test -s report.xml -a -s report.html; cd tests; pytest -q")
    assert (done.returncode, "1 xfailed" in done.stdout) == (0, True), done.stdout + done.stderr
    mended = KERNEL.replace("~keep,", "~keep & keep.any(-1, True),")
    (tmp_path / "kernel.py").write_text(mended.replace("@ v", "@ v * keep.any(-1, True)"))
    done = shell(f"{command} --check MSK-7")
    assert (done.returncode, "STALE: attention-MSK-7" in done.stdout) == (1, True)


@pytest.mark.parametrize("page", ["docs/verifying.md", "docs/binding.md"])
def test_the_settings_are_accepted(examples, page, tmp_path):
    (text,) = examples(page, "toml")
    (path := tmp_path / "pyproject.toml").write_text(text)
    assert Settings(**declarations(path)) != Settings()


def test_verifying_from_python(examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(MODEL)
    names = {"MultiHeadAttention": torch.nn.MultiheadAttention}
    exec(examples("docs/verifying.md", "python")[0], names)
    assert [component.component for component in names["report"].components] == ["attention"]


def test_verifying_a_live_model(examples, capsys):
    exec(examples("docs/observing.md", "python")[0], {})
    assert "eps is 0.001 here, and 1e-05 in the 5 others" in capsys.readouterr().out


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_the_port(examples, shell, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    done = shell(examples("docs/porting.md", "sh")[1])
    assert (done.returncode, "outputs: conforms" in done.stdout) == (0, True), done.stdout


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_every_link_leads_somewhere(page):
    text = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
