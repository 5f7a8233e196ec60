"""Batched beam search (section 6.1)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from transformer_spec import END, START, InputError
from transformer_spec.config import require_count
from transformer_torch.batching import Array

Step = Callable[[Array, Array, Array], tuple[Array, Array]]
"""(kept, parents, tokens) -> the log-probabilities and ids of each hypothesis' likeliest tokens.

Hypothesis (i, j) is hypothesis (kept[i], parents[i, j]) of the last call, extended by tokens[i, j].
Each gets `Search.candidates` tokens, the likeliest first and the lower id first among equals.
"""

EXTRA_LENGTH = 50
WIDEST_BEAM = 256


class Hypothesis(NamedTuple):
    tokens: list[int]
    """Without START or END."""
    score: float


@dataclass(frozen=True, kw_only=True)
class Search:
    beam: int = 4
    """With 1, the search is greedy."""
    alpha: float = 0.6
    n_best: int = 1
    stop_early: bool = False
    """Stop once no live hypothesis could win by ending now, although a longer one still might."""

    def __post_init__(self) -> None:
        require_count("beam", self.beam)
        require_count("n_best", self.n_best)
        if self.beam > WIDEST_BEAM:
            raise InputError(f"beam must be at most {WIDEST_BEAM}, got {self.beam}")
        if self.n_best > self.beam:
            raise InputError(f"the {self.n_best} best need as wide a beam, got {self.beam}")
        if not 0 <= self.alpha <= 10:
            raise InputError(f"alpha must be from 0 to 10, got {self.alpha}")

    @property
    def candidates(self) -> int:
        return 2 * self.beam if self.beam > 1 else 1


def beam_search(step: Step, limits: Sequence[int], search: Search) -> list[list[Hypothesis]]:
    """Each sentence's best hypotheses of at most its limit in tokens, the best first.

    A sentence leaves the batch once no live hypothesis can enter its list.
    """
    beam, alpha, n_best = search.beam, search.alpha, search.n_best
    results: list[list[Hypothesis]] = [[] for _ in limits]
    sentences = kept = np.arange(len(limits))
    limit = np.array(limits)
    to_beat = np.full(len(limits), -np.inf)
    totals: Array = np.zeros((len(limits), 1))
    parents = np.zeros((len(limits), 1), np.int64)
    prefixes = np.full((len(limits), 1, 1), START)
    while len(sentences):
        length, rows = prefixes.shape[2], np.arange(len(sentences))[:, None]
        log_p, ids = step(kept, parents, prefixes[:, :, -1])
        totals = (totals[:, :, None] + log_p).reshape(len(rows), -1)
        chosen = (-totals).argsort(kind="stable")[:, : search.candidates]
        totals, parents = totals[rows, chosen], chosen // ids.shape[2]
        tokens = ids.reshape(len(rows), -1)[rows, chosen]

        ended = tokens == END
        scores = totals / _penalty(length, alpha)
        for row, place in zip(*(ended & (scores > to_beat[:, None])).nonzero(), strict=True):
            found = results[sentences[row]]
            finished = prefixes[row, parents[row, place], 1:].tolist()
            found.append(Hypothesis(finished, float(scores[row, place])))
            found[:] = sorted(found, key=lambda hypothesis: -hypothesis.score)[:n_best]
            to_beat[row] = found[-1].score if len(found) == n_best else -np.inf

        totals[ended] = -np.inf
        live = rows, ended.argsort(kind="stable")[:, :beam]
        totals, parents = totals[live], parents[live]
        prefixes = np.concatenate([prefixes[rows, parents], tokens[live][:, :, None]], 2)

        hope = totals[:, 0] / _penalty(length + 1 if search.stop_early else limit, alpha)
        done = (limit <= length) | (hope <= to_beat)
        kept = _close_ranks(done)
        if len(kept) < len(done):
            for row in done.nonzero()[0]:
                if not results[sentences[row]]:
                    cut = zip(prefixes[row, :n_best, 1:], totals[row, :n_best], strict=True)
                    results[sentences[row]] = [
                        Hypothesis(ids.tolist(), float(total / _penalty(length, alpha)))
                        for ids, total in cut
                    ]
            state = sentences, limit, to_beat, totals, parents, prefixes
            sentences, limit, to_beat, totals, parents, prefixes = (x[kept] for x in state)
    return results


def _penalty(length: int | Array, alpha: float) -> Any:
    return ((5 + length) / 6) ** alpha


def _close_ranks(done: Array) -> Array:
    """The rows that go on. The last ones fill the gaps, so that the others stay where they are."""
    going = (~done).nonzero()[0]
    kept = np.arange(len(going))
    kept[done[: len(going)]] = going[going >= len(going)]
    return kept
