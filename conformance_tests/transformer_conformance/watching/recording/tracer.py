"""A function mode that follows where each tensor comes from: which input, and which weights."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from transformer_conformance.watching.recording.calls import (
    Site,
    current_calls,
    current_site,
    source_line,
)
from transformer_conformance.watching.recording.passes import Chance, Entry, Product
from transformer_conformance.watching.recording.tape import Function, Tape

_LAYERS = {
    functional.linear,
    functional.conv1d,
    functional.conv2d,
    functional.multi_head_attention_forward,
}
_PRODUCTS = {
    *_LAYERS,
    *(torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.einsum, torch.tensordot),
    *(Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.addmm, Tensor.__matmul__, Tensor.__rmatmul__),
}
_BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_NORMALISERS = {functional.cross_entropy, functional.log_softmax, Tensor.log_softmax}
_LONGEST_TRAIL, _MOST_COMPANIONS = 12, 12


@dataclass(frozen=True)
class Trace:
    """Where a tensor comes from. One that is no activation comes from parameters alone."""

    is_activation: bool = True
    weight_bits: int = 0
    entries: frozenset[Entry] = frozenset()
    products: tuple[Product, ...] = ()
    """The latest product behind it. A sum of losses has one for each term."""


class Listener:
    """What a tracer tells. This one wants every pass, and does nothing with it."""

    def wants(self, site: Site) -> bool:
        return True

    def entered(self, entry: Entry) -> None: ...

    def passed(self, entries: list[Entry], head: Product) -> None:
        """A pass has ended, and no backward pass has followed it so far."""

    def backward(self, function: Function, args: Any, kwargs: Any, heads: list[Product]) -> Any:
        return function(*args, **kwargs)


class Weights:
    """The parameters that have been used. A set of them is an integer with one bit for each."""

    def __init__(self) -> None:
        self.all: list[Tensor] = []
        self._bits: dict[int, int] = {}

    def bit(self, weight: Tensor) -> int:
        if id(weight) not in self._bits:
            self._bits[id(weight)] = 1 << len(self.all)
            self.all.append(weight)
        return self._bits[id(weight)]

    def among(self, bits: int) -> list[Tensor]:
        return [weight for index, weight in enumerate(self.all) if bits >> index & 1]


class Tracer(TorchFunctionMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener, self.weights, self.is_paused = listener, Weights(), False
        self.batch_norms = 0
        self._traces = WeakIdKeyDictionary()
        self._numbers, self._dropouts, self._idle_dropouts = count(), 0, 0
        self._position_tables: set[int] = set()
        self._entries: list[Entry] = []
        """Those of the pass that is under way, as are `_latest` and `_states`."""
        self._latest: Product | None = None
        self._states: dict[torch.Size, Tensor] = {}
        self._recent: deque[Product] = deque()
        self._held: deque[Product] = deque()
        """The heads of earlier passes and the products in a loss: a backward pass may need them."""

    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return function(*args, **kwargs)
        tensors = list(_tensors([*args, *kwargs.values()]))
        traces = [self._trace(tensor) for tensor in tensors]
        if function in _BACKWARDS:
            return self._backward(function, args, kwargs, traces)
        if lookup := self._as_lookup(function, args):
            return self._look_up(function(*args, **kwargs), *lookup)
        if not any(traces):
            self._keep_companions(tensors)
            return function(*args, **kwargs)
        self._count_chance(function, args, kwargs)
        trace = _joined([trace for trace in traces if trace])
        if function in _PRODUCTS and (operands := _operands(function, tensors, traces)):
            return self._multiply(function, args, kwargs, trace, *operands)
        self._keep_companions(tensors)
        return self._follow(function, args, kwargs, trace)

    def end_pass(self) -> None:
        entries, head = self._entries, self._latest
        self._entries, self._latest, self._states = [], None, {}
        if head and head.trail and entries:
            self._hold(head)
            self.listener.passed(entries, head)

    def release(self) -> None:
        for product in (*self._recent, *self._held):
            product.release()
        self._recent.clear()
        self._held.clear()

    def _trace(self, tensor: Tensor) -> Trace | None:
        if isinstance(tensor, nn.Parameter):
            return Trace(False, self.weights.bit(tensor))
        trace: Trace | None = self._traces.get(tensor)  # type: ignore[no-untyped-call]
        if not trace and tensor.requires_grad and tensor.is_leaf:
            return Trace(False, self.weights.bit(tensor))
        return trace

    def _as_lookup(self, function: Function, args: Any) -> tuple[Tensor, Tensor] | None:
        """The table and the ids."""
        if function is functional.embedding:
            ids, table = args[:2]
        elif function in (Tensor.__getitem__, torch.embedding) and isinstance(args[1], Tensor):
            table, ids = args[:2]
        else:
            return None
        trace = self._trace(table)
        is_table = trace and not trace.is_activation and table.ndim == 2
        return (table, ids) if is_table and ids.dtype in (torch.int32, torch.int64) else None

    def _look_up(self, vectors: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        if (source := self._trace(ids)) and source.products and (tape := source.products[0].tape):
            tape.mark_choice(ids)
        if not (entry := self._enter(table, ids)):
            self._traces[vectors] = Trace()
            return vectors
        if torch.is_grad_enabled() and not vectors.requires_grad and _learns(entry):
            # The table is frozen, and a later layer is not. A gradient shows who sees whom.
            vectors = vectors.requires_grad_().clone()
        entry.edge = get_gradient_edge(vectors) if vectors.requires_grad else None
        bits = (self._trace(table) or Trace()).weight_bits
        self._traces[vectors] = Trace(True, bits, frozenset([entry]))
        self._states[ids.shape] = vectors
        return vectors

    def _enter(self, table: Tensor, ids: Tensor | None) -> Entry | None:
        if self._latest and any(entry.table is table for entry in self._entries):
            self.end_pass()
        if not self.listener.wants(site := current_site()):
            return None
        if ids is not None and _counts(ids):
            self._position_tables.add(id(table))
        calls, device = current_calls(), table.device.type
        entry = Entry(
            number=next(self._numbers),
            table=table,
            ids=None if ids is None else ids.clone(),
            holds_positions=id(table) in self._position_tables,
            calls=calls,
            site=site,
            line=source_line(),
            chance=self._chance(table),
            in_training_mode=any(call.module.training for call in calls),
            autocast=torch.get_autocast_dtype(device)
            if torch.is_autocast_enabled(device)
            else None,
        )
        self._entries.append(entry)
        self._keep_companions(_tensors([value for call in calls for value in call.values]))
        self.listener.entered(entry)
        return entry

    def _multiply(
        self,
        function: Function,
        args: Any,
        kwargs: Any,
        trace: Trace,
        operand: Tensor,
        weight: Tensor,
    ) -> Any:
        entries = trace.entries
        if not trace.is_activation and (entry := self._enter(weight, None)):
            entries = frozenset([entry])
        result = function(*args, **kwargs)
        output, products = next(_tensors([result])), list[Product]()
        if entries and output.ndim:
            self._latest = product = Product(
                number=next(self._numbers),
                weight_bits=trace.weight_bits,
                own_bits=(self._trace(weight) or trace).weight_bits,
                entries=entries,
                chance=self._chance(output),
                operand=operand,
                trail=[output],
                states=dict(self._states),
            )
            if any(e.ids is not None and len(e.table) == output.shape[-1] for e in entries):
                product.tape, product.site = Tape(output), current_site()
            products.append(product)
            self._recent.append(product)
            if len(self._recent) > 3 and (old := self._recent.popleft()) not in self._held:
                old.release()
        self._mark([output], Trace(True, trace.weight_bits, entries, tuple(products)))
        return result

    def _follow(self, function: Function, args: Any, kwargs: Any, trace: Trace) -> Any:
        products = [product for product in trace.products if product.trail]
        latest = max(products, key=lambda p: (p.output.requires_grad, p.number), default=None)
        tape = latest.tape if latest and (latest is self._latest or not self._latest) else None
        if latest and function in _NORMALISERS and args and args[0].requires_grad:
            # An alias takes this loss's gradient alone, where another loss shares the logits.
            alias = tape.run(Tensor.view_as, args[:1] * 2, {}) if tape else args[0].view_as(args[0])
            args = (alias, *args[1:])
            _extend_trail(latest, alias)
        result = tape.run(function, args, kwargs) if tape else function(*args, **kwargs)
        outputs = list(_tensors([args[0] if function is Tensor.__setitem__ else result]))
        if latest and outputs:
            if tape and outputs[0].is_floating_point() and self._mixes(latest, args):
                tape.is_whole = False
            _extend_trail(latest, outputs[0])
            if outputs[0].ndim > 1:
                products = [latest]
            elif outputs[0].numel() == 1 and outputs[0].is_floating_point():
                latest.is_scored = True
                self._hold(latest)
        self._mark(
            outputs, Trace(trace.is_activation, trace.weight_bits, trace.entries, (*products,))
        )
        return result

    def _mixes(self, head: Product, args: Any) -> bool:
        """Whether the logits of another pass are among the arguments, as in guided sampling."""
        wide = [t for t in _tensors(args) if t.shape[-1:] == head.output.shape[-1:]]
        traces = [self._trace(tensor) for tensor in wide if tensor.is_floating_point()]
        return any(trace and trace.is_activation and head not in trace.products for trace in traces)

    def _backward(
        self, function: Function, args: Any, kwargs: Any, traces: list[Trace | None]
    ) -> Any:
        trace = _joined([trace for trace in traces if trace])
        if self._latest and not self._latest.entries & trace.entries:
            self.end_pass()
        try:
            return self.listener.backward(
                function, args, kwargs, [product for product in trace.products if product.trail]
            )
        finally:
            for entry in trace.entries:
                entry.is_spent, entry.edge = True, None
            for product in (*trace.products, *self._recent):
                product.release()
            self._entries, self._latest, self._states = [], None, {}

    def _mark(self, outputs: list[Tensor], trace: Trace) -> None:
        for output in outputs:
            if not isinstance(output, nn.Parameter):
                self._traces[output] = trace
            if trace.entries and output.is_floating_point() and output.shape[:-1] in self._states:
                self._states[output.shape[:-1]] = output

    def _hold(self, product: Product) -> None:
        if product not in self._held:
            self._held.append(product)
        # Only a pass with gradients can wait long for its backward pass.
        most = 64 if product.output.requires_grad else 3
        while len(self._held) > most:
            self._held.popleft().release()

    def _keep_companions(self, tensors: Iterable[Tensor]) -> None:
        if self._latest and self._latest.tape and len(self._latest.trail) > 1:
            return  # The model has returned, and these may belong to the next batch.
        for tensor in tensors:
            for entry in () if tensor.is_floating_point() else self._entries:
                fits = entry.ids is not None and tensor.shape == entry.ids.shape
                if fits and len(entry.companions) < _MOST_COMPANIONS:
                    entry.companions.append(tensor.clone())

    def _count_chance(self, function: Function, args: Any, kwargs: Any) -> None:
        if function is functional.dropout and kwargs["p"]:
            self._dropouts += kwargs["training"]
            self._idle_dropouts += not kwargs["training"]
        elif function is functional.scaled_dot_product_attention:
            self._dropouts += bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
        elif function is functional.batch_norm:
            self.batch_norms += 1

    def _chance(self, like: Tensor) -> Chance:
        state = torch.cuda.get_rng_state(like.device) if like.is_cuda else torch.get_rng_state()
        return Chance(state.numpy().tobytes(), self._dropouts, self._idle_dropouts)


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple) and any(isinstance(v, Tensor) for v in value[:4]):
            yield from _tensors(value)


def _joined(traces: list[Trace]) -> Trace:
    if len(traces) == 1:
        return traces[0]
    bits = 0
    for trace in traces:
        bits |= trace.weight_bits
    return Trace(
        any(trace.is_activation for trace in traces),
        bits,
        frozenset[Entry]().union(*(trace.entries for trace in traces)),
        tuple(dict.fromkeys(product for trace in traces for product in trace.products)),
    )


def _operands(
    function: Function, tensors: list[Tensor], traces: list[Trace | None]
) -> tuple[Tensor, Tensor] | None:
    """The input and the weight, if this is a product of the two."""
    is_weight = [bool(trace and not trace.is_activation) for trace in traces]
    if function in _LAYERS:
        is_weight[0] = False
    weights = [t for t, yes in zip(tensors, is_weight, strict=True) if yes and t.ndim > 1]
    inputs = [t for t, yes in zip(tensors, is_weight, strict=True) if not yes]
    return (inputs[0], weights[0]) if inputs and weights else None


def _extend_trail(product: Product, tensor: Tensor) -> None:
    fits = tensor.requires_grad and tensor.ndim and tensor.shape[-1] == product.output.shape[-1]
    if fits and len(product.trail) < _LONGEST_TRAIL and all(t is not tensor for t in product.trail):
        product.trail.append(tensor)


def _counts(ids: Tensor) -> bool:
    """Whether the ids mostly count up along an axis, or are distances between two positions."""
    if ids.ndim == 2 and min(ids.shape) > 2 and torch.equal(ids[1:, 1:], ids[:-1, :-1]):
        return True
    long_axes = [axis for axis, size in enumerate(ids.shape) if size > 2]
    return any((ids.diff(dim=axis) == 1).float().mean() > 0.6 for axis in long_axes)


def _learns(entry: Entry) -> bool:
    return any(p.requires_grad for call in entry.calls[:1] for p in call.module.parameters())
