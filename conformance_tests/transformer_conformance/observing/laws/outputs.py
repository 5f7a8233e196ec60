"""A model's main result, and what it means for two results to agree."""

from collections.abc import Iterable

import torch
from torch import Tensor

from transformer_conformance.observing.calls import Call
from transformer_conformance.observing.subject import Subject, seeded
from transformer_conformance.observing.tracing.cutting import Cut
from transformer_conformance.observing.tracing.graph import Place
from transformer_conformance.observing.tracing.taps import Tap, follow_the_input


class Outputs:
    """The main result is the one with the most positions among those that read every layer."""

    def __init__(self, subject: Subject, cut: Cut) -> None:
        self.subject = subject
        last_layer = max(
            (node.order for node, core in cut.cores.items() if core.output.rows > 1), default=0
        )
        results = [(index, view) for index, view in enumerate(cut.graph.results) if view]
        real = [(i, view) for i, view in results if view.node.is_live and view.node.is_real]
        final = [(i, v) for i, v in real if v in cut.outputs or v.node.order >= last_layer]
        self._index, view = max(final or real, key=lambda pair: (pair[1].rows, -pair[0]))
        self.node = view.node
        self.recorded = view.value.to("cpu", torch.float64)
        coarsest = (
            max(torch.finfo(tap.output.dtype).eps for tap in cut.taps.values()) if cut.taps else 0
        )
        self.tolerance = (max(coarsest, torch.finfo(view.dtype).eps, 2**-23) / 2) ** 0.5
        """Two results must share half of the dtype's digits."""

    def __call__(self, call: Call, training: bool = False, gradients: bool = False) -> Tensor:
        result = self.subject.run(call, training, gradients)[self._index]
        return result if gradients else result.to("cpu", torch.float64)

    def gap(self, got: Tensor, expected: Tensor) -> str:
        """Nothing if they agree. Logits that are all far from 0 get no more room for that."""
        if got.shape != expected.shape:
            return f"the shape is {tuple(got.shape)}, and not {tuple(expected.shape)}"
        if not expected.sum().isfinite():
            counts = expected.isfinite()
            got, expected = got[counts][:, None], expected[counts][:, None]
        if not expected.numel():
            return ""
        size = expected.abs().max()
        if expected.ndim and expected.shape[-1] > 8:
            size = max((expected - expected.mean(-1, keepdim=True)).abs_().max(), size / 16)
        largest = (got - expected).abs_().max().nan_to_num(torch.inf)
        if largest <= self.tolerance * size:
            return ""
        return f"by {largest:.2g}, where the values reach {size:.2g}"

    def first_to_spread(
        self, before: Call, after: Call, share: float, training: bool = False
    ) -> Place | None:
        """The calls differ in a `share` of their positions. Where do more than those change?"""

        def taps(call: Call) -> Iterable[Tap]:
            with seeded(0):
                return follow_the_input(self.subject.record(call, training)).taps.values()

        first, second = taps(before), taps(after)
        for a, b in zip(first, second, strict=False):
            x, y = a.input.matrix.double(), b.input.matrix.double()
            if x.shape == y.shape and not a.input.node.is_routed and len(x) > 1:
                changed = ((x - y).abs().amax(1) > self.tolerance**1.5 * x.abs().max()).double()
                if changed.mean() > share + 1e-6:
                    return a.input.node.place
        return None


def at_positions(output: Tensor, chosen: Tensor) -> Tensor | None:
    """None unless the output has an axis for the positions."""
    axes = [axis for axis, size in enumerate(output.shape) if size == len(chosen)]
    is_features = axes == [output.ndim - 1] and output.numel() == len(chosen)
    return output.movedim(axes[0], 0)[chosen] if axes and not is_features else None
