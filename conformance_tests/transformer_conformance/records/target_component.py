"""One component of a target, ready to be examined, whether an adapter gave it or binding did."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformer_spec import Block
from transformer_spec.adapter import WholeModel
from transformer_spec.variants import Choices


@dataclass(frozen=True, kw_only=True)
class TargetComponent:
    component: str
    target: str
    """Its name in a report."""
    library: str
    make: Callable[..., Any] | Exception
    """What an adapter's function is, or the `Unverifiable` or `Violation` that binding met."""
    dtypes: tuple[str, ...] = ()
    """The dtypes that it claims to support."""

    name: str = ""
    """The class or function that was bound. An adapter's component has none."""
    location: str = ""
    """Its file and line."""
    conventions: Mapping[str, str] = field(default_factory=dict)
    """What binding inferred."""
    settled: Choices = field(default_factory=dict)
    """The variants that its name or its way of being called settles."""
    host: Any = None
    """For a kernel: its library, as binding has set it up."""
    heads: int = 1
    """Its number of heads, if its builder does not take one."""
    held: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The only values of some draws that it can be given, or given in reasonable time."""
    unmatched: str = ""
    """Why its weights do not have the spec's names, so that only the laws can run."""
    flaw: str = ""
    """How its parameters break GEN-7 in a way that their shapes do not show."""
    tentative: str = ""
    """Why a wrong output that no catalogued fault explains may be the binding's own mistake."""
    doubt: str = ""
    """What binding left open. It can still fail, but it cannot conform."""
    adopt: Callable[[Any, int], tuple[Block[Any], Mapping[str, str]]] | None = None
    """For a model: takes a live instance and its heads, and also gives where its norms are."""


@dataclass(frozen=True, kw_only=True)
class TargetModel:
    """A whole model of a target, ready to be observed."""

    model: WholeModel
    target: str
    """Its name in a report."""
    component: str = "transformer"
    name: str = ""
    """Its class, unless an adapter gave it."""
    conventions: Mapping[str, str] = field(default_factory=dict)
    """What binding inferred."""
