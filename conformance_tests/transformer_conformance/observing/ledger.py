"""All that is learned about one model, as the parts and the laws enter it."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from transformer_conformance.faults import MAY_BE_MEANT
from transformer_conformance.observing.tracing.graph import Node, Place
from transformer_conformance.oracle.budget import OUTPUT_UNITS
from transformer_conformance.reporting.results import Unjudged
from transformer_spec.requirements import requirements
from transformer_spec.variants import Choice, Choices


@dataclass(frozen=True)
class Departure:
    requirement: str
    verdict: str
    message: str
    place: Place | None
    faults: tuple[str, ...] = ()
    detail: str = ""
    """The numbers of one element that shows it."""
    choice: tuple[str, Choice] | None = None
    """The variant that accepts it, once it is declared."""
    note: str = ""


class Ledger:
    def __init__(
        self, expected: Choices, is_published: bool, constants: Collection[float] = ()
    ) -> None:
        """`is_published` makes the model the authority on its own constants.

        Otherwise it is so only on the `constants` that its configuration holds.
        """
        self.expected, self.is_published, self.constants = expected, is_published, constants
        self.departures: list[Departure] = []
        self.passes: dict[str, list[float]] = defaultdict(list)
        """For each requirement, the share of the error budget that each comparison took."""
        self.not_run: dict[str, str] = {}
        self.choices: dict[str, Counter[Choice]] = defaultdict(Counter)
        self.unknown_parts: dict[str, list[Place | None]] = defaultdict(list)
        self.unjudged: list[Unjudged] = []
        self.compared: set[str] = set()
        """The names of the parameters whose every use was compared with the reference."""
        self.has_several_samples = False
        """Whether the model took only its example's whole batch."""

    def holds(self, requirement: str, units: float = 0.0) -> None:
        self.passes[requirement].append(units / OUTPUT_UNITS)

    def covers(self, parameters: Iterable[Node]) -> None:
        self.compared.update(node.parameter for node in parameters)

    def chooses(self, variant: str, value: Choice) -> None:
        self.choices[variant][value] += 1

    def breaks(
        self, requirement: str, message: str, place: Place | None, *faults: str, detail: str = ""
    ) -> None:
        """A broken law, or a catalogued mistake. One that models make on purpose only differs."""
        verdict = "fails" if requirements()[requirement].level == "MUST" else "fragile"
        if faults and MAY_BE_MEANT.issuperset(faults):
            verdict = "differs"
        self.departures.append(Departure(requirement, verdict, message, place, faults, detail))

    def differs(
        self,
        requirement: str,
        message: str,
        place: Place | None,
        *faults: str,
        detail: str = "",
        choice: tuple[str, Choice] | None = None,
        constant: float | None = None,
        must_be_declared: bool = False,
    ) -> None:
        """It is not the spec's, and could be meant. `choice` is the variant that accepts it.

        `constant` is the measured factor, if that is all that differs.
        """
        if choice:
            self.chooses(*choice)
            is_its_own = self.is_published or self.is_configured(constant)
            if self.is_declared(*choice) or (is_its_own and not must_be_declared):
                return
        departure = Departure(requirement, "differs", message, place, faults, detail, choice)
        self.departures.append(departure)

    def is_only_fragile(self, requirement: str, message: str, place: Place, why: str) -> None:
        self.departures.append(Departure(requirement, "fragile", message, place, note=why))

    def is_declared(self, variant: str, value: Choice) -> bool:
        declared = self.expected.get(variant)
        if isinstance(declared, float) and isinstance(value, float):
            return math.isclose(declared, value, rel_tol=1e-3)
        return declared == value

    def is_configured(self, factor: float | None) -> bool:
        if factor is None:
            return False
        return any(math.isclose(factor, x, rel_tol=1e-4) for x in self.constants)

    def cannot_judge(self, what: str, place: Place | None) -> None:
        """A stretch of no kind that the spec has. Only the laws reach it."""
        self.unknown_parts[what].append(place)

    def add_news(self, other: "Ledger") -> None:
        """From a second call of the same model: the findings at places that had none."""
        known = {(departure.requirement, departure.place) for departure in self.departures}
        new = (x for x in other.departures if (x.requirement, x.place) not in known)
        self.departures += [x for x in new if not x.choice]  # The first call settled those.
        self.passes["MSK-2"] += other.passes["MSK-2"]
        if not self.passes["MSK-2"]:
            del self.passes["MSK-2"]

    def has_finding_at(self, place: Place) -> bool:
        return any(x.place == place and x.requirement != "MOD-5" for x in self.departures)

    def is_broken(self, *wanted: str) -> bool:
        return any(departure.requirement in wanted for departure in self.departures)
