"""Batches of sentences of similar length, sized by tokens (section 5.1)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from transformer_spec import PAD


def pad(sentences: Sequence[list[int]]) -> Tensor:
    width = max(map(len, sentences))
    return torch.tensor([ids + [PAD] * (width - len(ids)) for ids in sentences])


def group(order: Sequence[int], lengths: Sequence[int], tokens: int) -> list[list[int]]:
    """Cut `order` into runs of at most `tokens`, padding included; a longer sentence goes alone."""
    groups: list[list[int]] = []
    longest = 0
    for index in order:
        longest = max(longest, lengths[index])
        if not groups or longest * (len(groups[-1]) + 1) > tokens:
            groups.append([])
            longest = lengths[index]
        groups[-1].append(index)
    return groups


@dataclass(frozen=True)
class Batch:
    source: Tensor
    target: Tensor
    target_tokens: int


class Corpus:
    """Encoded pairs. One with an empty side, or a side over `longest` ids, is left out whole."""

    def __init__(self, sources: list[list[int]], targets: list[list[int]], longest: int) -> None:
        pairs = [pair for pair in zip(sources, targets, strict=True) if min(map(len, pair)) > 1]
        self.pairs = [pair for pair in pairs if max(map(len, pair)) <= longest]
        self.empty = len(sources) - len(pairs)
        self.too_long = len(pairs) - len(self.pairs)

    def batches(self, tokens: int, rng: np.random.Generator) -> Iterator[Batch]:
        """One pass over the pairs, in random order."""
        sources, targets = np.array([[len(side) for side in pair] for pair in self.pairs]).T
        lengths = np.maximum(sources, targets)
        order = np.lexsort((rng.random(len(lengths)), targets - sources, lengths))
        groups = group(order.tolist(), lengths.tolist(), tokens)
        for place in rng.permutation(len(groups)):
            source, target = zip(*(self.pairs[index] for index in groups[place]), strict=True)
            yield Batch(pad(source), pad(target), sum(map(len, target)))
