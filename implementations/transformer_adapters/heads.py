"""Attention whose kernels have an axis for the heads, as in Flax and Keras."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def projections(pairs: Sequence[tuple[Any, Any]]) -> dict[str, Any]:
    """The spec's parameters, from the kernel and the bias of q, k, v and o."""
    weights = {}
    for role, (kernel, bias) in zip("qkvo", pairs, strict=True):
        weights[f"b_{role}"] = np.ravel(bias)
        weights[f"w_{role}"] = np.asarray(kernel).reshape(-1, bias.size)
    return weights
