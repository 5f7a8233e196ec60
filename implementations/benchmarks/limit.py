"""How fast the model's matrix products alone would run, at the device's best rate."""

import math
import time

import torch

from transformer_spec import Config, parameter_shapes


def best_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in one large product, which is at its best only after a warm-up."""
    size, seconds = 8192 if device.type == "cuda" else 2048, list[float]()
    x = torch.randn(size, size, device=device, dtype=dtype)
    while sum(seconds) < 3:
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def forward_operations(config: Config, source_tokens: float, target_tokens: float) -> float:
    """Of the products with weights. Attention's own are under 2% at sentence lengths."""
    output = config.d_model * config.vocab_size
    if config.architecture != "transformer":
        sizes = {n: math.prod(shape) for n, shape in parameter_shapes(config).items() if shape[1:]}
        per_source = sum(n for name, n in sizes.items() if name.startswith("encoder."))
        per_source += sizes.get("attention.w_k", 0)
        per_target = sum(sizes.values()) - per_source - sizes["w_s"]
        return 2 * (source_tokens * per_source + target_tokens * per_target)
    half_attention = config.d_model * config.heads * (config.d_k + config.d_v)
    layer = config.layers * (3 * half_attention + 2 * config.d_model * config.d_ff)
    return 2 * (source_tokens * layer + target_tokens * (layer + output))
