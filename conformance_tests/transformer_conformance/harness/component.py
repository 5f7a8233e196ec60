"""All that the runner knows about a component and its checks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from transformer_conformance.harness.draw import Regime
from transformer_conformance.oracle.evaluation import Formula
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array
from transformer_spec import Block, Config
from transformer_spec.variants import Choices

if TYPE_CHECKING:
    from transformer_conformance.harness.candidate import Candidate
    from transformer_conformance.harness.trial import Trial

Need = Callable[["Candidate", Choices], str | None]
"""Why a check does not apply to a candidate, or None if it does."""


@dataclass(frozen=True)
class Check:
    """`test` raises a `Violation`. Hypothesis runs it on cases from each regime in turn."""

    requirement: str
    test: Callable[[Trial], None]
    regimes: Sequence[Regime] = ({},)
    needs: Sequence[Need] = ()
    dtypes: Literal["main", "claimed", "every"] = "main"
    """Which of the dtypes that are tried it runs in. The main one is the first claimed."""
    is_formula: bool = False
    after_formula: bool = False
    """It compares with the reference, so under a wrong formula it would blame the wrong thing."""
    after: Sequence[str] = ()
    """Other requirements that it presumes."""
    features: Sequence[str] = ()
    """It belongs to an extension, and is left out unless the candidate takes one of these."""
    weight_free: bool = False
    """It holds whatever the weights mean, and in attention that knows about positions too."""
    telling: Sequence[Regime] = ()
    """If it compares with the reference: a few regimes that tell one fault from another."""
    only_if_declared: bool = False
    """It is left out unless the user has declared a variant that concerns the component."""
    effort: float = 1
    """Scales the profile's number of cases."""


@dataclass(frozen=True)
class Search:
    """Variants that show in the output, and the cases that tell their values apart."""

    variants: Sequence[str]
    probes: Sequence[Regime]
    needs: Sequence[Need] = ()
    admits: Callable[[Choices], bool] = lambda choices: True
    """Whether a combination is legitimate."""


def call_block(block: Block[Any], case: Case, arity: int, keywords: Mapping[str, Any]) -> Any:
    """The last argument fills any further places: self-attention passes one array three times."""
    arguments = list(case.arguments.values())
    arguments += arguments[-1:] * (arity - len(arguments))
    return block.call(*arguments[:arity], **keywords)


@dataclass(frozen=True, kw_only=True)
class Component:
    name: str
    draw: Callable[[Trial], Case]
    formula: Formula
    checks: Sequence[Check]

    fields: tuple[str, ...] | None = None
    """For a Block, the fields of Config that its builder must take. None for a plain function."""
    parts: Sequence[str] = ()
    """The components that it is built from, at any depth, the innermost first."""
    fewest_arguments: int | None = None
    invoke: Callable[[Block[Any], Case, int, Mapping[str, Any]], Any] = call_block
    dtypes: Sequence[str] | None = None
    """The only dtypes that make sense; none at all if its arguments are not arrays."""
    sight: Callable[[Trial, Case], Mapping[str, Array]] | None = None
    """For each axis of keys, which of them each query may see: (batch, queries, keys)."""

    fit: Callable[[Candidate, Config], Config] | None = None
    """Reads the fields that a builder does not take from what it built; by default, as sizes."""
    structure: Callable[[Candidate], Choices] | None = None
    """The variants that its signature or its parameters settle, beyond the optional parameters."""
    implied: Sequence[str] = ()
    """Those of them that go without saying, and are not reported."""
    keeps_weights: bool = False
    """It is a trained model, which the suite neither resizes nor overwrites."""
    evident: Callable[[Trial], Choices] | None = None
    """The variants that one output shows, whatever its weights."""
    searches: Sequence[Search] = ()
    observe: Callable[[Callable[[Regime], Trial]], Choices] | None = None
    """The variants that show only in its behaviour."""
    inherits: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Variants taken over from these other components. Only those it searches are its own."""
