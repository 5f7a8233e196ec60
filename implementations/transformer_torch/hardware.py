"""Which device and precision to use."""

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
