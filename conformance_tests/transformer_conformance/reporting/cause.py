"""The catalogued faults that explain a finding."""

from dataclasses import dataclass
from typing import Any

from transformer_conformance.faults import FAULTS


@dataclass(frozen=True)
class Cause:
    faults: tuple[str, ...]
    through: tuple[str, ...]
    """The parts that are already blamed for all of these faults, or for one that has no name."""
    told: tuple[str, ...] = ()
    """Where parts are blamed for only some of the faults: those faults."""

    def to_json(self) -> dict[str, Any]:
        if not self.faults:
            return {"through": list(self.through)}
        faults = [FAULTS[name] for name in self.faults]
        return {
            "cause": "; ".join(fault.cause for fault in faults),
            "remedy": "; ".join(fault.remedy for fault in faults),
            "faults": list(self.faults),
            "through": list(self.through),
        }
