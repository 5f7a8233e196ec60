"""Pairing the states of the two models in order, and judging each stage on the same input."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from transformer_conformance.observing.tracing.graph import Node, View
from transformer_conformance.observing.tracing.stretch import HALF
from transformer_conformance.porting.original.side import Side, Stage

_LOOK_AHEAD = ((0, 0), (0, 1), (1, 0), (0, 2), (2, 0))
"""One model may keep a state that the other computes only on the way."""
_FLOAT32_ROOM = 1e-5
"""For tables that were computed in float32, as a share of what a stage adds."""
_ROUNDING_ROOM = 4
"""In multiples of what rounding the original's own weights changes."""


@dataclass(frozen=True)
class Pair:
    port: Stage
    original: Stage
    used: float
    """The share of the budget."""


class Alignment:
    def __init__(self, port: Side, original: Side) -> None:
        self.port, self.original = port, original
        self._of_port: dict[Node, Tensor] = {}
        self._of_original: dict[Node, Tensor] = {}
        """The original's value of each state that is paired so far, under either model's node."""
        self.left_over: dict[str, list[View]] = {
            "port": [*port.states],
            "original": [*original.states],
        }

    def pairs(self) -> Iterator[Pair]:
        ours, theirs = self.left_over["port"], self.left_over["original"]
        while ours and theirs:
            steps = ((i, j) for i, j in _LOOK_AHEAD if i < len(ours) and j < len(theirs))
            tried = ((i, j, self._pair(ours[i], theirs[j])) for i, j in steps)
            nearest = next(tried)
            i, j, pair = nearest
            if pair.used > 1:
                i, j, pair = next((x for x in tried if x[2].used <= 1), nearest)
            yield pair
            if ours[i].size != theirs[j].size:
                ours[:], theirs[:] = [], []
                return
            value = _recorded(theirs[j])
            self._of_original[theirs[j].node] = value
            self._of_port[ours[i].node] = value.reshape(ours[i].rows, -1)
            del ours[: i + 1], theirs[: j + 1]

    def used_by(self, ours: View, theirs: View) -> float:
        return self._pair(ours, theirs).used

    def _pair(self, ours: View, theirs: View) -> Pair:
        port = self.port.stage(ours, self._of_port)
        original = self.original.stage(theirs, self._of_original)
        if ours.rows != theirs.rows and ours is self.port.result and ours.rows == 1:
            rows = slice(-1, None)  # It gives the logits of the last position alone.
        elif ours.rows != theirs.rows or (
            ours.width != theirs.width and ours is not self.port.result
        ):
            return Pair(port, original, torch.inf)
        else:
            rows = slice(None)
        width = min(ours.width, theirs.width)  # A vocabulary may be padded.
        got = _computed(port, self._of_port)[:, :width]
        expected = _computed(original, self._of_original)[rows, :width]

        size = _size(expected)
        if original.stretch and (entry := original.stretch.inputs[-1]).size == expected.numel():
            size = min(
                size, _size(expected - self._of_original[entry.node].reshape(expected.shape))
            )
        room = _FLOAT32_ROOM * size
        dtype = max(self.port.dtype, self.original.dtype, key=lambda x: torch.finfo(x).eps)
        if not original.stretch or not port.stretch:
            coarsest = max(torch.finfo(x).eps for x in (ours.dtype, theirs.dtype, dtype))
            room = max(room, 2 * coarsest * _size(expected))
        elif dtype in HALF:
            weights = {x: x.value.to(dtype) for x in original.stretch.parameters if x.is_real}
            rounded = _computed(original, self._of_original, weights)[rows, :width]
            room = _ROUNDING_ROOM * max(
                _size(rounded - expected), torch.finfo(dtype).eps * size / 2
            )
        errors = (got - expected).nan_to_num(torch.inf).norm(dim=1)
        # Rounding sends a few tokens to other experts.
        tips = dtype in HALF and bool(original.stretch and original.stretch.is_routed)
        error = float(errors.median() if tips else errors.square().mean().sqrt())
        return Pair(port, original, error / room if error else 0.0)


def _recorded(state: View) -> Tensor:
    return state.matrix.to("cpu", torch.float64)


def _computed(
    stage: Stage, known: dict[Node, Tensor], weights: dict[Node, Tensor] | None = None
) -> Tensor:
    """In float64, so that only the weights and the formulas can differ."""
    if not stage.stretch:
        return _recorded(stage.state)
    return stage.stretch(*(known[x.node] for x in stage.stretch.inputs), parameters=weights)


def _size(rows: Tensor) -> float:
    return max(float(rows.norm(dim=1).square().mean().sqrt()), 1e-300)
