import pytest
from filelock import FileLock

import toy_corpus


@pytest.fixture(scope="session")
def run(tmp_path_factory, tspec_process, worker_id):
    """A toy run that has learned its task, trained once for all the workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "toy run"
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "run").exists():
            arguments = toy_corpus.write(folder, toy_corpus.ENOUGH)
            done = tspec_process("train", *arguments, "--out", folder / "run", "--max-steps", 800)
            assert done.returncode == 0, done.stderr
            assert b"validation loss" in done.stderr
    return folder / "run"


@pytest.fixture
def files(tmp_path):
    return toy_corpus.write(tmp_path)
