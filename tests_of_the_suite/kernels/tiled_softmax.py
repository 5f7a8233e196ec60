"""Softmax in Triton, with one program for each row and no backward pass."""

import torch
import triton
import triton.language as tl


@triton.jit
def _rows(X, Y, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(X + row * width + columns, columns < width, float("-inf")).to(tl.float32)
    powers = tl.exp(x - x.max())
    tl.store(Y + row * width + columns, powers / powers.sum(), columns < width)


def softmax(x):
    x, width = x.contiguous(), x.shape[-1]
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    _rows[(x.numel() // width,)](x, y, width, triton.next_power_of_2(width))
    return y
