"""Mistakes in sampling."""

from typing import Any

import numpy as np

from transformer_conformance.faults.fault import Fault, each
from transformer_reference.substitution import Function, Reference


def _mask_left_sorted(ref: Reference, paper: Function, logits: Any, mass: float) -> Any:
    size = ref.nucleus_size(ref.descending(ref.softmax(logits)), mass)
    return np.where(np.arange(logits.shape[-1]) < size, logits, -np.inf)


def _absolute_threshold(ref: Reference, paper: Function, logits: Any, least: float) -> Any:
    p = ref.softmax(logits)
    return np.where(p >= np.minimum(least, ref.descending(p)[..., :1]), logits, -np.inf)


def _always_divided(ref: Reference, paper: Function, logits: Any, history: Any, by: float) -> Any:
    return np.where(logits >= 0, paper(logits, history, by), paper(logits, history, 1 / by))


def _once_for_each(ref: Reference, paper: Function, logits: Any, history: Any, by: float) -> Any:
    for index in range(history.shape[-1]):
        logits = paper(logits, history[..., index : index + 1], by)
    return logits


FAULTS = (
    Fault(
        "temperature-misapplied",
        "sampler",
        "the temperature multiplies the logits, or divides the probabilities and so does nothing",
        "divide the logits by it, before the softmax",
        each(
            "with_temperature",
            lambda ref, paper, logits, temperature: logits * temperature,
            lambda ref, paper, logits, temperature: logits,
        ),
    ),
    Fault(
        "sampled-softmax-twice",
        "sampler",
        "probabilities are taken for logits, so the draw is nearly uniform",
        "apply the softmax once",
        each("sampling_logits", lambda ref, paper, *args: ref.softmax(paper(*args))),
    ),
    Fault(
        "top-k-off-by-one",
        "sampler",
        "top-k keeps one token too many or too few",
        "remove the logits that are below the k-th highest",
        each(
            "keep_top_k",
            lambda ref, paper, logits, k: paper(logits, k + 1),
            lambda ref, paper, logits, k: paper(logits, max(k - 1, 1)),
        ),
    ),
    Fault(
        "top-p-drops-crossing",
        "sampler",
        "the token that crosses top-p is removed, so less than that mass is kept",
        "remove a token only if the likelier ones already reach top-p",
        each("nucleus_size", lambda ref, paper, *args: np.maximum(paper(*args) - 1, 1)),
    ),
    Fault(
        "top-p-left-sorted",
        "sampler",
        "the mask is made in sorted order and applied in the vocabulary's",
        "scatter the mask back through the sorting indices",
        each("keep_top_p", _mask_left_sorted),
    ),
    Fault(
        "min-p-absolute",
        "sampler",
        "min-p is compared with the probabilities themselves",
        "multiply it by the highest probability first",
        each("keep_min_p", _absolute_threshold),
    ),
    Fault(
        "penalty-favours-negative",
        "sampler",
        "negative logits are divided by the penalty too, which makes those repeats likelier",
        "multiply a negative logit by the penalty",
        each("penalise_repeats", _always_divided),
    ),
    Fault(
        "penalty-compounds",
        "sampler",
        "a token is penalised once for each time that it occurred",
        "penalise each distinct token once",
        each("penalise_repeats", _once_for_each),
    ),
)
