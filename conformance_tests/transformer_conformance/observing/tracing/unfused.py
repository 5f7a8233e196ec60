"""Fused attention in plain operations, since the dispatcher would pass it on as one."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode


class UnfusedAttention(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is getattr(torch.ops.higher_order, "flex_attention", None):
            return _flex_attention(*args)
        if function is torch.nn.functional.scaled_dot_product_attention:
            with sdpa_kernel(SDPBackend.MATH):  # The model may have asked for another kernel.
                return function(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def _flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, blocks: Any, scale: float, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's log-sum-exp and largest score in base 2, as PyTorch gives them."""
    groups = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    scores = (query @ key.mT).float() * scale
    ranges = [torch.arange(size, device=scores.device) for size in scores.shape]
    indices = torch.meshgrid(*ranges, indexing="ij")
    scores = torch.where(blocks[-1](*indices), score_mod(scores, *indices), -torch.inf)
    output = torch._safe_softmax(scores, -1).to(value.dtype) @ value
    log_2 = 0.6931471805599453
    return output, scores.logsumexp(-1) / log_2, scores.amax(-1) / log_2
