"""A folder of results that is filled only once all of them have been made."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformer_spec.errors import InputError


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Gives a scratch folder, whose files move to `path` if the block succeeds.

    An empty folder is filled and not replaced: it may be a shell's working folder, or a mount.
    """
    existed = path.exists()
    if existed and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists and is not an empty folder; choose another")
    path.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path) as scratch:
            yield Path(scratch)
            for file in sorted(Path(scratch).iterdir()):
                file.replace(path / file.name)
    finally:
        if not existed and not any(path.iterdir()):
            path.rmdir()
