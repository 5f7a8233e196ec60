"""Section 5: the loss, the learning rate and Adam."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from transformer_reference.attention import log_sum_exp
from transformer_reference.weights import Array, Ids
from transformer_spec import PAD

Scalar = Float[Array, ""] | np.floating

BETA_1, BETA_2, EPSILON = 0.9, 0.98, 1e-9


def log_softmax(logits: Float[Array, "*rows vocabulary"]) -> Float[Array, "*rows vocabulary"]:
    return logits - log_sum_exp(logits)


def smoothed_targets(
    target: Int[Ids, "*tokens"], vocabulary: int, smoothing: float
) -> Float[Array, "*tokens {vocabulary}"]:
    """Section 5.4: 1 − ε on the right id, and ε spread over all the ids."""
    right = np.where(target[..., None] == np.arange(vocabulary), 1.0, 0.0)
    return (1 - smoothing) * right + smoothing / vocabulary


def cross_entropy(
    q: Float[Array, "*tokens vocabulary"], log_p: Float[Array, "*tokens vocabulary"]
) -> Float[Array, "*tokens"]:
    expected: Array = np.sum(q * log_p, axis=-1)
    return -expected


def token_mean(losses: Float[Array, "*tokens"], target: Int[Ids, "*tokens"]) -> Scalar:
    real = target != PAD
    total: Scalar = np.sum(np.where(real, losses, 0.0))
    return total / max(1, int(np.sum(real)))


def label_smoothed_loss(
    logits: Float[Array, "*tokens vocabulary"], target: Int[Ids, "*tokens"], smoothing: float
) -> Scalar:
    q = smoothed_targets(target, logits.shape[-1], smoothing)
    return token_mean(cross_entropy(q, log_softmax(logits)), target)


def learning_rate(step: int, d_model: int, warmup: int = 4000) -> float:
    """Equation 3. The first update is step 1."""
    return float(d_model**-0.5 * min(step**-0.5, step * warmup**-1.5))


def adam_direction(
    m: Float[Array, "*shape"], v: Float[Array, "*shape"], step: int
) -> Float[Array, "*shape"]:
    """m̂ / (√v̂ + ε), where the hats undo the moments' start from zero."""
    return m / (1 - BETA_1**step) / (np.sqrt(v / (1 - BETA_2**step)) + EPSILON)


def adam(
    parameter: Float[Array, "*shape"], gradients: Sequence[Array], rates: Sequence[float]
) -> Float[Array, "*shape"]:
    """Section 5.3: the parameter after each gradient has been applied at its rate."""
    m = v = np.zeros(parameter.shape)
    for step, (gradient, rate) in enumerate(zip(gradients, rates, strict=True), 1):
        m = BETA_1 * m + (1 - BETA_1) * gradient
        v = BETA_2 * v + (1 - BETA_2) * gradient * gradient
        parameter = parameter - rate * adam_direction(m, v, step)
    return parameter
