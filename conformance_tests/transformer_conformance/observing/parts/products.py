"""The taps themselves: each is its input times a stored matrix, plus a stored bias."""

import math

from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.comparing import tidy
from transformer_conformance.observing.tracing.taps import Tap
from transformer_conformance.reporting.results import Unjudged


def judge_product(tap: Tap, ledger: Ledger) -> None:
    """PyTorch's product is trusted. What happens to the weight on its way there is not."""
    weight, factor = tap.weight.node, float(tap.step.keywords.get("alpha", 1))
    stored = [node.value for node in weight.parameters]
    if weight.step and not weight.is_routed:
        if sum(map(len, stored)) != len(weight.value):
            names = ", ".join(sorted(node.parameter for node in weight.parameters))
            reason = "a matrix is computed from it, in a way that no check follows"
            ledger.unjudged.append(Unjudged(name=names, kind="parameter", reason=reason))
            return
        size = math.hypot(*(float(x.float().norm()) for x in stored))
        factor *= float(weight.value.float().norm()) / size if size else 1.0
    if (factor := tidy(factor, 1e-2 if weight.value.itemsize < 4 else 1e-4)) != 1:
        message = f"a stored matrix is multiplied by {factor:g} on its way into the product"
        ledger.differs("MOD-1", message, tap.step.place, choice=("weight_multiplier", factor))
    ledger.covers(tap.parameters)
