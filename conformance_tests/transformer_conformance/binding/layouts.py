"""The ways in which code arranges the batch, head and length axes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """How to get there from the spec's (batch, [heads,] length, ...)."""

    name: str
    swap: tuple[int, int] | None = None
    one_by_one: bool = False
    """Each sample gets a call of its own."""
    unbatched: bool = False
    keeps_heads: bool = False
    """Otherwise the heads of plain attention are folded into the batch."""


BATCH_FIRST = Layout("batch first")
SEQUENCE_FIRST = Layout("sequence first", swap=(0, 1))
UNBATCHED = Layout("unbatched", one_by_one=True, unbatched=True)
ONE_SAMPLE = Layout("a batch of one", one_by_one=True)
WITH_HEADS = (
    Layout("batch, heads, length", keeps_heads=True),
    Layout("batch, length, heads", swap=(1, 2), keeps_heads=True),
)

LAYOUTS = {
    layout.name: layout
    for layout in (BATCH_FIRST, SEQUENCE_FIRST, UNBATCHED, ONE_SAMPLE, *WITH_HEADS)
}


def tiers(library: str, pinned: str | None, heads: bool = False) -> list[list[Layout]]:
    """Probes choose within a tier. A later tier is for code that runs in no earlier one.

    Calling with fewer axes can hide a confusion of axes, so it is a last resort, except in NumPy,
    where code for one sequence is common.
    """
    if pinned:
        return [[LAYOUTS[pinned]]]
    usual = [*WITH_HEADS[: 2 * heads], BATCH_FIRST, SEQUENCE_FIRST]
    if library == "numpy":
        return [[*usual, UNBATCHED], [ONE_SAMPLE]]
    return [usual, [UNBATCHED, ONE_SAMPLE]]
