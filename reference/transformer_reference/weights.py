"""Parameters are a flat mapping from the spec's dotted names to arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

# Spelled out, because jaxtyping cannot see through the `NDArray` alias of newer NumPy releases.
Array = np.ndarray[Any, np.dtype[np.float64]]
Ids = np.ndarray[Any, np.dtype[np.int64]]
Flags = np.ndarray[Any, np.dtype[np.bool]]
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
