"""Sampling: the distribution that the next token is drawn from.

Each filter maps logits to logits, with −∞ for the tokens that it removes. Tokens that tie with the
last one kept are kept too.
"""

import numpy as np
from jaxtyping import Float, Int

from transformer_reference.attention import softmax
from transformer_reference.weights import Array, Ids

Scores = Float[Array, "*rows vocabulary"]


def penalise_repeats(logits: Scores, history: Int[Ids, "*rows length"], penalty: float) -> Scores:
    """Keskar et al., 2019. A token of `history` is penalised once, however often it occurs.

    The paper divides every logit, which would favour a repeat whose logit is negative.
    """
    repeated = np.zeros(logits.shape, bool)
    np.put_along_axis(repeated, history, True, axis=-1)
    return np.where(repeated, np.where(logits >= 0, logits / penalty, logits * penalty), logits)


def with_temperature(logits: Scores, temperature: float) -> Scores:
    """logits / T. At T = 0, only the likeliest token is left."""
    return logits / temperature if temperature else keep_top_k(logits, 1)


def descending(x: Scores) -> Scores:
    return np.sort(x, axis=-1)[..., ::-1]


def keep_top_k(logits: Scores, k: int) -> Scores:
    """Fan et al., 2018: the k likeliest tokens."""
    least = descending(logits)[..., :k][..., -1:]
    return np.where(logits >= least, logits, -np.inf)


def nucleus_size(ranked: Scores, mass: float) -> Int[Ids, "*rows 1"]:
    """The fewest of the ranked probabilities that add up to `mass` or more."""
    short: Ids = np.sum(np.cumsum(ranked, axis=-1)[..., :-1] < mass, axis=-1, keepdims=True)
    return short + 1


def keep_top_p(logits: Scores, mass: float) -> Scores:
    """Holtzman et al., 2020: the nucleus, which includes the token that crosses `mass`."""
    size = nucleus_size(descending(softmax(logits)), mass)
    least = np.take_along_axis(descending(logits), size - 1, axis=-1)
    return np.where(logits >= least, logits, -np.inf)


def keep_min_p(logits: Scores, share: float) -> Scores:
    """Nguyen et al., 2025: the tokens that are at least `share` as likely as the likeliest."""
    p = softmax(logits)
    return np.where(p >= share * descending(p)[..., :1], logits, -np.inf)


def truncate(logits: Scores, top_k: int | None, top_p: float | None, min_p: float | None) -> Scores:
    """Each filter sees the distribution that the one before it left."""
    if top_k:
        logits = keep_top_k(logits, top_k)
    if top_p is not None and top_p < 1:
        logits = keep_top_p(logits, top_p)
    return keep_min_p(logits, min_p) if min_p else logits


def sampling_logits(
    logits: Scores, temperature: float, top_k: int | None, top_p: float | None, min_p: float | None
) -> Scores:
    return truncate(with_temperature(logits, temperature), top_k, top_p, min_p)


def sampling_distribution(
    logits: Scores,
    *,
    history: Int[Ids, "*rows length"] | None = None,
    repetition_penalty: float = 1.0,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
) -> Scores:
    """The probability of each token: penalty, temperature, top-k, top-p and min-p, in order."""
    if history is not None:
        logits = penalise_repeats(logits, history, repetition_penalty)
    return softmax(sampling_logits(logits, temperature, top_k, top_p, min_p))
