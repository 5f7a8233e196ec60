"""What can be passed to a model, and in which order each of its arguments tries those."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from transformer_conformance.binding import hints
from transformer_conformance.binding.hints import Fixed
from transformer_conformance.binding.layouts import BATCH_FIRST, Layout
from transformer_conformance.binding.mask_forms import BLANKS, MaskForm

_FIRST_WORD, _WORDS = 4, 60
_MOST_WIDTHS = 6
_HIDDEN = {"padding": slice(-2, None), "gap": slice(1, 3)}


@dataclass(frozen=True)
class Sequence:
    """One input that the model reads."""

    kind: str
    """ids, vectors, channels (before the length) or an image."""
    length: int
    width: int = 0
    """For ids, the size of the vocabulary."""


@dataclass(frozen=True)
class Counting:
    """Integers that go with the positions of a sequence: 0, 1, 2 and so on, or all 0."""

    of: str
    step: int
    is_batched: bool = True


@dataclass(frozen=True)
class Mask:
    form: MaskForm
    hides: str
    """The argument whose positions are the keys."""
    rows: str
    purpose: str = "open"
    """open, causal, padding, or gap: padding inside, where a causal mask does not hide it."""

    def allowed(self, queries: int, keys: int) -> np.ndarray[Any, Any]:
        if self.purpose == "causal":
            return np.tri(queries, keys, dtype=bool)
        allowed = np.ones((queries, keys), bool)
        allowed[:, _HIDDEN.get(self.purpose, slice(0))] = False
        return allowed


Argument = Sequence | Counting | Mask | Fixed


@dataclass(frozen=True)
class Arguments:
    """One call. An argument that is not here keeps its default."""

    given: Mapping[str, Argument]
    batch: int
    heads: int
    layout: Layout = BATCH_FIRST

    @property
    def sequences(self) -> dict[str, Sequence]:
        return {name: x for name, x in self.given.items() if isinstance(x, Sequence)}

    def but(self, name: str, argument: Argument) -> Self:
        return replace(self, given={**self.given, name: argument})

    def length(self, name: str) -> int:
        """Where an argument has turned out to be no sequence, the first stands for it."""
        return self.sequences.get(name, next(iter(self.sequences.values()))).length

    def values(self, like: torch.Tensor) -> dict[str, Any]:
        """On the device of `like`, and real numbers in its dtype."""
        rng, found = np.random.default_rng(0), {}
        for name, argument in self.given.items():
            if isinstance(argument, Fixed):
                found[name] = argument.value
            else:
                x = torch.from_numpy(self._array(argument, rng).copy())
                found[name] = x.to(like.device, like.dtype if x.is_floating_point() else None)
        return found

    def _array(self, argument: Argument, rng: np.random.Generator) -> np.ndarray[Any, Any]:
        x: np.ndarray[Any, Any]
        match argument:
            case Mask(form, hides, rows):
                allowed = argument.allowed(self.length(rows), self.length(hides))
                return form.encode(np.tile(allowed, (self.batch, 1, 1)), self.heads)
            case Counting(of, step, False):
                return np.arange(self.length(of)) * step
            case Counting(of, step):
                x = np.tile(np.arange(self.length(of)) * step, (self.batch, 1))
            case Sequence("ids", length, words):
                x = rng.integers(_FIRST_WORD * (words > 8), words, (self.batch, length))
            case Sequence(kind, length, width):
                shapes = {"vectors": (length, width), "channels": (width, length)}
                x = rng.standard_normal((self.batch, *shapes.get(kind, (width, length, length))))
        return x[0] if self.layout.unbatched else x.swapaxes(*self.layout.swap or (0, 0))

    def __str__(self) -> str:
        values, parts = self.values(torch.zeros(0)), []
        for name, argument in self.given.items():
            shape = tuple(getattr(values[name], "shape", ()))
            match argument:
                case Mask(form, hides, _, purpose):
                    whose = f"the padding of {hides}" if purpose in _HIDDEN else purpose
                    parts.append(f"{name}: {whose}, {form}")
                case Sequence(kind):
                    parts.append(f"{name}: {kind} {shape}")
                case Counting(_, step):
                    parts.append(f"{name}: {'positions' if step else 'zeros'} {shape}")
                case Fixed(value):
                    parts.append(f"{name}={value!r}")
        return "; ".join([*parts, self.layout.name])


def sequences_for(model: nn.Module, length: int, sizes: list[int]) -> Iterator[Sequence]:
    """Whatever fits one of its parameters. `sizes` are the numbers that it was built with."""
    parts, ready = list(model.modules()), [x for x in model.parameters() if not _is_lazy(x)]
    tables = [part.num_embeddings for part in parts if isinstance(part, nn.Embedding)]
    words = min((rows for rows in tables if rows > 8), default=max(tables, default=_WORDS))
    yield Sequence("ids", length, min(words, _WORDS))
    yield Sequence("ids", length, min([n for n in (*tables, *sizes) if n > 1], default=2))
    convolutions = [part for part in parts if isinstance(part, nn.Conv1d | nn.Conv2d)]
    widths = [x.shape[axis] for x in ready if x.ndim == 2 for axis in (1, 0)]
    widths = [*dict.fromkeys(widths)][:_MOST_WIDTHS]
    yield from (Sequence("vectors", length, width) for width in dict.fromkeys(widths + sizes))
    fixed = [*dict.fromkeys(n for n in sizes if 8 <= n <= 384)]
    channels = [part.in_channels for part in convolutions[:1]]
    if any(isinstance(part, nn.Conv1d) for part in convolutions):
        lengths = [length, *(n * stride for n in fixed for stride in (1, 2))]
        yield from (Sequence("channels", n, channels[0]) for n in lengths)
    colours = [n for n in channels if 0 < n <= 16]
    for side in dict.fromkeys([*fixed, 32, 28, 224]):
        yield from (Sequence("image", side, n) for n in dict.fromkeys([*colours, 3, 1]))
    yield from (Sequence("vectors", n, width) for n in fixed for width in widths[:2])


def candidates(
    parameter: Parameter, own: list[Sequence], first: str, nearest: str
) -> list[Argument]:
    """For an argument after the `first`. If it is a mask, it is likeliest for the `nearest`."""
    name = parameter.name
    if hints.is_flag(parameter) or hints.matches(f"{hints.TRAINING}|{hints.NEED_WEIGHTS}", name):
        return [Fixed(hints.matches(hints.CAUSAL, name))]
    if parameter.annotation in (int, "int"):
        return [Fixed(0)]
    hidden = dict.fromkeys((nearest, first))
    blanks = [Mask(form, sequence, sequence) for sequence in hidden for form in BLANKS]
    if hints.matches(hints.MASK, name):
        return [Fixed(None), *blanks]
    counts = [Counting(first, 1, False), Counting(first, 1), Counting(first, 0)]
    if hints.matches(hints.SEGMENTS, name):
        return [counts[-1]]
    if hints.matches(hints.POSITIONS, name):
        return [*counts, Fixed(0), Fixed(None)]
    if is_named_a_sequence(name):
        return [*own, Fixed(None)]
    return [Fixed(None), *blanks, *own, *counts, Fixed(0)]


def is_named_a_sequence(name: str) -> bool:
    spoken = hints.matches(f"{hints.SOURCE}|{hints.TARGET}|.*(tokens|ids)", name)
    return (spoken or bool(hints.projection_role(name))) and not hints.matches(hints.MASK, name)


def _is_lazy(parameter: torch.Tensor) -> bool:
    return bool(nn.parameter.is_lazy(parameter))
