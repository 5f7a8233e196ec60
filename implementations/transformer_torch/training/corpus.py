"""Parallel text, tokenised once into files that are mapped into memory."""

import hashlib
import itertools
import json
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from transformer_spec import PAD, InputError
from transformer_torch import storage
from transformer_torch.batching import Array, group, pad
from transformer_torch.pairing import Files
from transformer_torch.text import LONGEST_LINE, normalise, read_pairs
from transformer_torch.vocabulary import LONGEST_PIECE, Vocabulary

_CHUNK_PAIRS = 20_000


def is_overlong(line: str, longest: int) -> bool:
    """Whether it is too long whatever the vocabulary, and so is not worth tokenising."""
    most = LONGEST_PIECE * longest
    return len(line) > LONGEST_LINE or (len(line) > most and len(normalise(line)) > most)


def survey(files: Files, sample_size: int, longest: int) -> tuple[str, list[tuple[str, str]]]:
    """The SHA-256 of the text, however it was saved, and an even sample of its pairs."""
    for path in files:
        if path.is_fifo():
            raise InputError(f"{path} is a pipe; training reads its text twice, so give a file")
    digest, sample, rng = hashlib.sha256(), list[tuple[str, str]](), random.Random(0)
    count = 0
    for pair in read_pairs(*files):
        digest.update(f"{pair[0]}\n{pair[1]}\n".encode())
        if is_overlong(pair[0], longest) or is_overlong(pair[1], longest):
            continue
        count += 1
        if count <= sample_size:
            sample.append(pair)
        elif sample_size and (place := int(rng.random() * count)) < sample_size:
            sample[place] = pair
    if not count:
        raise InputError(f"{files[0]}, {files[1]}: 0 usable pairs; each is over {longest} tokens")
    return digest.hexdigest(), sample


@dataclass(frozen=True)
class Batch:
    source: Array
    target: Array

    @property
    def target_tokens(self) -> int:
        return int((self.target != PAD).sum())

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(self.source[rows], self.target[rows])


class Corpus:
    """Encoded pairs. One with an empty side, or a side over `longest` ids, is left out whole."""

    def __init__(self, folder: Path, longest: int) -> None:
        lengths = np.fromfile(folder / "lengths.int32", np.int32).reshape(-1, 2)
        starts = (lengths.cumsum() - lengths.ravel()).reshape(-1, 2)
        # An overlong line that was not tokenised has no ids, and an empty one has END.
        filled = (lengths != 1).all(1)
        usable = filled & (lengths.min(1) > 0) & (lengths.max(1) <= longest)
        self._ids = np.memmap(folder / "ids.int32", np.int32, "r")
        self._starts, self._lengths = starts[usable], lengths[usable]
        self.empty, self.too_long = int((~filled).sum()), int((filled & ~usable).sum())

    @staticmethod
    def write(
        folder: Path,
        pairs: Iterable[tuple[str, str]],
        vocabulary: Vocabulary,
        longest: int = LONGEST_LINE,
    ) -> None:
        sides, lengths = itertools.chain.from_iterable(pairs), list[bytes]()
        lines = (None if is_overlong(line, longest) else line for line in sides)

        def chunks() -> Iterator[bytes]:
            while chunk := list(itertools.islice(lines, 2 * _CHUNK_PAIRS)):
                found = iter(vocabulary.encode([line for line in chunk if line is not None]))
                encoded = [[] if line is None else next(found) for line in chunk]
                lengths.append(np.fromiter(map(len, encoded), np.int32).tobytes())
                yield np.fromiter(itertools.chain.from_iterable(encoded), np.int32).tobytes()

        folder.mkdir(parents=True, exist_ok=True)
        storage.write(folder / "ids.int32", chunks())
        storage.write(folder / "lengths.int32", lengths)
        storage.write(folder / "sizes.json", [_sizes(folder)])

    @staticmethod
    def is_whole(folder: Path) -> bool:
        record = folder / "sizes.json"
        return record.exists() and record.read_bytes() == _sizes(folder)

    def __len__(self) -> int:
        return len(self._lengths)

    def plan(self, tokens: int, rng: np.random.Generator) -> list[Array]:
        """The pairs of each batch of one pass, in random order."""
        sources, targets = self._lengths.T
        lengths = np.maximum(sources, targets)
        order = np.lexsort((rng.random(len(lengths)), targets - sources, lengths))
        groups = [order[rows] for rows in group(lengths[order], tokens)]
        return [groups[place] for place in rng.permutation(len(groups))]

    def batch(self, pairs: Array) -> Batch:
        starts, lengths = self._starts[pairs].T, self._lengths[pairs].T
        return Batch(*(pad(self._ids, starts[side], lengths[side]) for side in (0, 1)))

    def sample(self, count: int) -> list[tuple[list[int], list[int]]]:
        """The ids of up to `count` pairs, spread evenly."""
        batch = self.batch(np.unique(np.linspace(0, len(self) - 1, count).astype(int)))
        return [
            (source[source != PAD].tolist(), target[target != PAD].tolist())
            for source, target in zip(batch.source, batch.target, strict=True)
        ]

    def worst(self, tokens: int) -> Batch:
        """A full batch of the longest sentences."""
        source, target = self._lengths.max(0)
        rows = max(1, tokens // int(max(source, target)))
        return Batch(np.ones((rows, source), np.int64), np.ones((rows, target), np.int64))


def _sizes(folder: Path) -> bytes:
    return json.dumps({p.name: p.stat().st_size for p in sorted(folder.glob("*.int32"))}).encode()
