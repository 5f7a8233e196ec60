"""Attention in Triton, forward and backward, written for a GPU."""

import torch
import triton
import triton.language as tl

BLOCK_SIZE = 64


@triton.jit
def _places(X, strides, rows, length, width, D: tl.constexpr):
    columns = tl.arange(0, D)[None, :]
    head = X + tl.program_id(1) * strides[0] + tl.program_id(2) * strides[1]
    inside = (rows[:, None] < length) & (columns < width)
    return head + rows[:, None] * strides[2] + columns * strides[3], inside


@triton.jit
def _load(X, strides, rows, length, width, D: tl.constexpr):
    pointers, inside = _places(X, strides, rows, length, width, D)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _store(X, tile, strides, rows, length, width, D: tl.constexpr):
    pointers, inside = _places(X, strides, rows, length, width, D)
    tl.store(pointers, tile, inside)


@triton.jit
def _scores(q, k, rows, keys, m, n, scale, CAUSAL: tl.constexpr):
    seen = keys[None, :] < n
    if CAUSAL:
        seen = seen & (keys[None, :] <= rows[:, None] + n - m)
    return tl.where(seen, tl.dot(q, tl.trans(k)) * scale, float("-inf"))


@triton.autotune([triton.Config({"TILE": tile}) for tile in (64, 128)], key=["n"])
@triton.jit
def _forward(
    Q, K, V, Out, Sums, sq, sk, sv, so, ss, m, n, d_k, d_v, scale,
    CAUSAL: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    q = _load(Q, sq, rows, m, d_k, D)
    top, total = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    out = tl.zeros([TILE, D], tl.float32)
    for start in range(0, n, TILE):
        keys = start + tl.arange(0, TILE)
        scores = _scores(q, _load(K, sk, keys, n, d_k, D), rows, keys, m, n, scale, CAUSAL)
        higher = tl.maximum(top, tl.max(scores, 1))
        powers, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        out = out * fade[:, None] + tl.dot(powers.to(q.dtype), _load(V, sv, keys, n, d_v, D))
        top, total = higher, total * fade + tl.sum(powers, 1)
    _store(Out, out / total[:, None], so, rows, m, d_v, D)
    _store(Sums, (top + tl.log(total))[:, None], ss, rows, m, 1, 1)


@triton.jit
def _backward(
    Q, K, V, Up, Sums, Dots, DQ, DK, DV, sq, sk, sv, su, ss, sdq, sdk, sdv, m, n, d_k, d_v, scale,
    CAUSAL: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    keys = tl.program_id(0) * TILE + tl.arange(0, TILE)
    k, v = _load(K, sk, keys, n, d_k, D), _load(V, sv, keys, n, d_v, D)
    dk, dv = tl.zeros([TILE, D], tl.float32), tl.zeros([TILE, D], tl.float32)
    for start in range(0, m, TILE):
        rows = start + tl.arange(0, TILE)
        q, up = _load(Q, sq, rows, m, d_k, D), _load(Up, su, rows, m, d_v, D)
        scores = _scores(q, k, rows, keys, m, n, scale, CAUSAL)
        weights = tl.exp(scores - _load(Sums, ss, rows, m, 1, 1))
        slopes = weights * (tl.dot(up, tl.trans(v)) - _load(Dots, ss, rows, m, 1, 1)) * scale
        dv += tl.dot(tl.trans(weights.to(q.dtype)), up)
        dk += tl.dot(tl.trans(slopes.to(q.dtype)), q)
        pointers, inside = _places(DQ, sdq, rows, m, d_k, D)
        tl.atomic_add(pointers, tl.dot(slopes.to(q.dtype), k), inside)
    _store(DK, dk, sdk, keys, n, d_k, D)
    _store(DV, dv, sdv, keys, n, d_v, D)


def _arguments(arrays, q, v, causal):
    sizes = q.shape[2], v.shape[2], q.shape[3], v.shape[3]
    padded = max(16, triton.next_power_of_2(max(sizes[2:])))
    return *(x.stride() for x in arrays), *sizes, q.shape[3] ** -0.5, causal, padded


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal):
        assert q.is_cuda
        assert q.device.type == "cuda"
        if k.shape[2] != v.shape[2]:
            raise ValueError("as many values as keys are needed")
        batch, heads, m, _ = q.shape
        out = q.new_empty(batch, heads, m, v.shape[3])
        sums = torch.empty(batch, heads, m, 1, device=q.device)
        arrays = q, k, v, out, sums
        with torch.cuda.device(q.device):
            _forward[lambda meta: (triton.cdiv(m, meta["TILE"]), batch, heads)](
                *arrays, *_arguments(arrays, q, v, causal)
            )
        ctx.save_for_backward(*arrays)
        ctx.causal = causal
        return out

    @staticmethod
    def backward(ctx, up):
        q, k, v, out, sums = ctx.saved_tensors
        dots = (up.float() * out.float()).sum(-1, keepdim=True).contiguous()
        dq = torch.zeros(q.shape, device=q.device)
        dk, dv = torch.empty_like(k), torch.empty_like(v)
        rest = _arguments((q, k, v, up, sums, dq, dk, dv), q, v, ctx.causal)
        grid = triton.cdiv(k.shape[2], BLOCK_SIZE), *q.shape[:2]
        _backward[grid](q, k, v, up, sums, dots, dq, dk, dv, *rest, BLOCK_SIZE)
        return dq.to(q.dtype), dk, dv, None


def attention(q, k, v, causal=False):
    return _Attention.apply(q, k, v, causal)
