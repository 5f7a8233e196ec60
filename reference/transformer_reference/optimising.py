"""How models are trained today: AdamW, clipping, and a warm-up that is followed by a decay."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from transformer_reference.training import BETA_1, BETA_2, EPSILON, Scalar
from transformer_reference.weights import Array

Values = Float[Array, "*shape"]
Moments = tuple[Values, Values]
"""Adam's m and v: the running means of the gradient and of its square."""


def running_mean(old: Values, new: Values, beta: float) -> Values:
    return beta * old + (1 - beta) * new


def unbiased(moment: Values, beta: float, step: int) -> Values:
    """Undoes a running mean's start from zero."""
    return moment / (1 - beta**step)


def adaptive_direction(m_hat: Values, v_hat: Values, eps: float) -> Values:
    return m_hat / (np.sqrt(v_hat) + eps)


def decayed(parameter: Values, rate: float, weight_decay: float) -> Values:
    return parameter * (1 - rate * weight_decay)


def adamw_step(
    parameter: Values,
    gradient: Values,
    moments: Moments,
    step: int,
    rate: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> tuple[Values, Moments]:
    """Loshchilov and Hutter, 2019: the decay never enters the moments. The first step is 1."""
    m = running_mean(moments[0], gradient, betas[0])
    v = running_mean(moments[1], gradient * gradient, betas[1])
    direction = adaptive_direction(unbiased(m, betas[0], step), unbiased(v, betas[1], step), eps)
    return decayed(parameter, rate, weight_decay) - rate * direction, (m, v)


def adamw(
    parameter: Values,
    gradients: Sequence[Array],
    rates: Sequence[float],
    *,
    betas: tuple[float, float] = (BETA_1, BETA_2),
    eps: float = EPSILON,
    weight_decay: float = 0.0,
) -> Values:
    """The parameter after each gradient has been applied at its rate."""
    moments = np.zeros(parameter.shape), np.zeros(parameter.shape)
    for step, (gradient, rate) in enumerate(zip(gradients, rates, strict=True), 1):
        parameter, moments = adamw_step(
            parameter, gradient, moments, step, rate, betas, eps, weight_decay
        )
    return parameter


def global_norm(gradients: Sequence[Array]) -> Scalar:
    """The length of all the gradients as one vector."""
    norm: Scalar = np.sqrt(sum(np.sum(gradient * gradient) for gradient in gradients))
    return norm


def clip_gradients(gradients: Sequence[Array], limit: float) -> list[Array]:
    """Pascanu et al., 2013: one factor for all, so that the direction is kept."""
    factor = limit / np.maximum(global_norm(gradients), limit)
    return [gradient * factor for gradient in gradients]


def cosine_decay(progress: float) -> float:
    """Loshchilov and Hutter, 2017: from 1 to 0."""
    return (1 + math.cos(math.pi * progress)) / 2


def linear_decay(progress: float) -> float:
    return 1 - progress


def decay_progress(step: int, warmup: int, total: int) -> float:
    """0 when the warm-up ends, and 1 from step `total` on."""
    return min((step - warmup) / max(total - warmup, 1), 1.0)


def scheduled_rate(
    step: int, warmup: int, total: int, peak: float, floor: float = 0.0, start: float = 0.0
) -> float:
    """A straight line from `start` to `peak` at step `warmup`, then down to `floor` at `total`."""
    if step < warmup:
        return start + (peak - start) * step / warmup
    return floor + (peak - floor) * cosine_decay(decay_progress(step, warmup, total))
