"""Block pointers for the interpreter. Most published kernels use them, and Triton 3.9 has none."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import triton.language as tl


@dataclass(frozen=True)
class _BlockPointer:
    base: Any
    shape: Sequence[Any]
    strides: Sequence[Any]
    offsets: Sequence[Any]
    block_shape: Sequence[Any]
    order: Sequence[Any]

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    type = dtype

    def advance(self, offsets: Sequence[Any]) -> "_BlockPointer":
        moved = zip(self.offsets, offsets, strict=True)
        return replace(self, offsets=[old + step for old, step in moved])

    def elements(self, checked: Any) -> tuple[Any, Any]:
        """A pointer to each, and a mask of those inside the shape along the `checked` axes."""
        checked = [checked] if isinstance(checked, int) else list(checked or ())
        pointers, inside, rank = self.base, [], len(self.block_shape)
        for axis, size in enumerate(self.block_shape):
            places = tl.arange(0, size).to(tl.int64) + self.offsets[axis]
            places = places[tuple(slice(None) if n == axis else None for n in range(rank))]
            pointers = pointers + places * self.strides[axis]
            inside += [(places >= 0) & (places < self.shape[axis])] if axis in checked else []
        return pointers, functools.reduce(operator.and_, inside) if inside else None


def with_block_pointers(load: Any, store: Any) -> dict[str, Any]:
    """The functions of `triton.language` that know of them, by name."""

    def loading(
        pointer: Any, *args: Any, boundary_check: Any = (), padding_option: str = "", **more: Any
    ) -> Any:
        if not isinstance(pointer, _BlockPointer):
            return load(pointer, *args, **more)
        pointers, mask = pointer.elements(boundary_check)
        padding = float("nan") if padding_option == "nan" else 0
        return load(pointers, mask, None if mask is None else padding)

    def storing(pointer: Any, value: Any, *args: Any, boundary_check: Any = (), **more: Any) -> Any:
        if not isinstance(pointer, _BlockPointer):
            return store(pointer, value, *args, **more)
        pointers, mask = pointer.elements(boundary_check)
        return store(pointers, value, mask)

    return {
        "make_block_ptr": _BlockPointer,
        "advance": _BlockPointer.advance,
        "load": loading,
        "store": storing,
    }
