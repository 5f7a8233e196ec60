"""Which axes of an example count its samples and its positions, and cutting it along those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from transformer_conformance.observing.calls import Call
from transformer_conformance.observing.tracing.taps import counts_up, is_mask


@dataclass(frozen=True)
class Axes:
    batch: Mapping[str, int]
    """For each tensor that has one."""
    positions: Mapping[str, Sequence[int]]

    @classmethod
    def of(cls, call: Call, batch_axis: int) -> Self:
        """Sequences have their samples on `batch_axis`. The sizes say what the others have."""
        first = leading_tensor(call)
        rank = sequence_rank(first)
        is_batched = rank >= 2 if first.is_floating_point() else rank == 2
        samples = first.shape[batch_axis] if is_batched else None
        sequences = {
            name: x
            for name, x in call.tensors.items()
            if (x is first or not is_mask(x))
            and sequence_rank(x) == rank <= 2
            and (not is_batched or x.shape[batch_axis] == samples)
        }
        length_axis = 1 - batch_axis if is_batched else 0
        lengths = {x.shape[length_axis] for x in sequences.values()}
        batch = dict.fromkeys(sequences if is_batched else (), batch_axis)
        positions = {name: [length_axis] for name in sequences}
        for name, x in call.tensors.items():
            if name not in sequences:
                if samples in x.shape[:2] and not is_triangle(x) and not _is_square(x, samples):
                    batch[name] = x.shape.index(samples)
                elif samples and x.ndim == 3 and is_mask(x) and len(x) % samples == 0:
                    batch[name] = 0  # PyTorch's attention takes a mask for each sample and head.
                axes = range(x.ndim) if is_mask(x) else range(min(x.ndim, 2))
                positions[name] = [
                    a for a in axes if a != batch.get(name) and x.shape[a] in lengths
                ]
        return cls(batch, positions)

    def samples(self, call: Call) -> int:
        return next((call.tensors[name].shape[axis] for name, axis in self.batch.items()), 1)

    def length(self, call: Call, name: str) -> int:
        """Of a sequence; 0 for anything else, such as an image."""
        axes = self.positions[name]
        return call.tensors[name].shape[axes[0]] if len(axes) == 1 else 0

    def taken(self, call: Call, first: int, count: int) -> Call:
        """Those samples alone."""
        parts = {}
        for name, axis in self.batch.items():
            each = call.tensors[name].shape[axis] // self.samples(call)
            parts[name] = call.tensors[name].narrow(axis, first * each, count * each).contiguous()
        return call.changed(parts)

    def joined(self, first: Call, second: Call) -> Call:
        pairs = {name: [first.tensors[name], second.tensors[name]] for name in self.batch}
        return first.changed({name: torch.cat(x, self.batch[name]) for name, x in pairs.items()})

    def resized(self, call: Call, lengths: Mapping[int, int]) -> Call:
        """A longer sequence repeats itself, unless it counts positions."""
        changed = {}
        for name, axes in self.positions.items():
            x = call.tensors[name]
            for axis in axes:
                old = x.shape[axis]
                index = torch.arange(lengths.get(old, old), device=x.device)
                counts = not x.is_floating_point() and x.dtype != torch.bool and counts_up(x)
                x = x.index_select(axis, index % old)
                if counts and x is not leading_tensor(call):
                    x = (x.movedim(axis, -1) + index // old * old).movedim(-1, axis).to(x.dtype)
            changed[name] = x.contiguous()
        return call.changed(changed)

    def can_grow(self, call: Call) -> bool:
        """Not if it has a mask or a table whose pattern would have to be continued."""
        return all(
            len(torch.unique(x)) == 1 or (name in self.batch and not is_mask(x) and x.ndim <= 3)
            for name, x in call.tensors.items()
            if self.positions[name] and x is not leading_tensor(call)
        )


def leading_tensor(call: Call) -> Tensor:
    """The first that is no mask; ids that are all 0 or 1 look like one."""
    tensors = [x for x in call.tensors.values() if x.ndim]
    return (
        tensors[0]
        if tensors[0].dtype != torch.bool
        else next((x for x in tensors if not is_mask(x)), tensors[0])
    )


def sequence_rank(x: Tensor) -> int:
    """Its number of axes, without that of a vector's features."""
    return x.ndim - x.is_floating_point()


def _is_square(x: Tensor, samples: int | None) -> bool:
    """A stack of masks whose rows only happen to be as many as the samples."""
    return x.ndim == 3 and len(x) != samples and x.shape[1] == x.shape[2]


def is_triangle(x: Tensor) -> bool:
    if x.ndim != 2 or len(x) != x.shape[1] or len(x) < 2 or not is_mask(x):
        return False
    return torch.equal(x[1:, 1:], x[:-1, :-1]) and bool(x[0, -1] != x[-1, 0])
