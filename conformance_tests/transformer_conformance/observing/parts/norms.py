"""Norms: which kind, with which eps, gain and bias."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import permutations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transformer_conformance.faults.fault import Form
from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.comparing import (
    PAPER,
    Sample,
    dtype_of,
    forms_of,
    is_within_budget,
    rounded,
    tidy,
)
from transformer_conformance.observing.tracing.graph import Node, Place
from transformer_conformance.observing.tracing.stretch import Stretch
from transformer_conformance.records.dtypes import FLOAT32
from transformer_reference.substitution import Reference
from transformer_reference.variants import reference_for

_FAULTS = {
    "layer": (
        "sample-variance",
        "eps-outside-root",
        "variance-not-rooted",
        "unit-length",
        "norm-axis",
    ),
    "RMS": ("rms-sum", "rms-centred", "eps-outside-root", "variance-not-rooted", "norm-axis"),
}


@dataclass(frozen=True)
class Norm:
    """`gain` and `bias` count among the parameters that the stretch reads."""

    kind: str
    eps: float
    gain: int | None
    bias: int | None
    adds_one: bool
    axis: int
    """That of the features."""
    place: Place

    @property
    def requirement(self) -> str:
        return "NRM-1" if self.kind == "layer" else "RMS-1"

    def __str__(self) -> str:
        return f"{self.kind}{', 1 + gain' if self.adds_one else ''}, eps {self.eps:.4g}"

    def reference(self, *form: Any) -> Reference:
        return _reference(self.eps, form)

    def formula(self, ref: Reference, x: Any, *parameters: Any) -> Any:
        x = x.swapaxes(self.axis, -1)
        gain = 1.0 if self.gain is None else _over_last_axes(parameters[self.gain], x.shape)
        bias = 0.0 if self.bias is None else _over_last_axes(parameters[self.bias], x.shape)
        weights = {"gain": 1 + gain if self.adds_one else gain, "bias": bias}
        y = ref.layer_norm(weights, x) if self.kind == "layer" else ref.rms_norm(weights, x) + bias
        return y.swapaxes(self.axis, -1)


@lru_cache(maxsize=256)
def _reference(eps: float, form: Form) -> Reference:
    return reference_for({"norm_eps": eps}, form)


def judge_norm(stretch: Stretch, ledger: Ledger) -> Norm | None:
    """Its gains and biases are varied, since ones and zeros hide mistakes."""
    varied = {
        node: rounded(rounded(0.5 + torch.rand(len(node.value)), node.value.dtype), stretch.dtype)
        for node in stretch.parameters
    }
    sample = _sample(stretch, varied, _rows_of_all_sizes(stretch), precise=True)
    inside, outside = _measured_eps(stretch, varied)
    ranked = sorted(
        ((sample.error(norm.formula, PAPER), norm) for norm in _candidates(stretch, inside)),
        key=lambda pair: pair[0],
    )
    norms = [norm for error, norm in ranked if error < np.inf]
    if found := _simplest_match(sample, norms):
        ledger.covers(stretch.parameters)
        _judge_as_it_runs(found, stretch, varied, ledger)
        return found

    width = stretch.inputs[0].width
    bessel = width / max(1, width - 1)
    at_the_root = [inside, inside * bessel, inside * width]
    # Where two faults give one result, the kind that its parameters suggest names it.
    suggested = "layer" if len(stretch.parameters) > 1 else "RMS"
    plain = sorted((n for n in norms if n.axis == -1), key=lambda n: n.kind != suggested)
    beside_the_root = tidy(outside * math.sqrt(bessel), 1e-6)
    epsilons = dict.fromkeys(tidy(eps, 1e-6) for eps in (*at_the_root, outside, beside_the_root))
    for nearest in plain:
        for norm in (replace(nearest, eps=eps) for eps in epsilons):
            for fault, form in forms_of(_FAULTS[norm.kind]):
                if sample.matches(norm.formula, norm.reference(*form)):
                    has_both = fault == "sample-variance" and norm.eps == beside_the_root > 0
                    second = ["eps-outside-root"] if has_both else []
                    _report(sample, norm, ledger, fault, *second)
                    ledger.covers(stretch.parameters)
                    return norm
    if norms and norms[0].axis == -1 and np.abs(sample.got).max() < 1e6:
        _report(sample, plain[0], ledger)
        ledger.covers(stretch.parameters)
        return plain[0]
    ledger.cannot_judge("a norm of another kind", stretch.place)
    return None


def _simplest_match(sample: Sample, norms: list[Norm]) -> Norm | None:
    """Large rows hardly feel eps, so `norms` were ranked without it."""
    return next((n for n in norms if sample.matches(n.formula, n.reference())), None)


def _judge_as_it_runs(
    norm: Norm, stretch: Stretch, varied: Mapping[Node, Tensor], ledger: Ledger
) -> None:
    """In its own dtype, where a variance can cancel."""
    rows = _rows_of_all_sizes(stretch, smallest=-1)
    sample = _sample(stretch, varied, rows, precise=False)
    difference = sample.difference(norm.formula, norm.reference())
    if not is_within_budget(difference):
        message = sample.described(difference)
        ledger.breaks(norm.requirement, message, norm.place, detail=str(difference))
        return
    ledger.holds(norm.requirement, difference.units)
    if norm.kind == "layer" and sample.dtype is FLOAT32:
        shifted = _sample(stretch, varied, 40_000 + torch.randn_like(rows), precise=False)
        if is_within_budget(difference := shifted.difference(norm.formula, norm.reference())):
            ledger.holds("NRM-2", difference.units)
        else:
            message = f"on rows near 40,000, {shifted.described(difference)}"
            ledger.breaks("NRM-2", message, norm.place, "variance-one-pass", detail=str(difference))
    if any(len(node.value) == 1 < stretch.inputs[0].width for node in stretch.parameters):
        message, choice = "a norm's gain or bias is one number", ("other_norm", "present")
        ledger.differs("GEN-7", message, norm.place, "scalar-gain", choice=choice)  # As ScaleNorm.


def _report(sample: Sample, norm: Norm, ledger: Ledger, *faults: str) -> None:
    difference = sample.difference(norm.formula, norm.reference())
    message, detail = f"the norm's {sample.described(difference)}", str(difference)
    if faults and faults[0] not in ("unit-length", "rms-sum"):
        ledger.breaks(norm.requirement, message, norm.place, *faults, detail=detail)
    else:  # Some models scale to length 1 on purpose.
        choice = "other_norm", "present"
        ledger.differs(norm.requirement, message, norm.place, *faults, detail=detail, choice=choice)


def _candidates(stretch: Stretch, eps: float) -> Iterator[Norm]:
    count, shape = len(stretch.parameters), stretch.inputs[0].shape
    roles: list[tuple[int | None, ...]] = [(0, None), (None, 0)] if count == 1 else [(None, None)]
    roles = list(permutations(range(count))) if count == 2 else roles
    sizes = {len(node.value) for node in stretch.parameters}
    is_channels_first = len(shape) > 2 and sizes == {shape[1]}
    for axis in (-1, 1 - len(shape)) if is_channels_first else (-1,):
        for kind in ("layer", "RMS") if count <= 2 else ():
            for gain, bias in roles:
                for adds_one in (False,) if gain is None else (False, True):
                    yield Norm(kind, tidy(eps, 1e-6), gain, bias, adds_one, axis, stretch.place)


def _over_last_axes(flat: Any, shape: tuple[int, ...]) -> Any:
    """A gain may span one head, or all heads although each is normalised alone."""
    for first in range(len(shape), -1, -1):
        if math.prod(shape[first:]) == flat.shape[0]:
            return flat.reshape(*shape[first:] or (1,))
    return flat.reshape(-1, *[1] * (len(shape) - 3), shape[-1])


def _rows_of_all_sizes(stretch: Stretch, smallest: int = -4) -> Tensor:
    (entry,) = stretch.inputs
    sizes = torch.logspace(smallest, 1, entry.rows)[torch.randperm(entry.rows), None]
    return (torch.randn(entry.rows, entry.width) + 0.5) * sizes


def _sample(stretch: Stretch, varied: Mapping[Node, Tensor], x: Tensor, precise: bool) -> Sample:
    x, shape = rounded(x, stretch.dtype), stretch.inputs[0].shape
    got = stretch(x, precise=precise, parameters=varied).reshape(shape)
    arrays = [x.reshape(shape).numpy(), *(value.numpy() for value in varied.values())]
    return Sample(arrays, got.numpy(), dtype_of(stretch.table_dtype if precise else stretch.dtype))


def _measured_eps(stretch: Stretch, varied: Mapping[Node, Tensor]) -> tuple[float, float]:
    """What eps is if it is inside the root, and if it is outside. It shrinks small rows' output."""
    (entry,) = stretch.inputs
    x = torch.randn(entry.rows, entry.width, dtype=torch.float64)
    x = (x - x.mean(-1, keepdim=True)) / x.std(-1, correction=0, keepdim=True)

    def response(size: float) -> float:
        change = stretch(size * x, parameters=varied) - stretch(-size * x, parameters=varied)
        return float(change.norm())

    full = response(1e6)
    for size in (10.0**-power for power in range(1, 11)):
        if 0 < (share := response(size) / full) < 0.9:
            return size**2 * (share**-2 - 1), size * (1 / share - 1)
    return _eps_of_a_variance(response), 0.0


def _eps_of_a_variance(response: Any) -> float:
    """If rows are divided by the variance itself, small rows give more, until eps stops that."""
    gain = response(1e3) * 1e3
    return 0.0 if response(1e3) > response(1.0) / 2 else float(gain * 1e-9 / response(1e-9))
