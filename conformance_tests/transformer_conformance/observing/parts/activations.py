"""Cores that treat each position alone: activations, gates, and what follows the last product."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.comparing import (
    Sample,
    dtype_of,
    is_within_budget,
    rounded,
    tidy,
)
from transformer_conformance.observing.tracing.graph import Place
from transformer_conformance.observing.tracing.norm_search import is_close, noise
from transformer_conformance.observing.tracing.stretch import Stretch
from transformer_reference.substitution import Reference

FUNCTIONS = ("relu", "gelu", "gelu_tanh", "silu", "squared_relu", "quick_gelu", "sigmoid")
_MISPLACED = ("no activation", "after the product")


@dataclass(frozen=True)
class Activation:
    function: str
    """A function of the reference, "tanh", "cap", one of `_MISPLACED`, or "unknown"."""
    is_gated: bool
    place: Place
    limit: float = 0.0
    """Of a cap or a clamp."""
    columns: Sequence[Tensor] = field(default=(), compare=False)
    """Those of its inputs that are activated and, under a gate, those that multiply them."""

    @property
    def requirement(self) -> str:
        return "GLU-1" if self.is_gated else "FFN-1"

    def __str__(self) -> str:
        limit = f" at {self.limit:g}" if self.limit else ""
        return f"{'gated ' if self.is_gated else ''}{self.function}{limit}"

    def formula(self, ref: Reference, x: Any, other: Any = None) -> Any:
        match self.function:
            case "tanh" | "cap":
                return ref.soft_cap(x, self.limit or 1.0)
            case "clamped_swiglu":
                return ref.clamped_swiglu(x, other, self.limit)
            case "no activation":
                return x * other
            case "after the product":
                return ref.silu(x * other)
        y = getattr(ref, self.function)(x)
        return y * other if self.is_gated else y


def treats_positions_alone(stretch: Stretch) -> bool:
    rows = stretch.output.rows
    if any(view.rows != rows for view in stretch.inputs):
        return False
    inputs = [noise(view) for view in stretch.inputs]
    before, changed = stretch(*inputs), torch.arange(rows) % 2 == 0
    for moved in (changed, ~changed):
        after = stretch(*(x + moved[:, None] * torch.randn_like(x) for x in inputs))
        if (~moved).any() and not is_close(after[~moved], before[~moved]):
            return False
    return True


def judge_activation(stretch: Stretch, ledger: Ledger) -> Activation | None:
    """None unless each output is a function of one input, or of one from each of two blocks."""
    for layout in _layouts(stretch):
        precise = _sample(stretch, layout, precise=True)
        found = min(_candidates(stretch, layout), key=lambda a: precise.error(a.formula))
        if precise.matches(found.formula):
            _judge_as_it_runs(found, _sample(stretch, layout, precise=False), ledger)
            return replace(found, columns=layout)
    for layout in _layouts(stretch):
        if _is_elementwise(stretch, layout):
            found = Activation("unknown", len(layout) == 2, stretch.place)
            message = f"the activation is none that the spec names: {_values(stretch, layout)}"
            choice = ("other_activation", "present")
            ledger.differs(found.requirement, message, found.place, choice=choice)
            ledger.covers(stretch.parameters)
            return found
    return None


def judge_probabilities(stretch: Stretch, ledger: Ledger) -> str | None:
    """The model's own softmax or log-softmax of its logits."""
    if len(stretch.inputs) != 1 or stretch.inputs[0].size != stretch.output.size:
        return None
    x = rounded(3 * noise(stretch.inputs[0]), stretch.dtype)
    got = stretch(x, precise=False).reshape(x.shape)
    sample = Sample([x[:2].numpy()], got[:2].numpy(), dtype_of(stretch.dtype))
    for name, function in (("log_probabilities", "log_softmax"), ("probabilities", "softmax")):
        if sample.matches(partial(_call, function)):
            ledger.holds("SMX-1")
            return name
    return None


def _call(function: str, ref: Reference, x: Any) -> Any:
    return getattr(ref, function)(x)


