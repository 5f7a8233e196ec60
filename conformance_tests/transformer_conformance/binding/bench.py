"""Probes that show how a definition behaves. None of them consults the reference."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from transformer_conformance.binding.call import Call
from transformer_conformance.binding.recipe import PROBE, Built
from transformer_conformance.discovery.missing import Missing
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.records.dtypes import DTYPES, Array
from transformer_conformance.records.exceptions import Raised, Unverifiable
from transformer_spec import END

BATCH, LENGTH = 3, 6
FIRST_WORD = END + 1
_NOISE = 2e-5


class Bench:
    """A built definition, and inputs for it. `inputs` is states, heads or ids."""

    def __init__(self, built: Built, inputs: str) -> None:
        self.built, self.library, self.config = built, built.library, built.sizes.config
        self.dtype = DTYPES[self.library.dtypes[0]]
        self.inputs, self.rng = inputs, np.random.default_rng(0)
        self.slack = max(1e-3, 16 * self.dtype.roundoff)
        """How far a right output of about 1 may be off."""
        self.cross = False
        """Whether the key is another sequence than the query."""
        self.arrays = {"query": self.draw(LENGTH), "key": self.draw(LENGTH)}
        self.error: Exception | None = None
        """What the last call that failed raised."""
        self.fresh = set(self.library.parameters(built.module))
        """The names of the parameters that it has before its first call."""
        self.initial: dict[str, Array] = {}
        """Its parameters as the constructor left them, without any constant table."""
        self.weights: dict[str, Array] = {}
        self._ready = False

    def draw(self, length: int) -> Array:
        config = self.config
        if self.inputs == "ids":
            return self.rng.integers(FIRST_WORD, config.vocab_size, (BATCH, length))
        if self.inputs == "heads":
            if length == LENGTH:  # A kernel may take only whole tiles.
                length = self.built.recipe.subject.held.get("length", [LENGTH])[0]
            return self.rng.standard_normal((BATCH, PROBE.heads, length, config.d_k))
        x = self.rng.standard_normal((BATCH, length, config.d_model))
        # A feature that all positions share, behind a norm too, tells keys from queries.
        rest = x[..., 1:] - x[..., 1:].mean(-1, keepdims=True)
        x[..., 0], x[..., 1:] = 1, rest / rest.std(-1, keepdims=True)
        return x

    def natives(self, changes: Mapping[str, Array]) -> dict[str, object]:
        given = {
            r: self.library.array(x, self.dtype) for r, x in {**self.arrays, **changes}.items()
        }
        key = given["key"] if self.cross or "key" in changes else given["query"]
        return {"value": key, **given, "key": key}

    def run(
        self,
        call: Call,
        changes: Mapping[str, Array] = {},
        masks: Mapping[str, Array] = {},
        flags: Mapping[str, bool] = {},
    ) -> Array | None:
        """None if it raises, or gives no row for each query."""
        library = self.library
        try:
            with target_code(), library.seeded(0):
                with library.mode(self.built.module, training=False, gradients=True):
                    native = call.run(self.built, self.natives(changes), masks, flags)
                if isinstance(native, Missing):
                    raise Unverifiable(native.reason)
                output = library.numpy(native)
        except Raised as error:
            if error.is_fatal:
                raise
            self.error = error
            return None
        query = changes.get("query", self.arrays["query"])
        if output.shape[:-1] != query.shape[: None if self.inputs == "ids" else -1]:
            self.error = Raised(f"returns {output.shape} for an input of {query.shape}")
            return None
        if not self._ready:  # Only now, because lazy parameters take their shapes in a first call.
            self._randomise()
            return self.run(call, changes, masks, flags)
        return output

    @contextmanager
    def loaded(self, changes: Mapping[str, Array]) -> Iterator[None]:
        self.library.load(self.built.module, changes, self.dtype)
        try:
            yield
        finally:
            self.library.load(self.built.module, {n: self.weights[n] for n in changes}, self.dtype)

    def uses(self, call: Call) -> list[str]:
        # A convention that takes one sample at a time would repeat them.
        one = {role: x[:1] for role, x in self.arrays.items() if self.cross or role == "query"}
        used = self.library.uses(
            self.built.module, lambda: self.run(call, one if call.layout.one_by_one else {})
        )
        return [name for name in used if name in self.initial]

    def altered(self, role: str, where: tuple[int | slice, int | slice]) -> dict[str, Array]:
        """The inputs, with other contents at (sample, position) of one of them."""
        old, new = self.arrays[role].copy(), self.draw(LENGTH)
        if self.inputs == "ids":
            new = FIRST_WORD + (old + 1 - FIRST_WORD) % (self.config.vocab_size - FIRST_WORD)
        index = (where[0], slice(None), where[1]) if self.inputs == "heads" else where
        old[index] = new[index]
        return {role: old}

    def moved(self, before: Array, after: Array | None) -> Array:
        """(batch, queries): where two outputs differ by more than rounding."""
        if after is None or after.shape != before.shape:
            return np.ones((BATCH, LENGTH), bool)
        gap = ~(
            np.abs(after - before) <= max(_NOISE, 2 * self.dtype.roundoff) * np.abs(before).max()
        )
        moved: Array = gap.any(axis=(1, 3)) if self.inputs == "heads" else gap.any(axis=-1)
        return moved

    def same(self, before: Array, after: Array | None) -> bool:
        return not self.moved(before, after).any()

    def influence(
        self, call: Call, role: str, masks: Mapping[str, Array] = {}, flags: Mapping[str, bool] = {}
    ) -> Array | None:
        """(batch, queries, keys): which outputs each position of `role` reaches."""
        before = self.run(call, {}, masks, flags)
        if before is None or not np.isfinite(before).all():
            return None
        runs = (
            self.run(call, self.altered(role, (slice(None), key)), masks, flags)
            for key in range(LENGTH)
        )
        return np.stack([self.moved(before, after) for after in runs], axis=-1)

    def is_causal(self, call: Call) -> bool:
        reach = self.influence(call, "query")
        return reach is not None and not np.triu(reach, 1).any() and bool(np.tril(reach, -1).any())

    def knows_positions(self, call: Call) -> bool:
        """Whether attention is a sound mean of the values, with weights that depend on places.

        So it is with rotary positions, ALiBi or a window, and not with axes that are mixed up.
        """
        x = self.arrays["query"]
        exchanged = x[..., [1, 0, *range(2, LENGTH)], :]
        before, after = self.run(call), self.run(call, {"query": exchanged})
        if before is None or not self.moved(before, after)[:, -1].all():
            return False
        alike = self.run(call, {"query": np.repeat(x[..., :1, :], LENGTH, axis=-2)})
        return alike is not None and self.same(alike, np.repeat(alike[..., :1, :], LENGTH, axis=-2))

    def _randomise(self) -> None:
        own, width = self.library.parameters(self.built.module), self.config.d_model
        first_names = {id(parameter): name for name, parameter in reversed(own.items())}
        for name in reversed(first_names.values()):
            values = self.library.numpy(own[name])
            if (
                values.size
                and name not in self.built.silenced
                and (self.library.is_trainable(own[name]) or not _is_constant(values))
            ):
                self.initial[name], noise = values, self.rng.standard_normal(values.shape)
                vector = values.squeeze().ndim < 2
                self.weights[name] = is_gain(values) + 0.3 * noise if vector else noise / width**0.5
        self._ready = True
        self.library.load(self.built.module, self.weights, self.dtype)


def is_gain(initial: Array) -> bool:
    return bool(np.abs(initial - 1).max() < 0.2)


def _is_constant(values: Array) -> bool:
    """A mask, a table of sinusoids or its frequencies, or a scale, kept among the parameters."""
    if values.squeeze().ndim < 2:
        return bool(values.size == 1 or (values.std() > 0 and (np.diff(values.ravel()) < 0).all()))
    sinusoids = np.abs(values).max() <= 1 and 0.42 < np.mean(values**2) < 0.75
    return bool(sinusoids or len(np.unique(values)) == 2)
