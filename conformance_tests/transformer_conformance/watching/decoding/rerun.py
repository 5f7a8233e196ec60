"""The first call of a decoding loop, made again on other tokens, from the state it began in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from transformer_conformance.watching.decoding.steps import Step
from transformer_conformance.watching.recording.calls import Snapshot
from transformer_conformance.watching.recording.passes import Entry, Product, is_copy
from transformer_conformance.watching.recording.tape import own_randomness
from transformer_conformance.watching.recording.tracer import Listener, Tracer
from transformer_conformance.watching.recording.traces import tensors_among


class CannotRerun(Exception):
    """The message says why, for the report."""


class _Catcher(Listener):
    def __init__(self, entry: Entry) -> None:
        self.table, self.steps = entry.table, list[Step]()

    def passed(self, entries: list[Entry], head: Product) -> None:
        own = [entry for entry in entries if entry.table is self.table]
        if own and (step := Step.of(own[-1], head)):
            self.steps.append(step)


class _ShakingTracer(Tracer):
    """It moves the input by a unit of rounding, and so changes every later rounding."""

    def __init__(self, listener: Listener, unit: float) -> None:
        super().__init__(listener)
        self.unit = unit

    def _look_up(self, vectors: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        shaken = vectors.float() * (1 + self.unit * (2 * torch.rand_like(vectors.float()) - 1))
        return super()._look_up(shaken.to(vectors), table, ids)


def is_close(ours: Tensor, theirs: Tensor, step: Step) -> Tensor:
    """For each row of logits. Another order of sums moves them by far less than their spread."""
    return distance(ours, theirs) < (0.1 if coarse_unit(step.entry) else 5e-4)


def coarse_unit(entry: Entry) -> float:
    """The unit of rounding of a pass that is less precise than float32, and otherwise 0."""
    if entry.autocast or entry.table.element_size() < 4:
        return torch.finfo(entry.autocast or entry.table.dtype).eps
    is_tf32 = entry.table.is_cuda and torch.backends.cuda.matmul.allow_tf32
    return torch.finfo(torch.float16).eps if is_tf32 else 0


def distance(ours: Tensor, theirs: Tensor) -> Tensor:
    return (ours - theirs).std(-1) / theirs.std(-1).clamp(min=1e-30)


def rerun(
    first: Step, ids: Tensor, adapt: Callable[[int, Any], Any] | None, shake: bool = False
) -> Step:
    """`adapt` gives each other argument, from its index and value. With None, `ids` go in alone."""
    entry, call = first.entry, first.call
    if not call or entry.ids is None:
        raise CannotRerun("no call of a module leads from the tokens to the logits")
    tokens, device = ids.to(entry.ids), entry.table.device
    catcher = _Catcher(entry)
    tracer = _ShakingTracer(catcher, coarse_unit(entry)) if shake else Tracer(catcher)
    autocast = torch.autocast(device.type, entry.autocast, enabled=entry.autocast is not None)
    snapshot = entry.snapshot or Snapshot([call.module, *call.values])
    with snapshot.restored(), own_randomness(device), torch.inference_mode(), autocast:
        is_ids = [is_copy(value, entry.ids) for value in call.values]
        if not any(is_ids):
            raise CannotRerun("the tokens are not an argument of the model's call")
        try:
            values = [
                tokens if index == is_ids.index(True) else adapt and adapt(index, value)
                for index, value in enumerate(call.values)
            ]
            with tracer:
                result = call.repeat(values) if adapt else call.function(tokens)
                if first.head_call:
                    first.head_call.repeat([next(tensors_among([result]))])
        except Exception as error:
            raise CannotRerun(f"the call raises {type(error).__name__} on other tokens") from error
        finally:
            tracer.end_pass()
            tracer.release()
    if not catcher.steps or not torch.equal(catcher.steps[-1].given, ids):
        raise CannotRerun("the model does not read all the tokens that it is given")
    return catcher.steps[-1]


def require_repeatable(first: Step) -> None:
    if not first.entry.snapshot:
        raise CannotRerun("the state in which the loop began was not kept")
    again = rerun(first, first.given, lambda _, value: value)
    if not is_close(again.last_logits(), first.last_logits(), first).all():
        raise CannotRerun("the first call gives another result when it is made again")
