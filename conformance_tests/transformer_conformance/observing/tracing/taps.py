"""Where the input meets the weights. A tap is a product of live values with parameters."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from transformer_conformance.observing.tracing.graph import Graph, Node, Step, View, ancestors

_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "_grouped_mm", "convolution"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm"), (1, 2)),
}
"""Where each of the dispatcher's products has its two factors."""
_LOOKUPS = ("embedding", "index", "index_select")


@dataclass(frozen=True, eq=False)
class Tap:
    step: Step
    input: View
    weight: View
    output: View
    """With the bias added, even if that is an operation of its own."""
    biases: frozenset[Node]

    @property
    def parameters(self) -> frozenset[Node]:
        return self.weight.node.parameters | self.biases

    @property
    def mixes_positions(self) -> bool:
        return self.step.name == "convolution" and max(self.weight.shape[2:]) > 1


@dataclass(frozen=True, eq=False)
class Lookup:
    table: View
    ids: View
    output: View


@dataclass(frozen=True)
class Flow:
    """Where live values begin, and the taps that they pass, each by the node that it makes."""

    vectors: list[Node]
    """The arguments that hold real numbers for the model to read."""
    lookups: dict[Node, Lookup]
    taps: dict[Node, Tap]


def follow_the_input(graph: Graph) -> Flow:
    """Also sets each node's `is_live`, `is_routed` and `parameters`."""
    _mark(graph, ())
    given = {node for node in graph.nodes if node.argument}
    for node in graph.nodes:
        if not given.isdisjoint(node.operands):
            given.add(node)
    lookups = {node: found for node in graph.nodes if (found := _lookup(node, given))}
    vectors = [n for n in graph.nodes if n.argument and n.is_real and not is_mask(n.value)]

    # An argument may also be a table of rotations or a bias. Those reach no tap by themselves.
    _mark(graph, {*lookups, *vectors})
    lookups = {node: found for node, found in lookups.items() if not found.ids.node.is_routed}
    taps = [tap for node in graph.nodes if (tap := _tap(node))]
    after_a_tap = {tap.output.node for tap in taps}
    for node in graph.nodes:
        if not after_a_tap.isdisjoint(node.live_operands):
            after_a_tap.add(node)
    first = [tap.input.node for tap in taps if tap.input.node not in after_a_tap]
    read = ancestors(first or [view.node for view in graph.results if view])
    vectors = [node for node in vectors if node in read]
    tokens = {found.ids.node for node, found in lookups.items() if node in read}
    lookups = {
        node: found
        for node, found in lookups.items()
        if found.ids.node in tokens or (found.ids.node.argument and not counts_up(found.ids.value))
    }

    _mark(graph, {*lookups, *vectors})
    readers = readers_of(graph.nodes)
    taps = [_with_bias(tap, readers) for node in graph.nodes if (tap := _tap(node))]
    return Flow(vectors, lookups, {tap.output.node: tap for tap in taps})


def is_mask(x: Tensor) -> bool:
    """Whether it holds only 0 and 1, or only 0 and numbers far below it."""
    return not x.is_complex() and bool(((x == 0) | (x == 1)).all() or ((x == 0) | (x < -999)).all())


def opposite(mask: Tensor) -> Tensor:
    if mask.is_floating_point() and not mask.any():
        return torch.full_like(mask, -torch.inf)
    return (mask == 0).to(mask.dtype)


def counts_up(ids: Tensor) -> bool:
    """Whether most of them are one more than the one before, as positions are."""
    return ids.numel() > 1 and bool((ids.flatten().diff() == 1).float().mean() > 0.5)


def readers_of(nodes: Collection[Node]) -> dict[Node, list[Node]]:
    """For each live node, those among `nodes` that are computed from it directly."""
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for operand in node.live_operands if node.is_live else ():
            readers.setdefault(operand, []).append(node)
    return readers


def _mark(graph: Graph, sources: Collection[Node]) -> None:
    for node in graph.nodes:
        reads_live = bool(node.live_operands)
        is_index = not node.is_real and node.value.dtype != torch.bool
        node.is_live = node in sources or (reads_live and not is_index)
        node.is_routed = not node.is_live and (
            reads_live or any(operand.is_routed for operand in node.operands)
        )
        inherited = (x.parameters for x in node.operands if not node.is_live and node.is_real)
        node.parameters = frozenset([node] if node.parameter else []).union(*inherited)


def _lookup(node: Node, given: Collection[Node]) -> Lookup | None:
    if not node.step or node.step.name not in _LOOKUPS or len(node.step.reads) != 2:
        return None
    table, ids = node.step.reads
    is_table = len(table.shape) == 2 and table.node.parameters and table.node not in given
    return Lookup(table, ids, node.view) if is_table and ids.node in given else None


def _tap(node: Node) -> Tap | None:
    if not (step := node.step) or step.name not in _PRODUCTS:
        return None
    left, right = (step.arguments[index] for index in _PRODUCTS[step.name])
    live, weight = (left, right) if left.node.is_live else (right, left)
    if not live.node.is_live or not weight.node.parameters:
        return None
    others = (x.parameters for x in node.operands if x is not weight.node)

    def as_rows(view: View) -> View:
        axes = list(range(len(view.shape)))
        if step.name == "convolution":
            return view.permuted(0, *axes[2:], 1)
        if live is right:
            axes[-2:] = axes[-1], axes[-2]
        one_for_each_head = len(axes) == 3 and weight.shape[0] > 1 and weight.stride[0] > 0
        if one_for_each_head and not weight.node.is_routed:
            return view.permuted(axes[1], axes[0], axes[2], columns=2)
        return view.permuted(*axes)

    return Tap(step, as_rows(live), weight, as_rows(node.view), frozenset().union(*others))


def _with_bias(tap: Tap, readers: dict[Node, list[Node]]) -> Tap:
    """The tap up to the node that adds a parameter to each of its rows, if that comes next."""
    product, following = tap.output, readers[tap.output.node]
    if len(following) != 1 or following[0].live_operands != [product.node]:
        return tap
    (node,) = following
    biases = [view for view in node.step.reads if view.node.parameters] if node.step else []
    if len(biases) != 1 or len(node.value) != len(product.node.value) or not node.is_real:
        return tap
    (bias,) = biases
    is_for_each_expert = bias.node.is_routed and bias.size == product.size
    if bias.size != product.width and not is_for_each_expert:
        return tap
    output = replace(product, node=node, dtype=node.value.dtype)
    if not torch.equal(output.matrix, product.matrix + bias.value.reshape(-1, product.width)):
        return tap
    return Tap(tap.step, tap.input, tap.weight, output, tap.biases | bias.node.parameters)
