"""What a script does with its logits, kept as a program that can run on other logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

Function = Callable[..., Any]
DRAWS = {torch.multinomial, Tensor.multinomial}
NOISES = {Tensor.exponential_, Tensor.uniform_, torch.rand_like}
_TO_PYTHON = {Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__int__, Tensor.__index__}
_LONGEST = 400


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor that an earlier operation gave."""

    number: int


@contextmanager
def own_randomness(device: torch.device) -> Iterator[None]:
    """The same random numbers each time, and the script's own go on undisturbed."""
    devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(0)
        for gpu in devices:
            torch.cuda.default_generators[gpu.index].manual_seed(0)
        yield


class Tape:
    def __init__(self, logits: Tensor) -> None:
        self.logits = logits.detach().clone()
        self.operations: list[tuple[Function, Any, list[int]]] = []
        """Each function, with its arguments and the slots of its results."""
        self.is_whole = True
        """Whether the logits alone decide: no other logits, and no value read into Python."""
        self._slots = WeakIdKeyDictionary({logits: 0})
        self._count, self._choices = 1, list[int]()

    @property
    def draws(self) -> bool:
        return any(function in DRAWS or function in NOISES for function, _, _ in self.operations)

    @property
    def has_choices(self) -> bool:
        return bool(self._choices)

    def run(self, function: Function, args: Any, kwargs: Any) -> Any:
        """Calls the function for the script, and writes it down."""
        if function in _TO_PYTHON:
            self.mark_choice(args[0])
            self.is_whole &= self.draws
        if len(self.operations) >= _LONGEST or function in _TO_PYTHON:
            return function(*args, **kwargs)
        arguments = tree_map(self._written, (args, kwargs))
        result = function(*args, **kwargs)
        if tensors := _results(function, args, result):
            slots = list(range(self._count, self._count + len(tensors)))
            self._count += len(tensors)
            for tensor, slot in zip(tensors, slots, strict=True):
                self._slots[tensor] = slot
            self.operations.append((function, arguments, slots))
        return result

    def mark_choice(self, tensor: Tensor) -> None:
        """Integers that go to Python or into the next pass are what the script chose."""
        if tensor in self._slots and not tensor.is_floating_point():
            self._choices.append(self._slots[tensor])

    def replay(
        self, logits: Tensor, instead: Callable[..., Any] = lambda f, *a, **k: f(*a, **k)
    ) -> list[Tensor]:
        """The choices that `logits` lead to. `instead` is given each function and its arguments."""
        values = {0: logits.to(self.logits, copy=True)}

        def read(leaf: Any) -> Any:
            if isinstance(leaf, _Slot):
                return values[leaf.number]
            return leaf.clone() if isinstance(leaf, Tensor) else leaf

        with own_randomness(logits.device), torch.no_grad():
            for function, arguments, slots in self.operations:
                args, kwargs = tree_map(read, arguments)
                result = instead(function, *args, **kwargs)
                values |= zip(slots, _results(function, args, result), strict=False)
        return [values[slot] for slot in self._choices]

    def _written(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Generator):
            return None  # A replay must not advance it.
        if not isinstance(leaf, Tensor):
            return leaf
        return _Slot(self._slots[leaf]) if leaf in self._slots else leaf.detach().clone()


def _results(function: Function, args: Any, result: Any) -> list[Tensor]:
    written = args[0] if function is Tensor.__setitem__ else result
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Tensor)]
