"""One step of an optimiser, compared with its formula on a sample of each parameter's elements."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from transformer_conformance.watching.ledger import Ledger
from transformer_reference.optimising import Moments, adamw_step
from transformer_reference.weights import Array

_ELEMENTS, _JUDGED_STEPS = 48, 5
_FORMS = ("AdamW", "Adam", "AdamW, with ε added before the correction", "uncorrected")


@dataclass(frozen=True)
class Sample:
    """Some elements of a parameter and of its gradient, before an update."""

    parameter: Tensor
    index: Tensor
    before: Array
    gradient: Array

    @classmethod
    def of(cls, parameter: Tensor, index: Tensor | None = None, scale: float = 1) -> "Sample":
        assert parameter.grad is not None
        gradient = parameter.grad.to_dense()
        if index is None:
            spread = torch.arange(0, parameter.numel(), -(-parameter.numel() // _ELEMENTS))
            index = torch.cat([spread.to(gradient.device), gradient.abs().argmax()[None]])
        return cls(parameter, index, _at(parameter, index), _at(gradient, index) / scale)

    @property
    def change(self) -> Array:
        return _at(self.parameter, self.index) - self.before

    @property
    def rounding(self) -> Array:
        return 2 * torch.finfo(self.parameter.dtype).eps * np.abs(self.before)

    def explains(self, change: Array) -> bool:
        """A few elements may be off: where the gradient is next to 0, rounding decides the step."""
        share = max(2e-3, 4 * torch.finfo(self.parameter.dtype).eps)
        close = np.abs(self.change - change) <= self.rounding + share * np.abs(change)
        return bool(close.mean() > 0.9)


def _at(tensor: Tensor, index: Tensor) -> Array:
    return tensor.detach().take(index).cpu().double().numpy()


class AdamSteps:
    """Follows the moments of each form of Adam from an optimiser's first step on."""

    def __init__(self, optimiser: Optimizer) -> None:
        self.optimiser, self._is_fresh = optimiser, not any(optimiser.state.values())
        self._steps: Counter[int] = Counter()
        self._indices: dict[int, Tensor] = {}
        self._moments: dict[tuple[int, str], Moments] = {}
        self._samples: list[tuple[Sample, dict[str, Any]]] = []

    def before(self, scale: float) -> None:
        """`scale` is a loss scale that the optimiser itself is about to remove."""
        self._samples = []
        for group in self.optimiser.param_groups if self._is_fresh else ():
            is_plain = not (group.get("amsgrad") or group.get("maximize"))
            if not (is_plain and len(group.get("betas", ())) == 2 and "eps" in group):
                continue
            for parameter in group["params"]:
                if parameter.grad is not None and self._steps[id(parameter)] < _JUDGED_STEPS:
                    sample = Sample.of(parameter, self._indices.get(id(parameter)), scale)
                    self._indices[id(parameter)] = sample.index
                    self._samples.append((sample, {**group, "lr": float(group["lr"])}))

    def after(self, ledger: Ledger, at: str) -> None:
        samples = {id(sample.parameter): (sample, group) for sample, group in self._samples}
        self._steps.update(samples.keys())
        matches = [self._matching_forms(*pair) for pair in samples.values()]
        if not any(group["lr"] for _, group in samples.values()):
            return
        form = next((form for form in _FORMS if all(form in own for own in matches)), None)
        _, group = next(iter(samples.values()))
        kind = type(self.optimiser)
        if form == "uncorrected":
            ledger.differs("UPD-5", "adam-uncorrected", "the step is Adam's with raw moments", at)
        elif form:
            ledger.holds("UPD-5")
            decays = sorted({group.get("weight_decay", 0) for _, group in samples.values()})
            text = (
                f"{form if any(decays) else 'Adam'}, β {group['betas'][0]:g} and "
                f"{group['betas'][1]:g}, ε {group['eps']:g}, "
                f"weight decay {' and '.join(f'{decay:g}' for decay in decays)}"
            )
            ledger.state("update", "step", text)
        elif len(samples) < len(self._samples):
            ledger.fails("UPD-5", "stepped-twice", "a parameter is listed, and moved, twice", at)
        elif kind in (torch.optim.Adam, torch.optim.AdamW) or self._is_home_made():
            wrong = sum(not own for own in matches)
            message = f"{wrong} of {len(matches)} parameters do not move by Adam's formula"
            ledger.differs("UPD-5", "step-of-another-form", message, at)

    def _is_home_made(self) -> bool:
        """It has Adam's settings and two moments, and is none of PyTorch's other optimisers."""
        parameter = self._samples[0][0].parameter
        state = self.optimiser.state.get(parameter, {}).values()
        moments = sum(isinstance(x, Tensor) and x.shape == parameter.shape for x in state)
        return moments == 2 and not type(self.optimiser).__module__.startswith("torch.")

    def _matching_forms(self, sample: Sample, group: dict[str, Any]) -> list[str]:
        key, zero = id(sample.parameter), np.zeros_like(sample.before)
        betas = float(group["betas"][0]), float(group["betas"][1])
        step, eps, decay = self._steps[key], float(group["eps"]), group.get("weight_decay", 0)
        settings: list[tuple[Array, Any, float, float]] = [
            (sample.gradient, step, eps, decay),
            (sample.gradient + decay * sample.before, step, eps, 0),
            (sample.gradient, step, eps / math.sqrt(1 - betas[1] ** step), decay),
            (sample.gradient, math.inf, eps, decay),
        ]
        forms = []
        for form, (gradient, count, own_eps, own_decay) in zip(_FORMS, settings, strict=True):
            moments = self._moments.get((key, form), (zero, zero))
            with np.errstate(all="ignore"):
                after, self._moments[key, form] = adamw_step(
                    sample.before, gradient, moments, count, group["lr"], betas, own_eps, own_decay
                )
            if sample.explains(after - sample.before):
                forms.append(form)
        return forms


def judge_direction(ledger: Ledger, samples: list[Sample], at: str) -> float | None:
    """The first update of any optimiser goes downhill. Gives its rate, if it is plain descent."""
    change = np.concatenate([sample.change for sample in samples])
    gradient = np.concatenate([sample.gradient for sample in samples])
    moved = change * gradient != 0
    if moved.sum() < 16:
        return None
    if (change * gradient > 0)[moved].mean() > 0.9:
        ledger.fails("UPD-5", "step-uphill", "the parameters move along their gradient", at)
        return None
    rate = float(np.median(-change[moved] / gradient[moved]))
    return rate if all(sample.explains(-rate * sample.gradient) for sample in samples) else None
