"""Files that are whole or absent, whenever the process or the machine stops."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from transformer_spec import InputError


def write(path: Path, chunks: Iterable[bytes]) -> None:
    """A reader sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Any = None) -> None:
    """Safetensors, with `notes` as JSON and a checksum of both."""
    on_host = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
    # One entry only: safetensors writes several in an order that changes from run to run.
    metadata = {"tspec": json.dumps([_checksum(on_host, notes), notes])}
    write(path, [safetensors.torch.save(on_host, metadata)])


def load_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing")
    with reading(path), safetensors.safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if "tspec" not in (file.metadata() or {}):
            return tensors, None
        checksum, notes = json.loads(file.metadata()["tspec"])
        if checksum != _checksum(tensors, notes):
            raise ValueError("it is damaged: its checksum differs")
        return tensors, notes


def _checksum(tensors: Mapping[str, Tensor], notes: Any) -> int:
    total = zlib.crc32(json.dumps([sorted(tensors), notes]).encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, total)
    return total


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InputError(f"{file} is not from a run of tspec train: it has no {error}") from error
    except (ValueError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot use {file}: {' '.join(str(error).split())[:300]}") from error
