"""Translating text with a trained model."""

from collections.abc import Iterable
from functools import partial
from os import PathLike
from pathlib import Path

import torch

from transformer_spec import InputError
from transformer_spec.config import require_count
from transformer_torch.batching import group, pad
from transformer_torch.hardware import choose_device
from transformer_torch.model import Transformer
from transformer_torch.run_folder import RunFolder
from transformer_torch.search import EXTRA_LENGTH, beam_search
from transformer_torch.vocabulary import Vocabulary

_ALPHA = 0.6
_BATCH_TOKENS = 4096
"""Source tokens times beams in one batch."""


class Translator:
    def __init__(self, model: Transformer, vocabulary: Vocabulary) -> None:
        self.model, self.vocabulary = model.eval(), vocabulary

    @classmethod
    def load(cls, run: str | PathLike[str], device: str | None = None) -> "Translator":
        """Open a run folder, on a GPU if there is one."""
        model, vocabulary = RunFolder(Path(run)).load()
        return cls(model.to(choose_device(device)), vocabulary)

    @torch.inference_mode()
    def translate(self, lines: Iterable[str], *, beam: int = 4) -> list[str]:
        """One translation for each line, in order. An empty line gives an empty one."""
        if isinstance(lines, str):
            raise TypeError("translate takes a list of sentences; for one, pass [sentence]")
        require_count("beam", beam)
        sources = self.vocabulary.encode(list(lines))
        lengths = [len(ids) for ids in sources]
        longest = self.model.config.max_length - EXTRA_LENGTH
        for number, length in enumerate(lengths, 1):
            if length > longest:
                raise InputError(
                    f"line {number} has {length:,} tokens and this model takes at most "
                    f"{longest:,}; split it into sentences"
                )
        order = sorted((i for i, n in enumerate(lengths) if n > 1), key=lengths.__getitem__)
        device = self.model.embedding.table.device
        translations = [""] * len(sources)
        for batch in group(order, lengths, _BATCH_TOKENS // beam):
            cache = self.model.encode(pad([sources[i] for i in batch]).to(device))
            step = partial(self.model.step, cache)
            found = beam_search(step, [lengths[i] for i in batch], beam, _ALPHA, device)
            for index, (ids, _) in zip(batch, found, strict=True):
                translations[index] = self.vocabulary.decode(ids)
        return translations
