"""Translating text with a trained model."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from transformer_spec import InputError
from transformer_spec.config import require_count
from transformer_torch.architectures import Model
from transformer_torch.batching import Array, group, pad
from transformer_torch.decoding.cache import Cache
from transformer_torch.decoding.carried import CarriedState
from transformer_torch.decoding.eager import EagerCache
from transformer_torch.decoding.recurrent_runtime import RuntimeState, StepRuntime
from transformer_torch.decoding.runtime import Runtime, RuntimeCache
from transformer_torch.decoding.search import EXTRA_LENGTH, Hypothesis, Search, beam_search
from transformer_torch.hardware import choose_device
from transformer_torch.model import Transformer
from transformer_torch.passages import Passages, Translation, notices
from transformer_torch.run_folder import RunFolder
from transformer_torch.text import LONGEST_LINE, too_long
from transformer_torch.training_lines import TrainingLines
from transformer_torch.vocabulary import Vocabulary

_WINDOW_LINES = 4096
_BATCH_ROWS = {"cpu": 128, "cuda": 2048}
"""Sentences times beams in a batch, by default."""
_ROW_TOKENS = 128
"""A batch of longer sentences is made smaller, so that its cache is no larger."""

_Engine = Callable[[Array, int, int], Cache | CarriedState | RuntimeState]


def _to_standard_error(message: str) -> None:
    print(message, file=sys.stderr)


class Translator:
    def __init__(
        self,
        model: Model,
        vocabulary: Vocabulary,
        longest: int,
        *,
        usual: TrainingLines | None = None,
        int8: bool = False,
    ) -> None:
        self.model, self.vocabulary, self._int8 = model.eval(), vocabulary, int8
        config, self._device = model.config, model.embedding.table.device.type
        # A piece's translation needs positions too, and must hold a token beside END.
        room = max(config.max_length - EXTRA_LENGTH, config.max_length // 2)
        usual = usual or TrainingLines()
        self.passages = Passages(vocabulary, usual, max(2, min(longest, room)))
        traceable = config.d_k == config.d_v and config.window == "global"
        self._traced = self._device == "cpu" and traceable
        self._engines: dict[int, _Engine] = {}
        if int8 and not self._traced:
            raise InputError("int8 needs the CPU, and a model with d_k = d_v and no local window")

    @classmethod
    def load(
        cls, run: str | PathLike[str], device: str | None = None, *, int8: bool = False
    ) -> "Translator":
        """Open a run folder, on a GPU if there is one. `int8` quantises it, for the CPU."""
        folder, place = RunFolder(Path(run)), choose_device(device or ("cpu" if int8 else None))
        model, vocabulary = folder.load()
        settings = folder.settings()
        usual = folder.training_lines(settings, vocabulary)
        return cls(model.to(place), vocabulary, settings.longest, usual=usual, int8=int8)

    def translate(self, lines: Iterable[str], **options: Any) -> list[str]:
        """One translation for each line, in order. It takes the options of `n_best`."""
        return [best.text for (best,) in self.n_best(lines, 1, **options)]

    def n_best(
        self,
        lines: Iterable[str],
        n: int,
        *,
        beam: int = 4,
        alpha: float = 0.6,
        stop_early: bool | None = None,
        batch_size: int | None = None,
        split: bool = True,
        first_line: int = 1,
        say: Callable[[str], None] = _to_standard_error,
    ) -> Iterator[list[Translation]]:
        """Up to `n` translations of each line, the best first. It reads a few thousand ahead.

        `say` is told of the lines that the model cannot read as they are.
        """
        if isinstance(lines, str):
            raise TypeError("translate takes a list of sentences; for one, pass [sentence]")
        early = self._int8 if stop_early is None else stop_early
        search = Search(beam=beam, alpha=alpha, n_best=n, stop_early=early)
        size = max(1, _BATCH_ROWS[self._device] // beam) if batch_size is None else batch_size
        require_count("batch_size", size)
        return self._windows(iter(lines), first_line, search, size, split, say)

    def _windows(
        self,
        lines: Iterator[str],
        number: int,
        search: Search,
        size: int,
        split: bool,
        say: Callable[[str], None],
    ) -> Iterator[list[Translation]]:
        while window := list(itertools.islice(lines, _WINDOW_LINES)):
            for place, line in enumerate(window, number):
                if len(line) > LONGEST_LINE:
                    raise too_long(place)
            lines_passages = self.passages.of(window, split=split)
            for notice in notices(lines_passages, number):
                say(notice)
            pieces = [ids for line in lines_passages for each in line for ids in each.pieces]
            found = iter(self.search(pieces, search, size))
            for line_passages in lines_passages:
                yield self.passages.translations(line_passages, found, search.n_best)
            number += len(window)

    def search(self, sources: list[list[int]], search: Search, size: int) -> list[list[Hypothesis]]:
        """Sentences of like length share a batch, and each core takes whole batches."""
        ids = np.fromiter(itertools.chain.from_iterable(sources), np.int64)
        lengths = np.array([len(source) for source in sources], np.int64)
        starts, order = lengths.cumsum() - lengths, lengths.argsort(kind="stable")
        limits = np.minimum(lengths + EXTRA_LENGTH, self.model.config.max_length)
        groups = group(limits[order], size * _ROW_TOKENS, size)
        batches = [order[rows][::-1] for rows in groups][::-1]
        cores = torch.get_num_threads()
        workers = cores if self._traced and len(batches) >= cores else 1
        start = self._engine(cores // workers)

        def run(batch: Array) -> list[list[Hypothesis]]:
            source, limit = pad(ids, starts[batch], lengths[batch]), limits[batch].tolist()
            cache = start(source, max(limit), search.candidates)
            return beam_search(cache.step, limit, search)

        results: list[list[Hypothesis]] = [[] for _ in sources]
        with ThreadPoolExecutor(workers) as pool:
            for batch, found in zip(
                batches, (pool.map if workers > 1 else map)(run, batches), strict=True
            ):
                for index, hypotheses in zip(batch, found, strict=True):
                    results[index] = hypotheses
        return results

    def _engine(self, threads: int) -> _Engine:
        if threads not in self._engines:
            self._engines[threads] = engine(self.model, self._traced, self._int8, threads)
        return self._engines[threads]


def engine(model: Model, traced: bool, int8: bool, threads: int) -> _Engine:
    """It takes a batch's source, its most steps and the candidates of each, and gives its state."""
    if isinstance(model, Transformer):
        if traced:
            return partial(RuntimeCache, Runtime(model, int8=int8, threads=threads))
        return partial(EagerCache, model)
    if traced:
        return partial(RuntimeState, StepRuntime(model, int8=int8, threads=threads))
    return partial(CarriedState, model)
