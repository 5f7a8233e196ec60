"""Safetensors files that other programs wrote."""

from pathlib import Path

import ml_dtypes  # noqa: F401  # It teaches NumPy the name bfloat16.
from safetensors import SafetensorError
from safetensors.numpy import load_file

from transformer_conformance.records.dtypes import Array
from transformer_spec import InputError


def read_arrays(path: Path) -> dict[str, Array]:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        return load_file(path)
    except (SafetensorError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a safetensors file that can be read: {error}") from error
