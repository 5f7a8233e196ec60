"""A fault is data. One of value is a change to the reference; one of behaviour has signs."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from transformer_conformance.harness.candidate import Candidate
from transformer_conformance.harness.draw import Regime
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.exceptions import Violation
from transformer_reference.substitution import Function, Replacement

Form = tuple[Replacement, ...]
"""Stand-ins, called as in `transformer_reference.variants`. Variants are applied on top."""


class Evidence(Protocol):
    """A broken check, and the experiments that can follow it up."""

    requirement: str
    violation: Violation
    picks: Mapping[str, Any]
    """The draws of the smallest case."""
    candidate: Candidate
    is_precise: bool
    """Whether the dtype is float32 or better."""

    def passes(self, regime: Regime, form: Form = ()) -> bool:
        """The same check on cases like the smallest but for `regime`, against `form` if given."""

    def matches(self, regime: Regime, form: Form) -> bool:
        """Whether in `regime` the output is that of the reference with `form`."""

    def runs(self, regime: Regime) -> bool:
        """Whether one case in `regime` gives an output of the right shape."""

    def holds(self, *requirements: str) -> bool:
        """Whether none of these is broken in the main dtype."""

    def holds_in_float32(self) -> bool: ...

    def trial(self, regime: Regime) -> Trial: ...


Sign = Callable[[Evidence], bool]


@dataclass(frozen=True)
class Fault:
    """`part` is the innermost component that can hold it. `forms` are the ways it is written."""

    id: str
    part: str
    cause: str
    remedy: str
    forms: Sequence[Form] = ()
    signs: Sequence[Sign] = ()


def each(function: str, *stand_ins: Function) -> list[Form]:
    return [((function, stand_in),) for stand_in in stand_ins]


def seen_in(*requirements: str, saying: str = "", when: Sign = lambda seen: True) -> list[Sign]:
    """A sign: one of these is broken, with such a message, and the experiment `when` agrees."""

    def sign(seen: Evidence) -> bool:
        named = seen.requirement in requirements and re.search(saying, seen.violation.message)
        return bool(named) and when(seen)

    return [sign]
