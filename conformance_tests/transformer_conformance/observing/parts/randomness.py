"""Random numbers that are drawn in evaluation mode."""

import torch

from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.tracing.graph import Node, ancestors
from transformer_conformance.observing.tracing.stretch import Stretch


def judge_randomness(stretch: Stretch, ledger: Ledger) -> None:
    """Dropout keeps or drops each element. Noise and random masking of patches may be meant."""
    message = "random numbers are drawn in evaluation mode"
    drawn = (x for x in stretch.constants if any(map(_is_drawn, ancestors([x]))))
    if any(map(_is_drawn, stretch.nodes)) or any(len(torch.unique(x.value)) <= 2 for x in drawn):
        ledger.breaks("DRP-1", message, stretch.place, "dropout-in-evaluation")
    else:
        ledger.differs("DRP-1", message, stretch.place)


def _is_drawn(node: Node) -> bool:
    return bool(node.step and node.step.is_random)
