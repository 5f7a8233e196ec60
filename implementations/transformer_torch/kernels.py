"""Softmax, attention and dropout, each in the form that suits the device."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def softmax(scores: Tensor, mask: Tensor | None = None) -> Tensor:
    """Softmax over the last axis. A boolean mask is true where a score counts; a float one adds."""
    if mask is None:
        return scores.softmax(-1)
    bias, occupied = _as_bias(mask, scores.dtype)
    return (scores + bias).softmax(-1) * occupied


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Equation 1."""
    # On a CPU, batched products beat the fused kernel at sentence lengths.
    kernel = fused_attention if query.is_cuda else plain_attention
    return kernel(query, key, value, mask)


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> Tensor:
    return softmax(query / math.sqrt(query.shape[-1]) @ key.mT, mask) @ value


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> Tensor:
    if mask is None:
        return functional.scaled_dot_product_attention(query, key, value)
    bias, occupied = _as_bias(mask, query.dtype)
    return functional.scaled_dot_product_attention(query, key, value, bias) * occupied


def _as_bias(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The mask as a term to add to the scores, and which rows allow any key.

    An empty row gets no bias, so that its softmax and gradient stay finite; the caller zeroes it.
    """
    bias = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
    occupied = (bias > -math.inf).any(-1, keepdim=True)
    return torch.where(occupied, bias, 0.0).to(dtype), occupied


def dropout(x: Tensor, rate: float) -> Tensor:
    """Zero each element with probability `rate` and scale the rest by 1 / (1 - rate)."""
    if x.is_cuda:
        return functional.dropout(x, rate)
    # The CPU generator is serial and slow, so each 64-bit draw decides four elements.
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: x.numel()].view(x.shape)
    keep = draws >= math.floor(rate * 2**16) - 2**15
    return x * keep.to(x.dtype).div_(1 - rate)
