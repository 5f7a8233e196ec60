"""A padded prompt gives what it gives alone."""

from functools import partial
from typing import Any

from torch import Tensor

from transformer_conformance.watching.decoding.rerun import (
    CannotRerun,
    distance,
    is_close,
    require_repeatable,
    rerun,
)
from transformer_conformance.watching.decoding.steps import Step
from transformer_conformance.watching.ledger import Ledger


def judge_padded_prompt(ledger: Ledger, first: Step) -> None:
    """The most padded prompt is run with its padding cut off. The batch keeps its size."""
    padding = first.padding
    if not padding or not padding.is_left:
        return
    counts = (padding.certain if padding.masked is None else padding.masked).sum(1)
    row, count = int(counts.argmax()), int(counts.max())
    require_repeatable(first)
    # With no mask, the token next to the text is padding or else a start token.
    cuts = [count] if padding.masked is not None else [count + 1, count]
    padded = first.last_logits()[row]
    alone = [
        rerun(first, first.given[:, cut:], partial(_cut, first, row, cut)).last_logits()[row]
        for cut in cuts
    ]
    if any(is_close(padded, logits, first) for logits in alone):
        ledger.holds("STEP-2")
        return
    gap = float(distance(padded, alone[0]))
    message = f"{cuts[0]} tokens of padding move a prompt's logits by {gap:.2g} of their spread"
    ledger.fails("STEP-2", "padding-changes-prompt", message, first.entry.line)


def _cut(first: Step, row: int, count: int, _: int, value: Any) -> Any:
    samples, length = first.given.shape
    if not isinstance(value, Tensor):
        return value
    if value.shape in ((samples,), (samples, 1)) and samples != length:
        raise CannotRerun("an argument may hold the prompts' lengths")
    if value.shape[-1:] != (length,):
        return value
    if value.ndim > 2:
        return value[..., count:, count:] if value.shape[-2] == length else value[..., count:]
    rest = value[..., count:]
    own = rest[row] if rest.shape[:-1] == (samples,) else rest.flatten()
    if value.shape == (length, length) != first.given.shape:
        return rest[count:]
    if own.numel() > 1 and not own.is_floating_point() and (own.long().diff() == 1).all():
        # Positions. Alone, a prompt starts where the unpadded ones do.
        start = value.reshape(-1, length)[:, -1].max() - (length - 1)
        return (rest - own[0] + start.clamp(min=0)).clamp(min=0)
    return rest
