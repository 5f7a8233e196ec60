"""The output projection and the label-smoothed loss, a chunk of tokens at a time.

The logits of a batch are by far its largest tensor. Each chunk's gradient is taken as soon as its
logits exist, and they are never all held.
"""

from typing import Any

import torch
from torch import Tensor, nn

from transformer_spec import PAD
from transformer_torch.kernels import product_dtype


class CrossEntropy(nn.Module):
    """Each row's smoothed loss and, if asked for, its gradient. A module, so that it compiles."""

    def forward(
        self, logits: Tensor, gold: Tensor, smoothing: float, train: bool
    ) -> tuple[Tensor, Tensor | None]:
        log_p = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        log_gold, spread = log_p.gather(1, gold), smoothing / logits.shape[1]
        losses = -(1 - smoothing) * log_gold - smoothing * log_p.mean(1, True)
        if not train:
            return losses, None
        d_gold = log_gold.exp() - spread - (1 - smoothing)
        d_logits = log_p.exp_().sub_(spread).to(logits.dtype)
        return losses, d_logits.scatter_(1, gold, d_gold.to(logits.dtype))


def projected_loss(
    states: Tensor, table: Tensor, target: Tensor, smoothing: float, criterion: CrossEntropy
) -> Tensor:
    """The mean loss, over the real tokens of `target`, of the logits `states @ table.T`."""
    train = torch.is_grad_enabled()
    loss: Tensor = _ProjectedLoss.apply(  # type: ignore[no-untyped-call]
        states.flatten(0, -2),
        table,
        target.flatten(),
        lambda logits, gold: criterion(logits, gold, smoothing, train),
    )
    return loss


class _ProjectedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, table: Tensor, target: Tensor, criterion: Any) -> Tensor:
        wide = torch.promote_types(states.dtype, torch.float32)
        real = (target != PAD).to(wide)[:, None]
        shares = real / real.sum().clamp(min=1)
        loss = states.new_zeros((), dtype=wide)
        d_states, d_table = torch.empty_like(states), torch.zeros_like(table, dtype=wide)
        table = table.to(product_dtype(table))
        chunks = -(-len(states) // (4096 if states.is_cuda else 1024))
        for x, gold, share, d_x in zip(
            *(y.tensor_split(chunks) for y in (states, target[:, None], shares, d_states)),
            strict=True,
        ):
            losses, d_logits = criterion(x @ table.T, gold)
            loss += (share * losses).sum()
            if d_logits is not None:
                d_x.copy_((d_logits @ table) * share)
                d_table += d_logits.T @ (x * share).to(table.dtype)
        ctx.save_for_backward(d_states, d_table)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        d_states, d_table = ctx.saved_tensors
        return d_states * upstream, d_table * upstream, None, None
