"""A checksum in a picture's metadata, which shows that it is ours and that nobody has edited it."""

import hashlib
import re
import zlib
from pathlib import Path

from transformer_spec import InputError

BLANK = "tspec attend " + "0" * 16
"""What a picture gives as its creator, for `seal` to fill in."""

_MARK = re.compile(rb"tspec attend [0-9a-f]{16}")
_LARGEST = 2**28
"""In bytes; no picture of ours comes near it."""


def seal(picture: bytes) -> bytes:
    digest = hashlib.sha256(_marked(picture, BLANK)).hexdigest()
    return _marked(picture, BLANK[:-16] + digest[:16])


def require_replaceable(path: Path) -> None:
    """The mark alone would not do: a document that includes our picture has it too."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    picture = path.read_bytes() if path.is_file() and path.stat().st_size < _LARGEST else b""
    if not _MARK.search(picture) or seal(picture) != picture:
        raise InputError(f"{path} exists and is not a picture as tspec drew it; left as it is")


def _marked(picture: bytes, mark: str) -> bytes:
    found = _MARK.search(picture)
    assert found
    before, after = picture[: found.start()] + mark.encode(), picture[found.end() :]
    if picture.startswith(b"\x89PNG"):  # The mark ends a chunk, whose own checksum follows.
        after = zlib.crc32(before[before.rfind(b"tEXt") :]).to_bytes(4) + after[4:]
    return before + after
