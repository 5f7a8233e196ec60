"""Softmax, attention, the LSTM and dropout, each in the form that suits the device."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import wrap_torch_function


class Bias(NamedTuple):
    """A mask made ready once for every layer: it adds to the scores, and leaves no row empty."""

    scores: Tensor


Mask = Tensor | Bias | Literal["causal"] | None
"""The word stands for `causal_mask` of a sequence on itself, which a GPU need never build."""

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])


def _traceable(kernel: _Kernel) -> _Kernel:
    """Lets `__torch_function__` see it as one operation."""
    return cast(_Kernel, wrap_torch_function(lambda first, *_, **__: (first,))(kernel))


def product_dtype(weight: Tensor) -> torch.dtype:
    """The dtype that a product with `weight` runs in: its own, unless autocast is on."""
    device = weight.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return weight.dtype


def causal_mask(queries: int, keys: int, device: torch.device | None = None) -> Tensor:
    """True where a query may attend; the last query is aligned with the last key."""
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)


@_traceable
def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.view(*x.shape[:2], heads, -1).transpose(1, 2)


@_traceable
def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


@_traceable
def softmax(scores: Tensor, mask: Tensor | None = None) -> Tensor:
    """Softmax over the last axis. A boolean mask is true where a score counts; a float one adds."""
    if mask is None:
        return scores.softmax(-1)
    bias, occupied = _as_bias(mask, scores.dtype)
    return (scores + bias).softmax(-1) * occupied


@_traceable
def attention(query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
    """Equation 1."""
    # On a CPU, batched products beat the fused kernel at sentence lengths.
    kernel = plain_attention if query.is_cpu else fused_attention
    return kernel(query, key, value, mask)


def plain_attention(query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
    if isinstance(mask, str):
        mask = causal_mask(query.shape[-2], key.shape[-2], query.device)
    elif isinstance(mask, Bias):
        mask = mask.scores
    return softmax(query / math.sqrt(query.shape[-1]) @ key.mT, mask) @ value


def fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
    if isinstance(mask, Bias):
        return functional.scaled_dot_product_attention(query, key, value, mask.scores)
    if not isinstance(mask, Tensor):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=bool(mask))
    bias, occupied = _as_bias(mask, query.dtype)
    return functional.scaled_dot_product_attention(query, key, value, bias) * occupied


def _as_bias(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The mask as a term to add to the scores, and which rows allow any key.

    An empty row gets no bias, so that its softmax and gradient stay finite; the caller zeroes it.
    """
    bias = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
    occupied = (bias > -math.inf).any(-1, keepdim=True)
    return torch.where(occupied, bias, 0.0).to(dtype), occupied


@_traceable
def lstm_step(x: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor) -> list[Tensor]:
    """The next hidden state and cell. `weights` are w_x, w_h and the bias."""
    w_x, w_h, bias = weights
    x, *state = (array.flatten(0, -2) for array in (x, hidden, cell))
    new = torch.lstm_cell(x, state, w_x.T, w_h.T, bias, torch.zeros_like(bias))
    return [array.view(hidden.shape) for array in new]


def lstm_sequence(x: Tensor, hidden: Tensor, *weights: Tensor) -> Tensor:
    """Every hidden state, from one call of the library's LSTM."""
    (w_x, w_h, bias), dtype = weights, product_dtype(weights[0])
    parts = [w_x.T, w_h.T, bias, torch.zeros_like(bias)]
    # cuDNN wants them side by side in one buffer.
    flat = torch.cat([part.flatten() for part in parts]).to(dtype)
    views = torch.split(flat, [part.numel() for part in parts])
    parts = [view.view(part.shape) for view, part in zip(views, parts, strict=True)]
    first = hidden[None].to(dtype).contiguous()
    state, train = (first, torch.zeros_like(first)), torch.is_grad_enabled()
    # cuDNN rounds float32 to TF32, and oneDNN trains more slowly than PyTorch's own loop.
    backend = torch.backends.cudnn if x.is_cuda else torch.backends.mkldnn
    avoided = dtype == torch.float32 and (x.is_cuda or train)
    with torch.autocast(x.device.type, enabled=False), _off(backend) if avoided else nullcontext():
        return torch.lstm(x.to(dtype), state, parts, True, 1, 0.0, train, False, True)[0]


@contextmanager
def _off(backend: Any) -> Iterator[None]:
    was, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = was


def dropout(x: Tensor, rate: float | Tensor) -> Tensor:
    """Zero each element with probability `rate` and scale the rest by 1 / (1 - rate).

    A rate that is a tensor can change under compiled or recorded code.
    """
    if isinstance(rate, Tensor):
        return x * ((torch.rand(x.shape, device=x.device) >= rate) / (1 - rate)).to(x.dtype)
    if not rate:
        return x
    if not x.is_cpu or torch.compiler.is_compiling():
        return functional.dropout(x, rate)
    # PyTorch's CPU generator is slow, so it only seeds a faster one, of which each element
    # takes 16 bits.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = generator.random_raw((x.numel() + 3) // 4).view(np.uint16)[: x.numel()]
    keep = torch.from_numpy((draws >= math.floor(rate * 2**16)).view(np.uint8)).view(x.shape)
    return x * keep.to(x.dtype).mul_(1 / (1 - rate))
