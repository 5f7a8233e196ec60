"""A script's own sampler, run on other logits with its randomness taken out.

It draws with `torch.multinomial`, or by a race: the largest of w / e, or of log w − log e, where e
is exponential noise. The second is the Gumbel trick. Both give a token with odds w.
"""

import math
from typing import Any

import torch
from torch import Tensor

from transformer_conformance.watching.recording.tape import DRAWS, NOISES, Function, Tape

_ARGMAX = (torch.argmax, Tensor.argmax)


class NotADraw(Exception):
    """The message says why, for the report."""


def require_one_draw(tape: Tape) -> None:
    draws = [(f, arguments) for f, arguments, _ in tape.operations if f in DRAWS or f in NOISES]
    function, (args, kwargs) = draws[0]
    count = args[1] if function in DRAWS and len(args) > 1 else kwargs.get("num_samples", 1)
    if len(draws) > 1 or count != 1 or not (tape.is_whole and tape.has_choices):
        raise NotADraw("the draw depends on more than one pass's logits")


def forced_draw(tape: Tape, logits: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The weights of the last row's draw, and the choices if the heaviest token is drawn."""
    scores, choices = _replay(tape, logits, 1)
    if any(function in DRAWS for function, _, _ in tape.operations):
        return scores, choices
    best, at_double = scores.max(), _replay(tape, logits, 2)[0].max()
    slack = 1e-3 if logits.element_size() >= 4 else 0.2
    if abs(at_double / best - 0.5) < slack / 2 and scores.min() >= 0:
        return scores, choices
    if abs(best - at_double - math.log(2)) < slack:
        return scores.softmax(-1), choices
    raise NotADraw("the noise on the logits is of no kind that the spec has")


def _replay(tape: Tape, logits: Tensor, noise: float) -> tuple[Tensor, list[Tensor]]:
    """Every exponential number is `noise`, and every uniform one is exp(−noise)."""
    rows: list[Tensor] = []

    def forced(function: Function, *args: Any, **kwargs: Any) -> Any:
        given: Any = args[0] if args else kwargs.get("input")
        if function in DRAWS:
            rows.append(given)
            return given.argmax(-1, keepdim=True)
        result = function(*args, **kwargs)
        if function in NOISES:
            result.fill_(noise if function is Tensor.exponential_ else math.exp(-noise))
        elif function in _ARGMAX and given.is_floating_point():
            rows.append(given)
        return result

    choices = tape.replay(logits, forced)
    if not rows:
        raise NotADraw("the noise on the logits is of no kind that the spec has")
    return rows[-1].reshape(-1, rows[-1].shape[-1])[-1].double().cpu(), choices
