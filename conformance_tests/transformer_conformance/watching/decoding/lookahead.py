"""A loop with no cache reads all its tokens again. None of them may see a later one."""

from contextlib import suppress

import torch
from torch import Tensor

from transformer_conformance.watching.decoding.rerun import CannotRerun, is_close, rerun
from transformer_conformance.watching.decoding.steps import Link, Step
from transformer_conformance.watching.ledger import Ledger


def keeps_its_state(before: Step, after: Step, link: Link) -> bool | None:
    """Whether the last token's state stays as a token is added. None if that does not show."""
    old, new = (step.given.T if link.is_time_first else step.given for step in (before, after))
    if old.shape[1] < 2 or not torch.equal(new[:, :-1], old):
        return None
    ours, theirs = _state(before, link, -1), _state(after, link, -2)
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return None
    if not is_close(ours, theirs, before).all():
        return False
    # The states may be early ones, if the model changes its layout. The head reads the last ones.
    read = before.operand.reshape(-1, before.operand.shape[-1]).float()
    return True if read.shape[1] == ours.shape[1] and (read == ours[0]).all(1).any() else None


def judge_lookahead(ledger: Ledger, step: Step, link: Link, training: Ledger) -> None:
    """In `step`, the state of the last token but one has changed."""
    ids = step.given.clone()
    last = ids[-1] if link.is_time_first else ids[:, -1]
    last.copy_((last + 1) % len(step.entry.table))
    with suppress(CannotRerun):
        other = _state(rerun(step, ids, lambda _, value: value), link, -2)
        own = _state(step, link, -2)
        if own is not None and other is not None and is_close(own, other, step).all():
            ledger.holds("STEP-6")  # It was the length that mattered, as under dynamic NTK scaling.
            return
    message = "while decoding, a token's state depends on the token after it"
    if training.passes["BATCH-2"]:
        message += ", and in training it does not"
        ledger.fails("STEP-6", "decoding-unmasked", message, step.entry.line)
    elif training.seen["training passes"]:
        ledger.skip("the model is not trained under a causal mask", "STEP-6")
    else:
        ledger.differs("STEP-6", "decoding-unmasked", message, step.entry.line)


def _state(step: Step, link: Link, position: int) -> Tensor | None:
    if step.states is None:
        return None
    states = step.states.reshape(*step.given.shape, -1).float()
    return states.select(0 if link.is_time_first else 1, position)
