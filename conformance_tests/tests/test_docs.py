"""The adapters in the docs do what the docs say."""

import re
from pathlib import Path
from types import SimpleNamespace

import torch

from transformer_conformance import verify
from transformer_spec import Adapter

PAGE = (Path(__file__).parents[2] / "docs" / "adapters.md").read_text("utf-8")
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
