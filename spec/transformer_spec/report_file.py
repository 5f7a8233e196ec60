"""The guard on `--json FILE`."""

import json
from pathlib import Path

from transformer_spec.errors import InputError


def check_report_path(path: Path | None, key: str) -> None:
    """Refuse, before any work, a path that cannot be written or that holds something else.

    An earlier report of the same kind, which is a JSON object with `key`, may be replaced. A slip
    such as `tspec verify --json model.py` must not cost the user that file.
    """
    if path is None:
        return
    if not path.parent.is_dir() or path.is_dir():
        raise InputError(f"cannot write {path}: expected a file in a folder that exists")
    if path.is_file() and path.stat().st_size:
        try:
            json.loads(path.read_bytes())[key]
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"{path} exists and is not an earlier report; left as it is"
            ) from error
