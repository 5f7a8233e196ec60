"""Mistakes in AdamW, in clipping, and in a warm-up with a decay."""

import math
from typing import Any

import numpy as np

from transformer_conformance.faults.fault import Fault, each
from transformer_reference.substitution import Function, Reference
from transformer_reference.training import BETA_1, BETA_2

_PAPERS_ADAM_TOO = ("adam", lambda ref, paper, *args: ref.adamw(*args))
"""Lets a fault in AdamW's functions show under the paper's settings as well."""


def _betas_swapped(ref: Reference, paper: Function, *args: Any, **settings: Any) -> Any:
    return paper(*args, **settings | {"betas": settings.get("betas", (BETA_1, BETA_2))[::-1]})


def _betas_ignored(ref: Reference, paper: Function, *args: Any, **settings: Any) -> Any:
    return paper(*args, **{name: x for name, x in settings.items() if name != "betas"})


def _eps_inside_root(ref: Reference, paper: Function, m: Any, v: Any, eps: float) -> Any:
    return paper(m, v + eps, 0.0)


def _by_value(ref: Reference, paper: Function, gradients: Any, limit: float) -> Any:
    return [np.where(g >= limit, limit, np.where(g <= -limit, -limit, g)) for g in gradients]


def _always_scaled(ref: Reference, paper: Function, gradients: Any, limit: float) -> Any:
    return [gradient * (limit / ref.global_norm(gradients)) for gradient in gradients]


def _floor_on_top(ref: Reference, paper: Function, *args: Any) -> Any:
    step, warmup, total, peak, floor, start = args
    return paper(step, warmup, total, peak + floor if step >= warmup else peak, floor, start)


FAULTS = (
    Fault(
        "decay-without-rate",
        "adam",
        "the weight decay is not multiplied by the rate, so it is far too strong",
        "multiply the parameter by 1 − rate · weight_decay",
        each("decayed", lambda ref, paper, parameter, rate, decay: paper(parameter, 1.0, decay)),
    ),
    Fault(
        "decay-lost",
        "adam",
        "the weight decay does nothing, or makes the parameter grow",
        "multiply the parameter by 1 − rate · weight_decay, and keep the result",
        each(
            "decayed",
            lambda ref, paper, parameter, rate, decay: parameter,
            lambda ref, paper, parameter, rate, decay: paper(parameter, rate, -decay),
        ),
    ),
    Fault(
        "betas-misused",
        "adam",
        "the given betas are swapped or ignored",
        "use the first for the gradient's mean, and the second for that of its square",
        [(("adamw", _betas_swapped), _PAPERS_ADAM_TOO), (("adamw", _betas_ignored),)],
    ),
    Fault(
        "adam-eps-inside-root",
        "adam",
        "ε is added under the root, where it counts as √ε",
        "divide by √v̂ + ε",
        [(("adaptive_direction", _eps_inside_root), _PAPERS_ADAM_TOO)],
    ),
    Fault(
        "clipped-apart",
        "gradient_clipping",
        "each gradient, or each element, is clipped by itself, which changes the direction",
        "scale all of them by one factor, from the norm of all",
        each(
            "clip_gradients",
            lambda ref, paper, gradients, limit: [paper([g], limit)[0] for g in gradients],
            _by_value,
        ),
    ),
    Fault(
        "clipping-scales-up",
        "gradient_clipping",
        "gradients that are within the limit are scaled up to it",
        "use min(1, limit / norm)",
        each("clip_gradients", _always_scaled),
    ),
    Fault(
        "clipping-norm-wrong",
        "gradient_clipping",
        "the norm lacks its root, or is the sum of each gradient's norm",
        "take the root of the sum of all the squares",
        each(
            "global_norm",
            lambda ref, paper, gradients: paper(gradients) * paper(gradients),
            lambda ref, paper, gradients: sum(paper([g]) for g in gradients),
        ),
    ),
    Fault(
        "decay-clock-wrong",
        "rate_schedule",
        "the decay's clock includes the warm-up, so the rate jumps there or misses its floor",
        "use progress = (step − warmup) / (total − warmup)",
        each(
            "decay_progress",
            lambda ref, paper, step, warmup, total: paper(step, 0, total),
            lambda ref, paper, step, warmup, total: paper(step, warmup, total + warmup),
            lambda ref, paper, step, warmup, total: paper(step, 0, total - warmup),
        ),
    ),
    Fault(
        "cosine-period-wrong",
        "rate_schedule",
        "the cosine does not run through half a turn",
        "use (1 + cos(π · progress)) / 2",
        each(
            "cosine_decay",
            lambda ref, paper, progress: paper(2 * progress),
            lambda ref, paper, progress: paper(progress / math.pi),
        ),
    ),
    Fault(
        "floor-on-top",
        "rate_schedule",
        "the floor is added to the whole decay, so the rate jumps above its peak",
        "use floor + (peak − floor) · decay",
        each("scheduled_rate", _floor_on_top),
    ),
)
