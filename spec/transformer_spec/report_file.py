"""The guard on `--json FILE` and the like."""

import os
import re
from pathlib import Path

from transformer_spec.errors import InputError


def check_report_path(path: Path | None, mark: str) -> None:
    """Refuse, before any work, a path that cannot be written or that holds something else.

    An earlier report of the same kind, which starts as one and has `mark`, may be replaced. A slip
    such as `tspec verify --json model.py` must not cost the user that file.
    """
    if path is None:
        return
    if not path.parent.is_dir() or path.is_dir():
        raise InputError(f"cannot write {path}: expected a file in a folder that exists")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied")
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(200)
        if start and not re.match(rb"(?s)(?=[{<]).*" + re.escape(mark.encode()), start):
            raise InputError(f"{path} exists and is not an earlier report; left as it is")
