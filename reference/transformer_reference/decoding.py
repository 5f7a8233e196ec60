"""Section 6.1: search, one sentence at a time, and checkpoint averaging."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from transformer_reference.training import log_softmax
from transformer_reference.weights import Array, Weights
from transformer_spec import END

Predict = Callable[[tuple[int, ...]], Array]
"""The tokens generated so far, without START, to the logits of the next."""


class Hypothesis(NamedTuple):
    tokens: tuple[int, ...]
    log_p: float

    @property
    def ended(self) -> bool:
        return self.tokens[-1:] == (END,)


Beam = list[Hypothesis]


def length_limit(source_length: int) -> int:
    return source_length + 50


def length_penalty(length: int, alpha: float) -> float:
    """The paper cites Wu et al. (2016) for this. The length counts END."""
    return float(((5 + length) / 6) ** alpha)


def score(hypothesis: Hypothesis, alpha: float) -> float:
    return hypothesis.log_p / length_penalty(len(hypothesis.tokens), alpha)


def greedy_search(predict: Predict, source_length: int) -> Hypothesis:
    best = Hypothesis((), 0.0)
    while not best.ended and len(best.tokens) < length_limit(source_length):
        (best,) = best_extensions(predict, [best], 1)
    return best


def best_extensions(predict: Predict, live: Beam, count: int) -> Beam:
    """The likeliest possible ones, best first. Ties go to the better parent, then the lower id."""
    log_p = np.stack([h.log_p + log_softmax(predict(h.tokens)) for h in live])
    order = np.argsort(-log_p, axis=None, kind="stable")[:count]
    places = (divmod(int(index), log_p.shape[1]) for index in order)
    extended = (Hypothesis((*live[i].tokens, token), float(log_p[i, token])) for i, token in places)
    return [h for h in extended if h.log_p > -np.inf]


def beam_step(predict: Predict, live: Beam, finished: Beam, beam: int) -> tuple[Beam, Beam]:
    """At most k of the top 2k candidates can end, which leaves k to live on."""
    candidates = best_extensions(predict, live, 2 * beam)
    ended = [h for h in candidates if h.ended]
    return [h for h in candidates if not h.ended][:beam], finished + ended


def beam_states(predict: Predict, limit: int, beam: int) -> Iterator[tuple[Beam, Beam]]:
    """The live and the finished hypotheses after each step."""
    live, finished = [Hypothesis((), 0.0)], Beam()
    while live and len(live[0].tokens) < limit:
        live, finished = beam_step(predict, live, finished, beam)
        yield live, finished


def winner(hypotheses: Beam, alpha: float) -> Hypothesis:
    """A tie goes to the one that finished first."""
    return max(hypotheses, key=lambda h: score(h, alpha))


def is_settled(live: Beam, finished: Beam, limit: int, alpha: float) -> bool:
    """No live hypothesis can win: its log-probability only falls, and the penalty has a ceiling."""
    bound = live[0].log_p / length_penalty(limit, alpha) if live else -np.inf
    return bool(finished) and score(winner(finished, alpha), alpha) >= bound


def beam_search(
    predict: Predict, source_length: int, beam: int = 4, alpha: float = 0.6
) -> Hypothesis:
    """The best finished hypothesis or, if none finishes within the limit, the best live one."""
    limit = length_limit(source_length)
    for live, finished in beam_states(predict, limit, beam):
        if is_settled(live, finished, limit, alpha):
            break
    return winner(finished or live, alpha)


def checkpoint_average(checkpoints: Sequence[Weights]) -> Weights:
    first, *rest = checkpoints
    return {name: sum((c[name] for c in rest), first[name]) / len(checkpoints) for name in first}
