"""Refusing a model that cannot fit in memory, before any of it is built."""

import sys
from dataclasses import replace
from pathlib import Path

import psutil

from transformer_spec import Config, InputError
from transformer_spec.parameters import parameter_count

MOST_LAYERS = 1000

_TRAINING_BYTES = 40
"""For each parameter: it, its gradient and two moments, and two copies of a state being saved."""
_TRANSLATING_BYTES = 12
"""For each parameter: the file's copy, the model's and the runtime's."""
_POSITION_BYTES = 24
"""For each element of the table of sinusoids, which is worked out in float64."""
_KEPT_STATES = 8
"""Arrays of width d_model that a layer keeps for the backward pass, at the least."""


def require_room_to_translate(config: Config) -> None:
    _require_room(config, _TRANSLATING_BYTES, tokens=0)


def require_room_to_train(config: Config, tokens: int) -> None:
    """`tokens` is how many have their activations in the host's memory at once."""
    _require_room(config, _TRAINING_BYTES, tokens)


def _require_room(config: Config, parameter_bytes: int, tokens: int) -> None:
    if config.layers > MOST_LAYERS:
        raise InputError(f"layers must be at most {MOST_LAYERS:,}, got {config.layers:,}")
    for name, size in vars(config).items():
        if isinstance(size, int) and size >= 2**31:
            raise InputError(f"{name} must be below 2³¹, got {size}")
    # Layers after the first are alike, and listing all their parameters would take a while.
    one, two = (parameter_count(replace(config, layers=layers)) for layers in (1, 2))
    parameters = one + (config.layers - 1) * (two - one)
    needed, width = parameters * parameter_bytes, _KEPT_STATES * config.d_model
    if config.architecture == "transformer":
        needed += config.max_length * config.d_model * _POSITION_BYTES
        width += config.d_ff + config.heads * (config.d_k + config.d_v)
    needed += 2 * config.layers * tokens * width * 4
    if needed > (limit := memory_limit()):
        raise InputError(
            f"a model of {parameters:,} parameters and {config.max_length:,} positions needs "
            f"about {needed / 1e9:,.1f} GB of memory, and there are {limit / 1e9:,.1f} GB; "
            "choose smaller sizes"
        )


def memory_limit() -> int:
    """In bytes: the machine's memory, or less in a container or under `ulimit`."""
    limits = [int(psutil.virtual_memory().total)]
    if sys.platform == "linux":
        kinds = psutil.RLIMIT_AS, psutil.RLIMIT_DATA
        limits += [psutil.Process().rlimit(kind)[0] for kind in kinds]
        container = Path("/sys/fs/cgroup/memory.max")
        if container.exists() and (text := container.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limit for limit in limits if limit > 0)
