"""What the comparison of a port with its original found."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from transformer_conformance.faults import FAULTS
from transformer_conformance.reporting.text import printable


@dataclass(frozen=True, kw_only=True)
class Comparison:
    original: str
    dtype: str
    budgets: Mapping[str, float]
    """Each stage's error as a multiple of what rounding explains, in order."""
    first: str | None = None
    """The first stage that differs. A setting such as eps can differ within the budget."""
    location: str = ""
    """Of that stage, in the port."""
    causes: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()
    unjudged: tuple[str, ...] = ()

    @property
    def exit_code(self) -> int:
        return 1 if self.first else 2 if self.unjudged or not self.budgets else 0

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        yield f"compared with: {self.original}, each stage on the same input"
        yield ""
        width = max(map(len, self.budgets), default=0)
        for name, used in self.budgets.items():
            line = f"{name:<{width}}  {used:>12,.2f} × budget"
            yield f"{line}  DIVERGES" if used > 1 or name == self.first else line
        yield from (f"not judged: {what}" for what in self.unjudged)
        yield ""
        if not self.first:
            yield f"these stages agree with the original, within the {self.dtype} budget"
            return
        yield f"first to differ: {self.first}" + (f", at {self.location}" if self.location else "")
        yield from (f"  cause    {cause}" for cause in self.causes)
        for fault in map(FAULTS.__getitem__, self.faults):
            yield f"  cause    {fault.cause} [{fault.id}]"
            yield f"  remedy   {fault.remedy}"
