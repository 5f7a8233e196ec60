"""The linear stretches: which parts each one adds up, with which factors and which constant."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from transformer_conformance.observing.parts.comparing import tidy
from transformer_conformance.observing.tracing.cutting import Cut
from transformer_conformance.observing.tracing.graph import Node, View
from transformer_conformance.observing.tracing.norm_search import is_close, noise
from transformer_conformance.observing.tracing.stretch import Stretch

Terms = dict[Node, float]
"""The factor on each part's output. A learned factor counts as 1."""


@dataclass(frozen=True, eq=False)
class Sum:
    stretch: Stretch
    factors: Terms
    """For the stretch's own inputs."""
    constant: Tensor | None = None
    is_rearranged: bool = False
    """Whether it picks, pools or moves elements, and does not only scale them where they are."""
    learned: set[Node] = field(default_factory=set)
    """The inputs whose factor is a parameter."""


class Sums:
    """Measures each sum when it is first asked for."""

    def __init__(self, cut: Cut) -> None:
        self._cut = cut
        self.measured: dict[View, Sum] = {}
        self._terms: dict[View, Terms] = {}

    def terms(self, view: View) -> Terms:
        """`view` as a sum of parts, through any sums that it is made from."""
        if view not in self._terms:
            found = self.measured[view] = _measure(self._cut.sum_at(view))
            total: Terms = {}
            for node, factor in found.factors.items():
                inner = {node: 1.0} if self._cut.is_part(node) else self.terms(node.view)
                for part, share in inner.items():
                    total[part] = total.get(part, 0.0) + factor * share
            self._terms[view] = {part: x for part, x in total.items() if abs(x) > 1e-12}
        return self._terms[view]


def _measure(stretch: Stretch) -> Sum:
    if not stretch.nodes and stretch.inputs == [stretch.output]:
        return Sum(stretch, {stretch.output.node: 1.0})
    zeros = [torch.zeros(view.rows, view.width, dtype=torch.float64) for view in stretch.inputs]
    constant = stretch(*zeros)
    # Factors are often made as 0 or as 1, which hides what they multiply.
    small = (node for node in stretch.parameters if len(node.value) <= stretch.output.width)
    varied = {node: 1 + torch.rand(len(node.value), dtype=torch.float64) for node in small}
    base = stretch(*zeros, parameters=varied) if varied else constant

    factors, learned, is_rearranged = {}, set(), False
    for index, view in enumerate(stretch.inputs):
        before, after, x = zeros[:index], zeros[index + 1 :], noise(view)
        gain = stretch(*before, torch.ones_like(x), *after, parameters=varied) - base
        response = stretch(*before, x, *after, parameters=varied) - base
        if x.numel() != gain.numel() or not is_close(gain * x.reshape(gain.shape), response, 1e-7):
            is_rearranged = True
        if varied and not is_close(stretch(*before, x, *after) - constant, response, 1e-7):
            learned.add(view.node)
        acting = gain[gain.abs() > 1e-12]
        factor = tidy(float(acting.median()), 1e-7) if len(acting) else float(response.any())
        factors[view.node] = 1.0 if view.node in learned else factor
    return Sum(stretch, factors, constant if constant.any() else None, is_rearranged, learned)
