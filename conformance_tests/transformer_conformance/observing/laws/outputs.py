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
        self.view = view
        made_by = [tap for node, tap in cut.taps.items() if node.order <= view.node.order]
        self._is_pooled = view.rows == 1 and not (made_by and made_by[-1].output.rows == view.size)
        self.recorded = on_the_cpu(view.value)
        coarsest = (
            max(torch.finfo(tap.output.dtype).eps for tap in cut.taps.values()) if cut.taps else 0
        )
        self.tolerance = (max(coarsest, torch.finfo(view.dtype).eps, 2**-23) / 2) ** 0.5
        """Two results must share half of the dtype's digits."""
        is_half, chooses = coarsest > 1e-4, any(core.is_routed for core in cut.cores.values())
        self._rounding_tips_choices = is_half and chooses

    def __call__(self, call: Call, training: bool = False, gradients: bool = False) -> Tensor:
        result = self.subject.run(call, training, gradients)[self._index]
        return result if gradients else on_the_cpu(result)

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
        errors = (got - expected).abs_().nan_to_num_(torch.inf)
        # Rounding sends a few tokens to other experts, and those may change by any amount.
        largest = errors.amax(-1).median() if self._rounding_tips_choices else errors.max()
        if largest <= self.tolerance * size:
            return ""
        return f"by {largest:.2g}, where the values reach {size:.2g}"

    def at_positions(self, output: Tensor, chosen: Tensor) -> Tensor | None:
        """None unless the output has an axis for the positions."""
        axes = [axis for axis, size in enumerate(output.shape) if size == len(chosen)]
        return output.movedim(axes[0], 0)[chosen] if axes and not self._is_pooled else None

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


def on_the_cpu(x: Tensor) -> Tensor:
    return x.to("cpu", torch.promote_types(x.dtype, torch.float32))
