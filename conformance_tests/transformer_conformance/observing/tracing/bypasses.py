"""A low-rank bypass, such as LoRA's, counts as part of the product that it stands beside."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from transformer_conformance.observing.tracing.graph import Node
from transformer_conformance.observing.tracing.norm_search import is_close, noise
from transformer_conformance.observing.tracing.stretch import NotReplayable, Stretch
from transformer_conformance.observing.tracing.taps import Tap


def with_bypasses_merged(
    taps: Mapping[Node, Tap], readers: Mapping[Node, Sequence[Node]]
) -> dict[Node, Tap]:
    """x W + c · (x A) B becomes one tap, whose output is the sum."""
    merged = dict(taps)
    for down in taps.values():
        _, *path = _sole_readers(down.output.node, readers)
        up = next((taps[node] for node in path if node in taps), None)
        if not up or down.output.width >= min(down.input.width, up.output.width):
            continue
        if not torch.equal(down.output.value.flatten(), up.input.value.flatten()):
            continue
        *_, total = _sole_readers(up.output.node, readers)
        bases = (tap for tap in merged.values() if _is_beside(tap, down, up))
        base = next((x for x in bases if total in _sole_readers(x.output.node, readers)), None)
        if base and _adds_up(total, base, up):
            for tap in (base, down, up):
                del merged[tap.output.node]
            output = replace(base.output, node=total, dtype=total.value.dtype)
            others = base.biases | down.parameters | up.parameters
            merged[total] = replace(base, output=output, biases=others)
    return dict(sorted(merged.items(), key=lambda item: item[0].order))


def _sole_readers(node: Node, readers: Mapping[Node, Sequence[Node]]) -> Iterator[Node]:
    """`node`, and what follows it alone, up to and including the first that reads another too."""
    yield node
    while len(readers.get(node, ())) == 1:
        (node,) = readers[node]
        yield node
        if len(node.live_operands) > 1:
            return


def _is_beside(base: Tap, down: Tap, up: Tap) -> bool:
    if base in (down, up) or (base.input.size, base.output.size) != (
        down.input.size,
        up.output.size,
    ):
        return False
    return torch.allclose(base.input.matrix.float(), down.input.matrix.float(), rtol=1e-2)


def _adds_up(total: Node, base: Tap, up: Tap) -> bool:
    if len(total.value) != len(base.output.node.value):
        return False
    ends = {tap.output.node: tap.output for tap in (base, up)}
    stretch = Stretch(replace(base.output, node=total, dtype=total.value.dtype), ends.get)
    x = noise(base.output)
    try:
        own = stretch(*(x * (view is base.output) for view in stretch.inputs))
        return len(stretch.inputs) == 2 and is_close(own, x)
    except NotReplayable:
        return False
