"""The adapter in the docs does what the docs say."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "adapters.md").read_text("utf-8")
MODEL, ADAPTER = re.findall(r"```python\n(.*?)```", PAGE, re.S)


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
