"""One convention of calling, and the translation of the spec's arrays into it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from transformer_conformance.binding.layouts import BATCH_FIRST, Layout
from transformer_conformance.binding.mask_forms import MaskForm
from transformer_conformance.binding.recipe import Built, Value, describe
from transformer_conformance.libraries.base import Library
from transformer_conformance.records.dtypes import DTYPES, Array

SEQUENCES = ("query", "key", "value")
"""The roles of arrays. An encoder's output, and a model's source, are the key."""


@dataclass(frozen=True)
class MaskUse:
    form: MaskForm | None = None
    """None if it is only ever passed as None."""
    hides: str = "query"
    """The array whose positions it hides."""
    rows: str = "query"
    """The array whose positions do the attending."""
    optional: bool = True


@dataclass(frozen=True)
class Call:
    roles: Mapping[str, Value]
    layout: Layout = BATCH_FIRST
    masks: Mapping[str, MaskUse] = field(default_factory=dict)
    output: int = 0
    """Which of the arrays that it returns."""
    flattened: bool = False
    """Whether that has one row for each token of the batch."""
    drops_last: bool = False
    """Whether it takes the whole target, and leaves out the last token itself."""

    def takes(self, role: str) -> bool:
        return role in self.roles.values()

    def with_masks(self, uses: Mapping[str, MaskUse]) -> "Call":
        return replace(self, masks={**self.masks, **uses})

    def run(
        self,
        built: Built,
        arrays: Mapping[str, Any],
        masks: Mapping[str, Array],
        flags: Mapping[str, bool],
    ) -> Any:
        """`arrays` and `flags` go by role, and (batch, queries, keys) `masks` by argument."""
        library, query = built.library, arrays["query"]
        if query.ndim == 4 and not self.layout.keeps_heads:
            folded = {role: x.reshape(-1, *x.shape[2:]) for role, x in arrays.items()}
            repeated = {name: mask.repeat(query.shape[1], 0) for name, mask in masks.items()}
            result = self.run(built, folded, repeated, flags)
            return result.reshape(*query.shape[:2], *result.shape[1:])
        shared = [masks[n] for n in masks if (f := self.masks[n].form) and not f.per_sample]
        if not self.layout.one_by_one and all((mask == mask[0]).all() for mask in shared):
            return self._once(built, arrays, masks, flags)
        results = []
        for sample in (slice(index, index + 1) for index in range(len(query))):
            parts = {id(x): x[sample] for x in arrays.values()}
            own = {role: parts[id(x)] for role, x in arrays.items()}
            results.append(self._once(built, own, {n: m[sample] for n, m in masks.items()}, flags))
        return library.namespace.concatenate(results)

    def _once(
        self,
        built: Built,
        arrays: Mapping[str, Any],
        masks: Mapping[str, Array],
        flags: Mapping[str, bool],
    ) -> Any:
        library, layout = built.library, self.layout
        batch_shape = (
            tuple(self._inward(library, arrays["query"]).shape[:2]) if self.flattened else ()
        )
        if self.drops_last:
            query = arrays["query"]
            arrays = {**arrays, "query": library.namespace.concatenate([query, query[:, :1]], 1)}
        # By identity: some code knows self-attention by being given one array three times.
        natives = {id(x): self._inward(library, x) for x in arrays.values()}
        given: dict[str, Any] = {}
        for name, role in self.roles.items():
            if role in SEQUENCES:
                given[name] = natives[id(arrays[role])]
            elif role == "segments":
                given[name] = 0 * natives[id(arrays["query"])]
            elif role == "sinks":  # So low that they take no weight.
                dtype = DTYPES[library.dtype_name(query := arrays["query"])]
                given[name] = library.array(np.full(query.shape[1], -1e4), dtype)
            elif role == "mask":
                given[name] = self._mask(built, name, arrays, masks.get(name))
            elif role in ("causal", "need_weights"):
                given[name] = flags.get(role, False)
            elif role == "training":
                given[name] = getattr(built.module, "training", False)
            elif isinstance(role, str) and role.startswith("weight "):
                given[name] = built.module[name]
        result = built.call(self.roles, given)
        for x in arrays.values() if layout.swap else ():
            after = self._inward(library, natives[id(x)])
            if not np.array_equal(library.numpy(after), library.numpy(x), equal_nan=True):
                library.overwrite(x, after)  # What it did to the copy, for GEN-3 to see.
        found = list(returned_arrays(library, result))
        if len(found) <= self.output:
            return result
        result = found[self.output]
        if self.flattened:
            result = result.reshape(*batch_shape, -1)
        if layout.swap:
            return library.rearranged(result, *layout.swap)
        return result[None] if layout.unbatched else result

    def _inward(self, library: Library, x: Any) -> Any:
        if self.layout.swap:
            return library.rearranged(x, *self.layout.swap)
        return x[0] if self.layout.unbatched else x

    def _mask(self, built: Built, name: str, arrays: Mapping[str, Any], mask: Array | None) -> Any:
        use, query = self.masks[name], arrays["query"]
        if use.form is None or (mask is None and use.optional):
            return None
        axis = 2 if query.ndim == 4 else 1
        if mask is None:
            sizes = (arrays[role].shape[axis] for role in (use.rows, use.hides))
            mask = np.ones((len(query), *sizes), bool)
        heads = query.shape[1] if query.ndim == 4 else built.sizes.config.heads
        real = [query] if built.module is None else built.library.parameters(built.module).values()
        dtypes = [built.library.dtype_name(x) for x in (query, *real)]
        dtype = next((DTYPES[name] for name in dtypes if name in DTYPES), DTYPES["float32"])
        return built.library.array(use.form.encode(mask, heads), dtype)

    def __str__(self) -> str:
        masks = [f"{name}: {use.form}" for name, use in self.masks.items() if use.form]
        result = [f"returns item {self.output}"] if self.output else []
        result += ["drops the last token itself"] * self.drops_last
        return "; ".join([f"({describe(self.roles)})", self.layout.name, *masks, *result])


def returned_arrays(library: Library, result: Any) -> Iterator[Any]:
    """Those in a tuple, a dictionary or a record, in order."""
    if library.is_array(result):
        yield result
    elif isinstance(result, tuple | list):
        for item in result:
            yield from returned_arrays(library, item)
    elif fields := result if isinstance(result, Mapping) else getattr(result, "__dict__", {}):
        yield from filter(library.is_array, fields.values())