def _judge_as_it_runs(found: Activation, sample: Sample, ledger: Ledger) -> None:
    difference = sample.difference(found.formula)
    if found.function in _MISPLACED:
        message = f"the gated network has {found.function.replace('after', 'its SiLU after')}"
        if found.function == "no activation":  # Shazeer's bilinear layer.
            choice = "other_activation", "present"
            ledger.differs("GLU-1", message, found.place, "gate-misplaced", choice=choice)
        else:
            ledger.breaks("GLU-1", message, found.place, "gate-misplaced")
    elif is_within_budget(difference):
        ledger.holds(found.requirement, difference.units)
    else:
        message = sample.described(difference)
        ledger.breaks(found.requirement, message, found.place, detail=str(difference))


def _layouts(stretch: Stretch) -> Iterator[list[Tensor]]:
    """The columns that are activated and, under a gate, those that multiply them."""
    width = stretch.output.width
    columns = torch.arange(sum(view.width for view in stretch.inputs))
    if len(columns) == width:
        yield [columns]
    elif len(columns) == 2 * width:
        for first, second in (columns.reshape(2, -1), columns.reshape(-1, 2).T):
            yield [first, second]
            yield [second, first]


def _run(stretch: Stretch, layout: list[Tensor], *blocks: Tensor, precise: bool = True) -> Tensor:
    x = torch.zeros(stretch.output.rows, len(layout) * stretch.output.width, dtype=torch.float64)
    for columns, block in zip(layout, blocks, strict=True):
        x[:, columns] = block.double()
    return stretch(*torch.split(x, [view.width for view in stretch.inputs], 1), precise=precise)


def _sample(stretch: Stretch, layout: list[Tensor], precise: bool) -> Sample:
    """Every element of the input takes one of a few values, so the reference needs only those."""
    count, shape = 256, (stretch.output.rows, stretch.output.width)
    sizes = torch.logspace(-1, 1, 16).repeat_interleave(16)
    values = [rounded(torch.randn(count) * sizes, stretch.dtype) for _ in layout]
    picks = torch.randperm(shape[0] * shape[1]).reshape(shape) % count
    got = _run(stretch, layout, *(x[picks] for x in values), precise=precise).flatten()
    used = torch.unique(picks)
    ends = [
        got.new_zeros(count).scatter_reduce(0, picks.flatten(), got, end, include_self=False)[used]
        for end in ("amin", "amax")
    ]
    arrays = [x[used].expand(2, -1).numpy() for x in values]
    dtype = dtype_of(stretch.table_dtype if precise else stretch.dtype)
    row = 16 if len(used) == count else 1
    return Sample(
        [x.reshape(-1, row) for x in arrays], torch.stack(ends).reshape(-1, row).numpy(), dtype
    )


def _candidates(stretch: Stretch, layout: list[Tensor]) -> Iterator[Activation]:
    is_gated, place = len(layout) == 2, stretch.place
    yield from (Activation(function, is_gated, place) for function in FUNCTIONS)
    huge = torch.tensor(1e9)
    if is_gated:
        limit = tidy(float(_run(stretch, layout, huge, 0 * huge)[0, 0]), 1e-4)
        yield Activation("clamped_swiglu", True, place, limit)
        yield from (Activation(function, True, place) for function in _MISPLACED)
    else:
        yield Activation("tanh", False, place)
        yield Activation("cap", False, place, tidy(float(_run(stretch, layout, huge)[0, 0])))


def _is_elementwise(stretch: Stretch, layout: list[Tensor]) -> bool:
    blocks = [noise(stretch.output) for _ in layout]
    moved = torch.rand(stretch.output.width) < 0.5
    before = _run(stretch, layout, *blocks)
    after = _run(stretch, layout, *(x + moved * torch.randn_like(x) for x in blocks))
    return bool((~moved).any()) and is_close(after[:, ~moved], before[:, ~moved])


def _values(stretch: Stretch, layout: list[Tensor]) -> str:
    others = [torch.tensor(1.0)] * (len(layout) - 1)
    return ", ".join(
        f"f({x:g}) = {float(_run(stretch, layout, torch.tensor(x), *others)[0, 0]):.4g}"
        for x in (-2.0, 0.5, 2.0)
    )
