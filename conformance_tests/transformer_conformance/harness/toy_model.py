"""A made-up language model for a search to explore."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from transformer_conformance.libraries.base import Library
from transformer_conformance.records.dtypes import FLOAT32, Array
from transformer_spec import END

DECISIVE = 30.0
"""A logit this far above or below the others makes its token certain, or impossible."""


@dataclass(frozen=True)
class ToyModel:
    """Its logits are a hash of the sentence and the prefix. END is certain from `depth` on."""

    seed: int
    words: int
    depth: int | None
    spread: float
    shifted: bool = False
    """Adds a constant to each prefix's logits."""
    after_end: int = 0
    """Changes only what is predicted once END has been generated."""
    jitter: int = 0
    """Disturbs the logits as rounding might."""

    @lru_cache(maxsize=4096)  # noqa: B019 (the models are small values)
    def logits(self, sentence: int, prefix: tuple[int, ...]) -> Array:
        salt = self.after_end if END in prefix else 0
        key = [self.seed, sentence, salt, len(prefix), *prefix]
        noise = np.random.default_rng(key).standard_normal(END + self.words + 2)
        logits = self.spread * noise[1:]
        logits[:END] -= DECISIVE
        if self.depth is None or not self.spread:
            logits[END] = -2 * DECISIVE
        if self.depth is not None and len(prefix) >= self.depth:
            logits[END] = DECISIVE
        if self.jitter:
            logits += 1e-4 * np.random.default_rng([self.jitter, *key]).standard_normal(len(logits))
        return FLOAT32.round(logits + self.shifted * 5 * noise[0])


class NativePredictor:
    """The `Predictor` protocol. The search's sentence i is the model's `sentences[i]`."""

    def __init__(self, model: ToyModel, sentences: Sequence[int], library: Library) -> None:
        self._model, self._sentences, self._library = model, sentences, library
        self.parents: list[list[int]] = []
        """The `parents` argument of each call of `step`."""
        self.vocab_size = END + 1 + model.words
        self._rows: list[tuple[int, tuple[int, ...]]] | None = None

    def logits(self, sentence: int, prefix: Sequence[int], /) -> Any:
        found = self._model.logits(self._sentences[sentence], tuple(map(int, prefix)))
        return self._library.array(found, FLOAT32)

    def decode(self, sentence: int, tokens: Any, /) -> Any:
        number, rows = self._sentences[sentence], self._library.numpy(tokens).astype(int).tolist()
        found = [
            [self._model.logits(number, tuple(row[1:end])) for end in range(1, len(row) + 1)]
            for row in rows
        ]
        return self._library.array(np.array(found), FLOAT32)

    def step(self, parents: Any, tokens: Any, /) -> Any:
        parents, tokens = (self._library.numpy(x).astype(int).tolist() for x in (parents, tokens))
        self.parents.append(parents)
        if self._rows is None:
            self._rows = [(self._sentences[parent], ()) for parent in parents]
        else:
            rows = zip((self._rows[parent] for parent in parents), tokens, strict=True)
            self._rows = [(sentence, (*prefix, token)) for (sentence, prefix), token in rows]
        return self._library.array(
            np.stack([self._model.logits(*row) for row in self._rows]), FLOAT32
        )
