"""The numbered requirements, read from the chapters, which are their only statement."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_HEADING = re.compile(
    r"### (?P<id>[A-Z]+-\d+) (?P<level>MUST|SHOULD): (?P<title>.+) \((?P<source>.+)\)"
)


@dataclass(frozen=True)
class Requirement:
    id: str
    level: str
    title: str
    source: str
    """The paper's section, or "not in the paper"."""
    text: str
    chapter: str


@cache
def requirements() -> dict[str, Requirement]:
    found = {}
    for chapter in sorted((Path(__file__).parent / "chapters").glob("*.md")):
        for section in re.split(r"^(?=#+ )", chapter.read_text(encoding="utf-8"), flags=re.M):
            heading, _, text = section.partition("\n")
            if match := _HEADING.fullmatch(heading):
                found[match["id"]] = Requirement(
                    **match.groupdict(), text=text.strip(), chapter=chapter.name
                )
    return found
