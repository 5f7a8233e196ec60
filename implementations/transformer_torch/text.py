"""Reading text, one sentence a line."""

import gzip
import io
import itertools
import unicodedata
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from transformer_spec import InputError

LONGEST_LINE = 100_000
"""In characters. A longer line is not translated."""

_LARGEST_LINE_BYTES = 2**26
"""A file with a longer line is not read."""
_WINDOW_BYTES = 2**17
_SHOWN_CHARACTERS = 100


def normalise(line: str) -> str:
    """NFC and single spaces. SentencePiece's own NFKC would rob a model of ， and ²."""
    return " ".join(unicodedata.normalize("NFC", line).split())


def has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def shown(text: str) -> str:
    """The user's text for a message: short, and with nothing that a terminal would obey."""
    plain = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_SHOWN_CHARACTERS])
    if max(len(text), len(plain)) > _SHOWN_CHARACTERS:
        return plain[: _SHOWN_CHARACTERS - 1] + "…"
    return plain


def _decode(line: bytes, name: str, number: int) -> str:
    """Lines end at a line feed only: CR, U+0085 and U+2028 occur inside real sentences."""
    if b"\0" in line:
        raise InputError(
            f"{name}, line {number}: not UTF-8 (it has a NUL byte, as UTF-16 has); save it as UTF-8"
        )
    try:
        return line.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{name}, line {number}: not UTF-8 ({error.reason})") from error


def _require_line_feeds(first_line: bytes, name: str, *, is_all: bool) -> None:
    """A text that is one line, with CR in it, is taken for many that end in CR."""
    if is_all and b"\r" in first_line.strip():
        raise InputError(f"{name}: its lines end in CR alone; save it with LF or CRLF line ends")


def too_long(number: int) -> InputError:
    return InputError(f"line {number} has over {LONGEST_LINE:,} characters; split it into lines")


def windows(stream: io.BufferedIOBase, name: str) -> Iterator[tuple[int, list[str]]]:
    """The lines that have arrived, after the number of the first. From a terminal that is one."""
    number, most = 1, 4 * LONGEST_LINE + 3
    while block := stream.read1(_WINDOW_BYTES):
        rest = b"" if block.endswith(b"\n") else stream.readline(most)
        lines = io.BytesIO(block + rest).readlines()
        if number == 1:
            # More may be on its way after a line feed, and waiting for it would stall a terminal.
            is_all = not lines[0].endswith(b"\n") or (len(lines) == 1 and block.count(b"\r") > 2)
            _require_line_feeds(lines[0], name, is_all=is_all)
        if len(rest) == most:
            raise too_long(number + len(lines) - 1)
        yield number, [_decode(line, name, place) for place, line in enumerate(lines, number)]
        number += len(lines)


def read_lines(path: Path) -> Iterator[str]:
    name = str(path)
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            for number, line in enumerate(
                iter(partial(stream.readline, _LARGEST_LINE_BYTES), b""), 1
            ):
                is_cut = len(line) == _LARGEST_LINE_BYTES
                if number == 1:
                    _require_line_feeds(line, name, is_all=is_cut or not stream.peek(1))
                if is_cut:
                    raise InputError(
                        f"{name}, line {number}: over 64 MiB; give one sentence a line"
                    )
                yield _decode(line, name, number)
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
