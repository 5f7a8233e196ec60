"""Every load and store of one interpreted launch, held against the arrays that it was given."""

import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from transformer_conformance.libraries.launches import OutOfBounds
from transformer_conformance.records.dtypes import Array

_NOBODY = -1


@dataclass
class _Buffer:
    name: str
    start: int
    end: int


class Memory:
    def __init__(self, arguments: Mapping[str, Any], filename: str) -> None:
        """`filename` is the kernel's, for the line of an access."""
        self._filename = filename
        self._buffers = [
            _Buffer(name, storage.data_ptr(), storage.data_ptr() + storage.nbytes())
            for name, value in arguments.items()
            for storage in _storages(value)
        ]
        self._writers: dict[int, Array] = {}

    def require_inside(self, addresses: Array, size: int, verb: str) -> None:
        """`size` is that of an element, in bytes."""
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max()) + size
        if any(b.start <= low and high <= b.end for b in self._buffers):
            return
        inside = [(b.start <= addresses) & (addresses + size <= b.end) for b in self._buffers]
        if not (stray := addresses[~np.any(inside, axis=0)]).size:
            return
        buffer = self._nearest(low)
        side = "before the start" if stray.min() < buffer.start else "past the end"
        raise OutOfBounds(f"{verb} {side} of an array", f"{buffer.name}, {self._line()}")

    def conflict(self, addresses: Array, changed: Array, program: int) -> str:
        """Notes a plain store. Says where it `changed` what another program had stored, if so."""
        if not addresses.size:
            return ""
        buffer = self._nearest(int(addresses.min()))
        if addresses.max() >= buffer.end:
            return ""
        if buffer.start not in self._writers:
            self._writers[buffer.start] = np.full(buffer.end - buffer.start, _NOBODY, np.int32)
        writers, places = self._writers[buffer.start], addresses - np.uint64(buffer.start)
        clashes = changed & (writers[places] != _NOBODY) & (writers[places] != program)
        writers[places] = program
        return f"{buffer.name}, {self._line()}" if clashes.any() else ""

    def _nearest(self, address: int) -> _Buffer:
        return min(self._buffers, key=lambda b: max(b.start - address, address + 1 - b.end))

    def _line(self) -> str:
        own = [frame for frame in traceback.extract_stack() if frame.filename == self._filename]
        return f"in {Path(self._filename).name}, line {own[-1].lineno}" if own else "in a kernel"


def _storages(value: Any) -> Iterator[torch.UntypedStorage]:
    """Of a tensor, a tuple of them, or a descriptor of one."""
    if isinstance(value, torch.Tensor):
        yield value.untyped_storage()
    elif isinstance(value, tuple):
        for item in value:
            yield from _storages(item)
    elif isinstance(base := getattr(value, "base", None), torch.Tensor):
        yield base.untyped_storage()
