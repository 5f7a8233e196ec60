"""Reading text files, one sentence a line."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from transformer_spec import InputError


def decode_lines(stream: Iterable[bytes], name: str) -> Iterator[str]:
    """Lines end at a line feed only: U+0085 and U+2028 occur inside real sentences."""
    for number, line in enumerate(stream, 1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError as error:
            raise InputError(f"{name}, line {number}: not UTF-8 ({error.reason})") from error


def read_lines(path: Path) -> list[str]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
            return list(decode_lines(stream, str(path)))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}") from error


def read_parallel(source: Path, target: Path) -> tuple[list[str], list[str]]:
    sources, targets = read_lines(source), read_lines(target)
    # Editors leave blank lines at the end of a file; they pair with nothing.
    ends = [
        max((n for n, line in enumerate(side, 1) if line.strip()), default=0)
        for side in (sources, targets)
    ]
    if max(ends) > min(len(sources), len(targets)):
        raise InputError(
            f"{source} has {len(sources):,} lines but {target} has {len(targets):,}; "
            "line n of one must be the translation of line n of the other"
        )
    if not all(ends):
        raise InputError(f"{source} and {target} hold no sentence pairs")
    return sources[: max(ends)], targets[: max(ends)]
