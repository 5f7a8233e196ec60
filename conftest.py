import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent


@pytest.fixture(scope="session")
def real_data():
    """Finds a corpus under $TSPEC_DATA, or else ./data. docs/contributing.md has the sources."""

    def find(name):
        folder = Path(os.environ.get("TSPEC_DATA", ROOT / "data")) / name
        if not folder.is_dir():
            pytest.skip(f"needs the real data in {folder}; see docs/contributing.md")
        return folder

    return find


@pytest.fixture
def tspec(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in an empty folder. Gives (exit status, out, err)."""
    from transformer_spec.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TSPEC_JOBS", "1")  # The tests already run side by side.
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tspec", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def tspec_process():
    def run(*arguments, **options):
        command = [Path(sys.executable).with_name("tspec"), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, check=False, **options)

    return run


@pytest.fixture(scope="session")
def examples():
    """The fenced blocks of one language in a page of the manual."""
    return lambda page, language: re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M
    )


@pytest.fixture
def shell(tmp_path):
    """Runs a script in an empty folder, with this environment's commands on the path."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "encoding": "utf-8"}
    return lambda script: subprocess.run(
        ["bash", "-ec", script], capture_output=True, check=False, **options
    )
