"""NumPy code. A module is any nest of objects, dictionaries and lists that holds arrays."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from transformer_conformance.libraries.base import Pullback
from transformer_conformance.records.dtypes import Array, DType
from transformer_spec import InputError

Slot = tuple[str, Any, Any]
"""A dotted name, the dictionary or list that holds the value, and its key there."""


class NumPyLibrary:
    name = "numpy"
    namespace: Any = np
    device = "cpu"
    dtypes: tuple[str, ...] = ("float64", "float32")
    differentiable = False
    runs_kernels = False
    compiles = False

    def __init__(self, device: str | None) -> None:
        if device not in (None, "cpu"):
            raise InputError(f"NumPy code runs on the cpu, not on {device!r}")

    def array(self, values: Array, dtype: DType, *, strided: bool = False) -> Any:
        native = values.astype(dtype.numpy if values.dtype.kind == "f" else values.dtype)
        return np.stack([native, native], -1)[..., 0] if strided else native

    def numpy(self, native: Any) -> Array:
        if not isinstance(native, np.ndarray | np.generic | float | int):
            raise TypeError(type(native).__name__)
        return np.array(native, dtype=np.float64)

    def dtype_name(self, native: Any) -> str:
        return np.asarray(native).dtype.name

    def parameters(self, module: Any) -> dict[str, Any]:
        return {name: holder[key] for name, holder, key in self.slots(module)}

    def is_trainable(self, parameter: Any) -> bool:
        return False

    def freeze(self, parameter: Any) -> None:
        pass

    def load(self, module: Any, values: Mapping[str, Array], dtype: DType) -> None:
        slots = [(name, holder, key, holder[key]) for name, holder, key in self.slots(module)]
        # By identity, so that slots which hold one array, as tied weights do, go on holding one.
        new = {id(old): old for *_, old in slots}
        new |= {id(old): values[name] for name, *_, old in slots if name in values}
        cast = {identity: self.array(array, dtype) for identity, array in new.items()}
        for _, holder, key, old in slots:
            holder[key] = cast[id(old)]

    def has_modes(self, module: Any) -> bool:
        return any(key == "training" for _, _, key in walk(module))

    @contextmanager
    def mode(self, module: Any, *, training: bool, gradients: bool) -> Iterator[None]:
        for _, holder, key in walk(module):
            if key == "training":
                holder[key] = training
        yield

    def differentiate(
        self, module: Any, inputs: Mapping[str, Any], call: Callable[[Mapping[str, Any]], Any]
    ) -> tuple[Any, Pullback]:
        raise NotImplementedError

    def adopt(self, module: Any) -> Any:
        return module

    def slots(self, module: Any) -> Iterator[Slot]:
        """The slots that hold arrays of real numbers."""
        for name, holder, key in walk(module):
            if isinstance(holder[key], np.ndarray) and holder[key].dtype.kind == "f":
                yield name, holder, key

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        state = np.random.get_state()
        np.random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(state)

    def is_array(self, value: Any) -> bool:
        return isinstance(value, np.ndarray)

    def rearranged(self, native: Any, first: int, second: int) -> Any:
        return native.swapaxes(first, second).copy()

    def overwrite(self, native: Any, values: Any) -> None:
        native[...] = values

    def holder(self, values: Mapping[str, Array]) -> Any:
        return dict(values)

    def constructing(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def makes_parameters(self, call: Callable[[], object]) -> bool:
        return False

    def uses(self, module: Any, call: Callable[[], object]) -> list[str]:
        slots = [(name, holder, key, holder[key]) for name, holder, key in self.slots(module)]
        used: list[str] = []
        first_name = {id(array): name for name, *_, array in reversed(slots)}
        for _, holder, key, array in slots:
            holder[key] = array.view(_Recorded)
            holder[key].record = partial(used.append, first_name[id(array)])
        try:
            call()
        finally:
            for _, holder, key, array in slots:
                holder[key] = array
        return used


class _Recorded(np.ndarray[Any, Any]):
    """Calls `record` when it is computed with. What is computed from it records nothing."""

    record: Callable[[], None] | None = None

    @property
    def __array_priority__(self) -> float:
        return 2.0 if self.record else 1.0

    def __array_finalize__(self, source: Any) -> None:
        _plain(source)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        return getattr(ufunc, method)(
            *_plain(inputs), **{n: _plain(v) for n, v in keywords.items()}
        )

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return function(*_plain(args), **{n: _plain(v) for n, v in keywords.items()})


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_plain, value))
    if isinstance(value, _Recorded) and value.record:
        value.record()
    return value.view(np.ndarray) if isinstance(value, _Recorded) else value


def walk(node: Any, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[Slot]:
    if isinstance(node, type | ModuleType) or hasattr(node, "dtype") or id(node) in above:
        return
    holder = node if isinstance(node, dict | list | tuple) else getattr(node, "__dict__", {})
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        if not isinstance(holder, tuple):
            yield f"{prefix}{key}", holder, key
        yield from walk(holder[key], f"{prefix}{key}.", (*above, id(node)))
