"""The output projection and the label-smoothed loss, a chunk of tokens at a time.

The logits of a batch are by far its largest tensor. Each chunk's gradient is taken while its
logits are still in the processor's cache, and they are never all held.
"""

from typing import Any

import torch
from torch import Tensor

from transformer_spec import PAD


def projected_loss(states: Tensor, table: Tensor, target: Tensor, smoothing: float) -> Tensor:
    """The mean loss, over the real tokens of `target`, of the logits `states @ table.T`."""
    loss: Tensor = _ProjectedLoss.apply(  # type: ignore[no-untyped-call]
        states.flatten(0, -2), table, target.flatten(), smoothing, torch.is_grad_enabled()
    )
    return loss


class _ProjectedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, table: Tensor, target: Tensor, smoothing: float, train: bool
    ) -> Tensor:
        wide = torch.promote_types(states.dtype, torch.float32)
        real = (target != PAD).to(wide)[:, None]
        shares = real / real.sum().clamp(min=1)
        loss = states.new_zeros((), dtype=wide)
        d_states, d_table = torch.zeros_like(states), torch.zeros_like(table, dtype=wide)
        chunk = 4096 if states.is_cuda else 512
        for start in range(0, len(states), chunk):
            rows = slice(start, start + chunk)
            gold, share = target[rows, None], shares[rows]
            log_p = (states[rows] @ table.T).log_softmax(-1, dtype=wide)
            expected = (1 - smoothing) * log_p.gather(1, gold) + smoothing * log_p.mean(1, True)
            loss -= (share * expected).sum()
            if train:
                d_logits = log_p.exp_().sub_(smoothing / len(table))
                d_logits.scatter_add_(1, gold, torch.full_like(share, smoothing - 1))
                d_logits = d_logits.to(states.dtype)
                d_states[rows] = (d_logits @ table) * share
                d_table += d_logits.T @ (states[rows] * share).to(states.dtype)
        ctx.save_for_backward(d_states, d_table)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        d_states, d_table = ctx.saved_tensors
        return d_states * upstream, d_table * upstream, None, None, None
