"""All that the runner knows about a component and its checks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from transformer_conformance.harness.candidate import Candidate, ComponentForm
from transformer_conformance.harness.draw import Regime
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array
from transformer_spec.variants import Choices

Need = Callable[[Candidate, Choices], str | None]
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
    only_for_kernels: bool = False
    only_if_thorough: bool = False
    """It is left out of the other profiles, unless it is asked for by name."""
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


@dataclass(frozen=True, kw_only=True)
class Component(ComponentForm):
    """A component of the spec: how it is called, its checks, and how its variants are found."""

    draw: Callable[[Trial], Case]
    """Its Hypothesis strategy: makes a case from the trial's labelled draws."""
    sight: Callable[[Trial, Case], Mapping[str, Array]] | None = None
    """For each axis of keys, which of them each query may see: (batch, queries, keys)."""
    checks: Sequence[Check]

    parts: Sequence[str] = ()
    """The components that it is built from, at any depth, the innermost first."""
    dtypes: Sequence[str] | None = None
    """The only dtypes that make sense; none at all if its arguments are not arrays."""

    implied: Sequence[str] = ()
    """Variants that every implementation of this component has, so the report leaves them out."""
    evident: Callable[[Trial], Choices] | None = None
    """Reads the variants that one output shows, whatever the weights are."""
    searches: Sequence[Search] = ()
    observe: Callable[[Callable[[Regime], Trial]], Choices] | None = None
    """Reads the variants that show only in its behaviour."""
    inherits: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For a variant, the other components whose value it takes over. The variant is reported
    for this component only if one of its own `searches` covers it."""
