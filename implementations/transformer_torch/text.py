"""Reading text, one sentence a line."""

import gzip
import io
import itertools
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from transformer_spec import InputError

LONGEST_LINE = 100_000
"""In characters."""

_WINDOW_BYTES = 2**17


def decode_lines(stream: Iterable[bytes], name: str, first: int = 1) -> Iterator[str]:
    """Lines end at a line feed only: U+0085 and U+2028 occur inside real sentences."""
    for number, line in enumerate(stream, first):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError as error:
            raise InputError(f"{name}, line {number}: not UTF-8 ({error.reason})") from error


def too_long(number: int) -> InputError:
    return InputError(f"line {number} has over {LONGEST_LINE:,} characters; split it into lines")


def windows(stream: io.BufferedIOBase, name: str) -> Iterator[tuple[int, list[str]]]:
    """The lines that have arrived, after the number of the first. From a terminal that is one."""
    number, most = 1, 4 * LONGEST_LINE + 3
    while block := stream.read1(_WINDOW_BYTES):
        rest = b"" if block.endswith(b"\n") else stream.readline(most)
        lines = io.BytesIO(block + rest).readlines()
        if len(rest) == most:
            raise too_long(number + len(lines) - 1)
        yield number, list(decode_lines(lines, name, number))
        number += len(lines)


def read_lines(path: Path) -> Iterator[str]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            yield from decode_lines(stream, str(path))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}") from error


def read_pairs(source: Path, target: Path) -> Iterator[tuple[str, str]]:
    """Editors leave blank lines at the end of a file; they pair with nothing."""
    blank, has_source, has_target = 0, False, False
    for left, right in itertools.zip_longest(read_lines(source), read_lines(target)):
        filled = bool(left and not left.isspace()), bool(right and not right.isspace())
        if not any(filled):
            blank += 1
            continue
        if left is None or right is None:
            counts = [sum(1 for _ in read_lines(path)) for path in (source, target)]
            raise InputError(
                f"{source} has {counts[0]:,} lines but {target} has {counts[1]:,}; "
                "line n of one must be the translation of line n of the other"
            )
        yield from [("", "")] * blank
        yield left, right
        blank, has_source, has_target = 0, has_source or filled[0], has_target or filled[1]
    if not (has_source and has_target):
        raise InputError(f"{source} and {target} hold no sentence pairs")
