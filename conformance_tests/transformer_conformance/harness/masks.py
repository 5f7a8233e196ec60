"""Masks for cases, in whichever forms the implementation takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Axes, Case
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Uninformative
from transformer_reference.substitution import Reference
from transformer_spec.variants import Choices

PADDINGS = ("none", "right", "left", "inner")


def always_causal(choices: Choices) -> bool:
    return choices.get("causality") == "built_in"


def draw_padding(trial: Trial, batch: int, keys: int, where: str) -> Array:
    """(batch, keys), true at real keys. Each sample has its own count, and at least one."""
    real = keys - (trial.rng.permutation(batch) + trial.rng.integers(keys)) % keys
    real[0] = min(real[0], max(1, keys - 1))
    flags = np.arange(keys) < (keys if where == "none" else real[:, None])
    flags = np.broadcast_to(flags, (batch, keys)).copy()
    if where == "inner":
        return trial.rng.permuted(flags, axis=1)
    return flags[:, ::-1].copy() if where == "left" else flags


@dataclass(frozen=True)
class Masking:
    """`form` is mask, float_mask, or flags: the keywords `key_mask` and `causal`."""

    form: str
    pattern: str
    padding: str
    biased: bool

    @classmethod
    def draw(cls, trial: Trial) -> "Masking":
        draw, takes = trial.draw, trial.candidate.takes
        taken = {"mask": takes("mask"), "flags": takes("key_mask", "causal")}
        forms = [form for form in taken if taken[form]]
        biased = takes("float_mask") and draw.directed("finite float mask", False)
        if biased or (not forms and takes("float_mask")):
            forms = ["float_mask"]
        if not forms:
            return cls("flags", "full", "none", False)
        form = draw.pick("form", forms)
        patterns = ["full", "causal", "random"]
        if form == "flags":
            patterns = patterns[: 1 + takes("causal")]
        paddings = PADDINGS if form != "flags" or takes("key_mask") else PADDINGS[:1]
        return cls(form, draw.pick("pattern", patterns), draw.pick("padding", paddings), biased)

    def fill(
        self, trial: Trial, sizes: tuple[int, int, int], axes: Axes
    ) -> tuple[dict[str, Any], dict[str, Axes]]:
        """The keywords, and their axes. `axes` is the mask's; it may have one more of size 1."""
        batch, queries, keys = sizes
        required, rng = trial.candidate.interface.required, trial.rng
        real = draw_padding(trial, batch, keys, self.padding)
        allowed = self._allowed(trial, real, queries)
        flagged = self.form == "flags" and self.pattern == "causal"
        if flagged or always_causal(trial.choices):
            real[:, 0] = allowed[:, :, 0] = True  # The one key that every causal query can see.
        empty = trial.draw.directed("empty row", False)
        if empty:
            if self.form == "flags" and (
                axes[-1] == "length" or not trial.candidate.takes("key_mask")
            ):
                raise Uninformative("its masks cannot leave a real query without keys")
            real[0] = allowed[0, rng.integers(queries)] = False

        keywords: dict[str, Any] = {"causal": True} if flagged else {}
        if self.form == "float_mask":
            bias = 2 * rng.standard_normal(sizes) if self.biased else 0.0
            keywords["float_mask"] = np.where(allowed, bias, -np.inf)
        else:
            for name, form, values in (("mask", "mask", allowed), ("key_mask", "flags", real)):
                if self.form == form and not values.all():
                    keywords[name] = values
                elif name in required:
                    keywords[name] = np.ones_like(values)
        named: dict[str, Axes] = {}
        for name in keywords.keys() & {"mask", "float_mask"}:
            named[name] = axes
            keywords[name] = keywords[name].reshape(batch, *[1] * (len(axes) - 3), queries, keys)
        if "key_mask" in keywords:
            named["key_mask"] = ("batch", axes[-1])
        return keywords, named

    def _allowed(self, trial: Trial, real: Array, queries: int) -> Array:
        batch, keys = real.shape
        allowed = np.repeat(real[:, None, :], queries, axis=1)
        own = (np.arange(queries) + keys - queries) % keys
        if self.pattern == "causal":
            allowed &= np.arange(keys) <= own[:, None]
        elif self.pattern == "random":
            allowed &= trial.rng.random((batch, queries, keys)) < 0.6
        allowed[:, np.arange(queries), own] |= ~allowed.any(-1)
        return allowed


def effective_mask(ref: Reference, case: Case, choices: Choices) -> Array:
    """All of a case's masks as the one (batch, queries, keys) mask that the reference takes."""
    axes = ("length", "length") if "length" in case.output_axes else ("queries", "keys")
    batch, (queries, keys) = case.size("batch"), map(case.size, axes)
    given, shape = case.keywords, (batch, queries, keys)
    allowed = np.ones(shape, bool)
    if "mask" in given:
        allowed &= given["mask"].reshape(shape)
    if "key_mask" in given:
        allowed &= given["key_mask"][:, None, :]
    if given.get("causal") or always_causal(choices):
        allowed &= ref.causal_mask(queries, keys)
    if "float_mask" in given:
        return np.where(allowed, given["float_mask"].reshape(shape), -np.inf)
    return allowed


def sight(trial: Trial, case: Case) -> dict[str, Array]:
    mask = effective_mask(trial.oracle.reference, case, trial.choices)
    axis = "length" if "length" in case.output_axes else "keys"
    found = {axis: mask if mask.dtype == bool else mask > -np.inf}
    if "memory_mask" in case.keywords:
        found["source"] = np.repeat(case["memory_mask"][:, None, :], mask.shape[1], axis=1)
    return found


def real_queries(axes: Mapping[str, Axes]) -> Callable[[Case], Array] | None:
    """In self-attention under a `key_mask`, the real keys are also the queries that are judged."""
    return itemgetter("key_mask") if axes.get("key_mask") == ("batch", "length") else None
