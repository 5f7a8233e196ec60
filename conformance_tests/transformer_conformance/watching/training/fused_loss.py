"""A fused loss shows no gradient at the logits, so it is read at the head's input.

With the head's matrix W, cross-entropy gives a state the gradient w · (softmax(z) − q) W. That is
a sum of two known directions and the label's row of W, which is found by its angle.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from transformer_conformance.watching.recording.passes import Product, token_entry
from transformer_conformance.watching.training.loss import ELEMENTS_AT_ONCE, Reading


def over_all_states(head: Product) -> Product | None:
    """A fused head works on chunks. This one stands for all of them, with logits that are blank."""
    width = head.output.shape[-1]
    ids = token_entry(head.lookups, width).ids if head.lookups else None
    states = None if ids is None else head.states.get(ids.shape)
    if states is None or not states.requires_grad:
        return None
    return replace(head, operand=states, trail=[torch.zeros(()).expand(*states.shape[:-1], width)])


def read_fused(head: Product, gradient: Tensor, weights: list[Tensor]) -> Reading | None:
    """None unless cross-entropy fits: a bias or a cap on the logits would not be seen from here."""
    classes, features = head.output.shape[-1], head.operand.shape[-1]
    matrices = [w.detach().float() for w in weights if {*w.shape} == {classes, features}]
    states, gradient = (x.detach().reshape(-1, features).float() for x in (head.operand, gradient))
    rows = gradient.any(-1).nonzero()[:, 0]
    if len(matrices) != 1 or not len(rows) or not gradient.isfinite().all():
        return None
    matrix = matrices[0] if len(matrices[0]) == classes else matrices[0].T
    parts = [
        _fit(states[chunk], gradient[chunk], matrix)
        for chunk in torch.split(rows, max(1, ELEMENTS_AT_ONCE // classes))
    ]
    labels, peak, floor, misfit = (torch.cat(part).cpu() for part in zip(*parts, strict=True))
    smoothing = float((floor / (peak + floor)).median())
    reading = Reading(
        values=head.output.reshape(-1, classes),
        rows=rows.cpu(),
        labels=labels,
        weights=peak / (1 - smoothing),
        smoothing=smoothing,
        misfit=float(misfit.nan_to_num(9).quantile(0.9)),
        is_precise=not any(entry.autocast for entry in head.entries)
        and head.operand.element_size() >= 4,
        holds_probabilities=False,
        is_picked=False,
    )
    return reading if reading.fits else None


def _fit(states: Tensor, gradient: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Fits gradient = peak · (expected − label's row) + floor · (expected − mean row)."""
    expected = (states @ matrix.T).softmax(-1) @ matrix
    spread = expected - matrix.mean(0)
    across = normalize(spread, dim=-1)

    def products(vectors: Tensor) -> Tensor:
        """Of each vector with expected − row, for every row."""
        return (vectors * expected).sum(1, True) - vectors @ matrix.T

    rest = gradient - (gradient * across).sum(1, True) * across
    squares = products(expected) - expected @ matrix.T + matrix.square().sum(1)
    lengths = (squares - products(across).square()).clamp(min=1e-20).sqrt()
    labels = (products(rest) / lengths).abs().argmax(1)
    directions = torch.stack([expected - matrix[labels], spread], -1).double()
    factors = torch.linalg.pinv(directions) @ gradient[..., None].double()
    misfit = (gradient - (directions @ factors)[..., 0]).norm(dim=1) / gradient.norm(dim=1)
    return labels, factors[:, 0, 0].float(), factors[:, 1, 0].float(), misfit.float()
