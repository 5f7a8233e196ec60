"""Parameters are a flat mapping from the spec's dotted names to arrays."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from numpy.typing import NDArray

Array = NDArray[np.float64]
Ids = NDArray[np.int64]
Flags = NDArray[np.bool]
Weights = Mapping[str, Array]


def scope(weights: Weights, name: str) -> Weights:
    """The parameters under `name`, with that prefix removed."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): w for key, w in weights.items() if key.startswith(prefix)}


def project(weights: Weights, role: str, x: Float[Array, "*batch m"]) -> Float[Array, "*batch n"]:
    """xW"""
    return x @ weights[f"w_{role}"]


def affine(weights: Weights, role: str, x: Float[Array, "*batch m"]) -> Float[Array, "*batch n"]:
    """xW + b"""
    return x @ weights[f"w_{role}"] + weights[f"b_{role}"]
