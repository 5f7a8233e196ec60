"""A function mode that follows where each tensor comes from: which input, and which weights."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils.weak import WeakIdKeyDictionary

from transformer_conformance.watching.recording.calls import (
    Call,
    Site,
    current_calls,
    current_site,
    shared_calls,
)
from transformer_conformance.watching.recording.passes import (
    Chance,
    Entry,
    Product,
    is_copy,
    vocabularies,
)
from transformer_conformance.watching.recording.tape import Function, Tape
from transformer_conformance.watching.recording.traces import (
    Trace,
    Weights,
    are_real,
    input_and_weight,
    joined,
    tensors_among,
)

_BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_NORMALISERS = {functional.cross_entropy, functional.log_softmax, Tensor.log_softmax}
_LONGEST_TRAIL, _MOST_COMPANIONS = 12, 12


class Listener:
    """What a tracer tells. This one wants every pass, and does nothing with it."""

    def wants(self, site: Site) -> bool:
        return True

    def entered(self, entry: Entry) -> None: ...

    def passed(self, entries: list[Entry], head: Product) -> None:
        """A pass has ended, and no backward pass has followed it so far."""

    def backward(self, function: Function, args: Any, kwargs: Any, heads: list[Product]) -> Any:
        return function(*args, **kwargs)


class Tracer(TorchFunctionMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener, self.weights, self.is_paused = listener, Weights(), False
        self.batch_norms = 0
        self.may_thaw = False
        """Whether the vectors of a frozen table may be given a gradient, to show who sees whom."""
        self._traces = WeakIdKeyDictionary()
        self._numbers, self._dropouts, self._idle_dropouts = count(), 0, 0
        self._position_tables: set[int] = set()
        self._entries: list[Entry] = []
        """Those of the pass that is under way, as are the next three."""
        self._calls_between: list[list[Call]] = []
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
        tensors = list(tensors_among([*args, *kwargs.values()]))
        if not are_real(types, tensors):
            return function(*args, **kwargs)
        traces = [self._trace(tensor) for tensor in tensors]
        if function in _BACKWARDS:
            return self._backward(function, args, kwargs, traces)
        if lookup := self._as_lookup(function, args):
            return self._look_up(function(*args, **kwargs), *lookup)
        if not any(traces):
            self._keep_companions(tensors)
            return function(*args, **kwargs)
        self._count_chance(function, args, kwargs)
        trace = joined(function, traces)
        if operands := input_and_weight(function, tensors, traces):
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

    def site_of(self, value: object) -> Site:
        """Where an activation was made."""
        trace = self._trace(value) if isinstance(value, Tensor) else None
        return trace.site if trace and trace.entries and value.is_floating_point() else ()  # type: ignore[attr-defined]

    @contextmanager
    def removed(self) -> Iterator[None]:
        """Even a paused mode keeps `nn.MultiheadAttention` off its fast path."""
        modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
        _set_modes([mode for mode in modes if mode is not self])
        try:
            yield
        finally:
            _set_modes(modes)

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
        if self.may_thaw and not vectors.requires_grad and entry.learns:
            vectors = vectors.requires_grad_().clone()
        entry.edge = get_gradient_edge(vectors) if vectors.requires_grad else None
        bits = (self._trace(table) or Trace()).weight_bits
        self._traces[vectors] = Trace(True, bits, frozenset([entry]), site=entry.site)
        self._states[ids.shape] = vectors
        return vectors

    def _enter(self, table: Tensor, ids: Tensor | None) -> Entry | None:
        if self._latest and any(entry.table is table for entry in self._entries):
            self.end_pass()
        elif self._latest and self._latest.trail:
            self._hold(self._latest)  # It may be a student's head, and a teacher comes next.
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
            chance=self._chance(table),
            has_gradients=torch.is_grad_enabled(),
            in_training_mode=any(call.module.training for call in calls),
            autocast=torch.get_autocast_dtype(device)
            if torch.is_autocast_enabled(device)
            else None,
        )
        self._entries.append(entry)
        self._calls_between = []
        self._keep_companions(tensors_among([value for call in calls for value in call.values]))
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
        output, products = next(tensors_among([result])), list[Product]()
        own_bits = (self._trace(weight) or trace).weight_bits
        if entries and output.ndim:
            calls = self._note_calls()
            self._latest = product = Product(
                number=next(self._numbers),
                weight_bits=trace.weight_bits,
                own_bits=own_bits,
                mixers=trace.mixers,
                calls=calls,
                calls_between=[*self._calls_between],
                entries=entries,
                chance=self._chance(output),
                operand=operand,
                trail=[output],
                states=dict(self._states),
            )
            if vocabularies(entries, output.shape[-1]):
                product.tape = Tape(output)
            products.append(product)
            self._recent.append(product)
            if len(self._recent) > 3 and (old := self._recent.popleft()) not in self._held:
                old.release()
        trace = replace(trace, is_activation=True, entries=entries, products=(*products,))
        self._mark([output], trace)
        return result

    def _note_calls(self) -> list[Call]:
        """Those under way. A module that the script itself calls after the entry is remembered."""
        calls = current_calls()
        shared = shared_calls(calls, self._entries[-1].calls) if self._entries else calls
        if not any(call.is_forward for call in shared):
            own, last = calls[: len(shared) + 1], self._calls_between[-1:]
            if own and not (last and len(shared_calls(own, *last)) == len(own)):
                self._calls_between.append(own)
        return calls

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
        outputs = list(tensors_among([args[0] if function is Tensor.__setitem__ else result]))
        if latest and outputs:
            if tape and outputs[0].is_floating_point() and self._mixes(latest, args):
                tape.is_whole = False
            _extend_trail(latest, outputs[0])
            if outputs[0].ndim > 1:
                products = [latest]
            elif outputs[0].numel() == 1 and outputs[0].is_floating_point():
                latest.is_scored = True
                self._hold(latest)
        self._mark(outputs, replace(trace, products=(*products,)))
        return result

    def _mixes(self, head: Product, args: Any) -> bool:
        """Whether the logits of another pass are among the arguments, as in guided sampling."""
        wide = [t for t in tensors_among(args) if t.shape[-1:] == head.output.shape[-1:]]
        traces = [self._trace(tensor) for tensor in wide if tensor.is_floating_point()]
        return any(trace and trace.is_activation and head not in trace.products for trace in traces)

    def _backward(
        self, function: Function, args: Any, kwargs: Any, traces: list[Trace | None]
    ) -> Any:
        trace = joined(function, traces)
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
        trace = replace(trace, site=current_site()) if outputs else trace
        for output in outputs:
            if not isinstance(output, nn.Parameter):
                self._traces[output] = trace
            old = self._states.get(output.shape[:-1])
            if old is None or not (trace.entries and output.is_floating_point()):
                continue
            if output.requires_grad or not old.requires_grad:  # Not so within a fused loss.
                self._states[output.shape[:-1]] = output

    def _hold(self, product: Product) -> None:
        if product not in self._held:
            self._held.append(product)
        # Only a training pass can wait long for its backward pass.
        alike = [
            other for other in self._held if _is_in_training(other) == _is_in_training(product)
        ]
        for old in alike[: -64 if _is_in_training(product) else -3]:
            self._held.remove(old)
            old.release()

    def _keep_companions(self, tensors: Iterable[Tensor]) -> None:
        if self._latest and self._latest.tape and len(self._latest.trail) > 1:
            return  # The model has returned, and these may belong to the next batch.
        for tensor in tensors:
            for entry in () if tensor.is_floating_point() else self._entries:
                fits = entry.ids is not None and tensor.shape == entry.ids.shape
                fits = fits and len(entry.companions) < _MOST_COMPANIONS
                if fits and not any(is_copy(tensor, known) for known in entry.companions):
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


def _set_modes(modes: list[TorchFunctionMode]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def _is_in_training(product: Product) -> bool:
    return any(e.has_gradients and (e.in_training_mode or not e.calls) for e in product.entries)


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
