"""Which device and precision to use."""

import shutil
from importlib.util import find_spec

import torch

from transformer_spec.errors import require_device


def choose_device(name: str | None = None) -> torch.device:
    """The named device, or else a GPU if there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    require_device(name, torch.cuda.device_count())
    return torch.device(name)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 natively; emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()


def can_compile(device: torch.device) -> bool:
    """On a CPU compiling does not pay. On a GPU it takes Triton, which takes a C compiler."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    return bool(find_spec("triton") and (shutil.which("gcc") or shutil.which("clang")))
