"""Which position's logits choose the next token."""

import torch
from torch import Tensor

from transformer_conformance.watching.decoding.steps import Link, Step
from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.recording.tape import Tape

_SPIKE = 40.0


def judge_position(ledger: Ledger, step: Step, link: Link) -> None:
    ids = step.given.T if link.is_time_first else step.given
    wanted = torch.arange(ids.shape[1]) == link.choosers[:, None]
    padding = None if link.is_time_first else step.padding
    has_mask = padding is not None and padding.masked is not None
    if padding and not padding.is_left and (padding.certain & wanted).any():
        real = torch.arange(ids.shape[1]) == (~padding.runs).sum(1, True) - 1
        if _chooses(step, wanted) and (has_mask or len(ids) > 1) and not _chooses(step, real):
            message = "a prompt is padded on the right, and its padding chooses the next token"
            ledger.fails("STEP-3", "padding-chooses", message, step.entry.line)
        return
    chooses = _chooses(step, wanted.T if link.is_time_first else wanted)
    if chooses:
        ledger.holds("STEP-3")
    elif chooses is None:
        ledger.skip("the choice could not be followed back to a position", "STEP-3")
    else:
        message = "the next token is chosen from the logits of a position that is not the last"
        ledger.fails("STEP-3", "wrong-position-chooses", message, step.entry.line)


def _chooses(step: Step, wanted: Tensor) -> bool | None:
    """Whether the `wanted` positions choose. None if that does not show."""
    logits = step.tape.logits
    leading = logits.shape[:-1]
    if wanted.all():
        return None
    if leading.numel() != wanted.numel():
        return _is_given_to_head(step, wanted)
    if leading == wanted.shape[::-1] != wanted.shape:
        wanted = wanted.T
    wanted = wanted.reshape(leading).to(logits.device)
    by_wanted, by_others = (_moves_choice(step.tape, rows) for rows in (wanted, ~wanted))
    return by_wanted if by_wanted != by_others else None


def _moves_choice(tape: Tape, rows: Tensor) -> bool:
    """Whether the choice changes when these rows favour one token or another."""
    choices, width = [], tape.logits.shape[-1]
    for token in (width // 3, width // 2, width - 2):
        logits = tape.logits.clone()
        logits[..., token] += _SPIKE * rows
        choices.append([choice.tolist() for choice in tape.replay(logits)])
    return any(choice != choices[0] for choice in choices)


def _is_given_to_head(step: Step, wanted: Tensor) -> bool | None:
    """The head got one position of each sample. Its input shows which."""
    if step.states is None or step.operand.shape[-1] != step.states.shape[-1]:
        return None
    given, states = (x.reshape(-1, x.shape[-1]).cpu() for x in (step.operand, step.states))
    if len(given) != wanted.sum():
        return None
    is_copy = torch.stack([(states == row).all(-1) for row in given])
    if is_copy[:, wanted.flatten()].any(-1).all():
        return True
    return False if is_copy.any(-1).all() else None
