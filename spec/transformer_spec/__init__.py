"""What a Transformer is required to be: its sizes, parameters, variants and interfaces."""

from transformer_spec.adapter import Adapter, Block
from transformer_spec.config import END, PAD, PRESETS, START, TABLE_3, UNKNOWN, Config
from transformer_spec.errors import InputError
from transformer_spec.parameters import parameter_count, parameter_shapes

SPEC_VERSION = "1.3"

__all__ = [
    "END",
    "PAD",
    "PRESETS",
    "SPEC_VERSION",
    "START",
    "TABLE_3",
    "UNKNOWN",
    "Adapter",
    "Block",
    "Config",
    "InputError",
    "parameter_count",
    "parameter_shapes",
]
