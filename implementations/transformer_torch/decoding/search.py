"""Batched beam search (section 6.1)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_spec import END, START

Step = Callable[[Tensor, Tensor], Tensor]
"""(parents, tokens) -> logits: extend row `parents[i]` of the last call by `tokens[i]`."""

EXTRA_LENGTH = 50


def beam_search(
    step: Step,
    source_lengths: Sequence[int],
    beam: int,
    alpha: float,
    device: torch.device,
) -> list[tuple[list[int], float]]:
    """Each sentence's best tokens, without START or END, and their penalised score.

    A sentence leaves the batch once no live hypothesis can beat its best finished one.
    A beam of 1 is greedy search.
    """
    results: dict[int, tuple[list[int], float]] = {}
    sentences = parents = torch.arange(len(source_lengths), device=device)
    limits = torch.tensor(source_lengths, device=device) + EXTRA_LENGTH
    best = torch.full(sentences.shape, -math.inf, device=device)
    totals = torch.zeros(len(sentences), 1, device=device)
    prefixes = torch.full((len(sentences), 1, 1), START, device=device)
    while len(sentences):
        length, width = prefixes.shape[2], prefixes.shape[1]
        log_p = step(parents, prefixes[:, :, -1].flatten()).log_softmax(-1, dtype=torch.float32)
        vocabulary = log_p.shape[1]
        candidates = (totals.view(-1, 1) + log_p).view(len(sentences), -1)
        totals, chosen = _top(candidates, 2 * beam if beam > 1 else 1)
        origins, tokens = chosen // vocabulary, chosen % vocabulary

        ended = tokens == END
        score, place = torch.where(ended, totals, -math.inf).max(1)
        score = score / _penalty(length, alpha)
        for row in (score > best).nonzero()[:, 0].tolist():
            finished = prefixes[row, origins[row, place[row]], 1:]
            results[int(sentences[row])] = finished.tolist(), float(score[row])
        best = torch.maximum(best, score)

        totals, live = _top(totals.masked_fill(ended, -math.inf), beam)
        origins, tokens = origins.gather(1, live), tokens.gather(1, live)
        rows = torch.arange(len(sentences), device=device)[:, None]
        prefixes = torch.cat([prefixes[rows, origins], tokens[:, :, None]], 2)

        done = (limits <= length) | (totals[:, 0] / _penalty(limits, alpha) <= best)
        for row in (done & best.isinf()).nonzero()[:, 0].tolist():
            unfinished = float(totals[row, 0]) / _penalty(length, alpha)
            results[int(sentences[row])] = prefixes[row, 0, 1:].tolist(), unfinished
        going = (~done).nonzero()[:, 0]
        parents = (rows * width + origins)[going].flatten()
        sentences, limits, best = sentences[going], limits[going], best[going]
        totals, prefixes = totals[going], prefixes[going]
    return [results[sentence] for sentence in range(len(source_lengths))]


def _penalty(length: int | Tensor, alpha: float) -> Any:
    return ((5 + length) / 6) ** alpha


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest of each row, the lower index first among equals."""
    values, indices = scores.topk(min(count + 1, scores.shape[1]))
    # `topk` orders ties arbitrarily. They are rare, so only those rows pay for a stable sort.
    tied = ((values[:, 1:] == values[:, :-1]) & values[:, 1:].isfinite()).any(1)
    if tied.any():
        order = scores[tied].argsort(dim=1, descending=True, stable=True)
        indices[tied] = order[:, : indices.shape[1]]
    return values[:, :count], indices[:, :count]
