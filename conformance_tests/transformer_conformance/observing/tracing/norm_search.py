"""Finding the norms: a norm computes one node from one other, and forgets that one's scale."""

import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from transformer_conformance.observing.tracing.graph import Node, View, ancestors
from transformer_conformance.observing.tracing.stretch import NotReplayable, Stretch, between

Readers = Mapping[Node, Sequence[Node]]


def find_norms(
    nodes: Sequence[Node], sources: Collection[Node], readers: Readers, ends: Collection[Node]
) -> dict[Node, Stretch]:
    """Each norm among the live `nodes`, by the node that it makes. None goes on past `ends`."""
    origins = _sole_origins(nodes, sources)
    norms: dict[Node, Stretch] = {}
    for node in nodes:
        division = _from_origin(node, origins)
        if not division or _is_chosen(division.inputs[0].node):
            continue
        if norms.keys().isdisjoint(division.nodes) and _forgets_scale(division):
            entry = _before_centring(division, origins, readers, ends)
            output = _after_gain_and_bias(
                node, entry.width, bool(division.parameters), readers, ends
            )
            norms[output] = between(entry, output.view)
    return norms


def noise(view: View) -> Tensor:
    return torch.randn(view.rows, view.width).double()  # Drawing in float64 is far slower.


def is_close(a: Tensor, b: Tensor, tolerance: float = 1e-9) -> bool:
    """Relative to the largest element of `b`."""
    return a.numel() == b.numel() and bool(
        (a.flatten() - b.flatten()).abs().max() <= tolerance * b.abs().max()
    )


def _sole_origins(nodes: Sequence[Node], sources: Collection[Node]) -> dict[Node, Node | None]:
    """For each node, the latest node through which all that is live in it has passed."""
    origins: dict[Node, Node | None] = {}
    for node in nodes:
        paths: set[Node | None] = set() if node in sources else {*node.live_operands}
        while len(paths) > 1 and None not in paths:
            latest = max(filter(None, paths), key=lambda other: other.order)
            paths = paths - {latest} | {origins[latest]}
        origins[node] = paths.pop() if len(paths) == 1 else None
    return origins


def _from_origin(node: Node, origins: Mapping[Node, Node | None]) -> Stretch | None:
    """The stretch from its sole origin, if that reads as many numbers as it gives."""
    origin = origins[node]
    if not origin or not node.value.is_floating_point() or not node.view.size:
        return None
    inside = ancestors([node], lambda other: [] if other is origin else other.live_operands)
    steps = (other.step for other in sorted(inside - {origin}, key=lambda n: -n.order))
    views = [view for step in steps if step for view in step.reads if view.node is origin]
    whole = [v for v in views if v.size == node.view.size and v.dtype.is_floating_point]
    if not whole:
        return None
    is_repeated = any(n > 1 and not s for n, s in zip(whole[0].shape, whole[0].stride, strict=True))
    return None if is_repeated else between(whole[0], node.view)


def _is_chosen(node: Node) -> bool:
    """The best scores of a router, which may be divided by their norm."""
    return bool(node.step and any(other.is_routed for other in node.step.results.values()))


def _forgets_scale(stretch: Stretch) -> bool:
    """Doubling the input leaves the output as it is, or halves it. Negating it negates that."""
    step = stretch.nodes[0].step
    if len(stretch.nodes) == 1 and step and torch.Tag.pointwise in step.operation.tags:
        return False
    x, y = 3 * noise(stretch.inputs[0]), 3 * noise(stretch.inputs[0])
    gains = {p: 1 + torch.rand(len(p.value), dtype=torch.float64) for p in stretch.parameters}

    def change(factor: float) -> Tensor:
        return stretch(factor * x, parameters=gains) - stretch(factor * y, parameters=gains)

    try:
        once, twice = change(1), change(2)
        is_flat = is_close(twice, once, 0.03) or is_close(2 * twice, once, 0.03)
        return is_flat and bool(once.any()) and is_close(-change(-1), once, 1e-6)
    except NotReplayable:
        return False


def _before_centring(
    division: Stretch, origins: Mapping[Node, Node | None], readers: Readers, ends: Collection[Node]
) -> View:
    """The norm's input, which is further back if a mean was subtracted for this norm alone."""
    (entry,) = division.inputs
    is_private = entry.node not in ends and set(readers[entry.node]) <= set(division.nodes)
    if is_private and entry == entry.node.view and (earlier := _from_origin(entry.node, origins)):
        x = noise(earlier.inputs[0])
        if not earlier.parameters and earlier(x).any() and is_close(earlier(x + 1), earlier(x)):
            return earlier.inputs[0]
    return entry


def _after_gain_and_bias(
    node: Node, width: int, has_gain: bool, readers: Readers, ends: Collection[Node]
) -> Node:
    """The last of the following nodes that only scale or shift it by a small parameter."""
    last = node
    while node not in ends and len(readers[node]) == 1:
        previous, (node,) = node, readers[node]
        if node.live_operands != [previous] or node.view.size != previous.view.size:
            break
        if not node.value.is_floating_point():
            break
        stretch, x = between(previous.view, node.view), noise(previous.view)
        offset = stretch(0 * x)
        gain = stretch(torch.ones_like(x)) - offset
        if not is_close(gain * x.reshape(gain.shape) + offset, stretch(x)):
            break
        if any(len(constant.value) >= node.view.size > width for constant in stretch.constants):
            break  # A table of positions.
        if stretch.parameters and not _shifts(stretch, x):
            if has_gain:
                break  # A second gain belongs to the residual sum.
            has_gain = True
        if stretch.parameters or is_close(gain, torch.full_like(gain, math.sqrt(width)), 1e-6):
            last = node
    return last


def _shifts(stretch: Stretch, x: Tensor) -> bool:
    varied = {p: 1 + torch.rand(len(p.value), dtype=torch.float64) for p in stretch.parameters}
    return bool(stretch(0 * x, parameters=varied).any())
