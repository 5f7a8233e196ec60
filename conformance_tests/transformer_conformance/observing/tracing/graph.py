"""What one call computed.

A node is the content of one block of memory at one time. Reshaping and slicing make no node, only
another view of one, and writing in place makes a new node. So the graph has no aliases.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Place:
    """Where in the model an operation ran."""

    module: str
    file: str
    line: int

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.module, self.file and f"{self.file}:{self.line}"]))


@dataclass(eq=False, repr=False)
class Node:
    value: Tensor
    """The whole block of memory, flat."""
    order: int
    step: "Step | None" = None
    """What computed it. Parameters, buffers and arguments have none."""
    parameter: str = ""
    argument: str = ""
    view: "View" = field(init=False)
    """The shape in which it was made."""
    is_live: bool = False
    """Whether it carries the model's input onward, unlike a weight, a mask or a table."""
    is_routed: bool = False
    """Whether it is an index that the live values chose, or a constant picked by such an index."""
    parameters: frozenset["Node"] = frozenset()
    """For a node that is not live: the parameters that it is computed from."""

    @property
    def is_real(self) -> bool:
        return self.value.is_floating_point() or self.value.is_complex()

    @property
    def operands(self) -> list["Node"]:
        return [view.node for view in self.step.reads] if self.step else []

    @property
    def live_operands(self) -> list["Node"]:
        return list(dict.fromkeys(node for node in self.operands if node.is_live))

    @property
    def place(self) -> Place:
        return self.step.place if self.step else Place("", "", 0)


@dataclass(frozen=True)
class View:
    """A tensor within a node. As a matrix, it has a row of `width` numbers for each position."""

    node: Node
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    is_conjugate: bool
    width: int

    @classmethod
    def onto(cls, node: Node, x: Tensor) -> Self:
        layout = tuple(x.shape), x.stride(), int(x.storage_offset())
        return cls(node, *layout, x.dtype, x.is_conj(), x.shape[-1] if x.ndim else 1)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.size // max(1, self.width)

    @property
    def value(self) -> Tensor:
        return self.of(self.node.value)

    @property
    def matrix(self) -> Tensor:
        return self.value.reshape(-1, self.width)

    def of(self, flat: Tensor) -> Tensor:
        """The same view of another content of its node, which may be in a wider dtype."""
        if flat.is_complex() and not self.dtype.is_complex:
            flat = torch.view_as_real(flat).reshape(-1)
        elif self.dtype.is_complex and not flat.is_complex():
            flat = torch.view_as_complex(flat.view(-1, 2))
        elif self.dtype != self.node.value.dtype:
            flat = flat.view(self.dtype)
        x = flat.as_strided(self.shape, self.stride, self.offset)
        return x.conj() if self.is_conjugate else x

    def permuted(self, *axes: int, columns: int = 1) -> Self:
        """With its axes in this order, and the last `columns` of them as one row."""
        shape, stride = (tuple(sizes[a] for a in axes) for sizes in (self.shape, self.stride))
        return replace(self, shape=shape, stride=stride, width=math.prod(shape[-columns:]))


@dataclass(eq=False, repr=False)
class Step:
    """One operation. In `arguments` and `keywords`, views stand for the tensors."""

    operation: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    place: Place
    reads: list[View]
    results: dict[int, Node] = field(default_factory=dict)
    """The nodes that it made, by their place among its results."""
    writes: dict[Node, Node] = field(default_factory=dict)
    """For each node that it overwrote, the node that this made."""
    is_random: bool = False

    @property
    def name(self) -> str:
        return str(self.operation.overloadpacket.__name__)


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    """In the order in which they were made or first read."""
    results: list[View | None]
    """One for each tensor that the call returned; None for one that it never touched."""


def ancestors(
    nodes: Iterable[Node], operands: Callable[[Node], Iterable[Node]] = lambda node: node.operands
) -> set[Node]:
    """`nodes`, and all that they are computed from."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting.extend(operands(node))
    return found


def in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.order)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """An operation's arguments, with `function` applied to each one that is not a list."""
    if isinstance(value, dict):
        return {name: mapped(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def flattened(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from flattened(item)
    else:
        yield value
