"""The arguments through which a kernel takes a scale, a cap, slopes, a window, sinks or groups."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.bench import BATCH, LENGTH, Bench
from transformer_conformance.binding.call import Call
from transformer_conformance.binding.hints import Fixed
from transformer_conformance.discovery.kinds import says

_NAMES = {
    "scale": r"((soft ?max|sm) )?scale",
    "softcap": r"(\w+ )*soft ?cap(ping)?",
    "slopes": r"(alibi )?slopes",
    "window": r"(sliding |local )?window( size)?",
    "sinks": hints.SINKS,
    "grouped": r"(enable|use) gqa",
}
_GROUPS = r"\b(kv heads?|heads? (kv|k)|n rep|repeat kv|gqa|groups?)\b"

Carrier = tuple[str, Callable[[Any], Any]]
"""An argument, and what to pass in it for the spec's value. Grouped heads may need none."""


def kernel_features(bench: Bench, call: Call, causal: bool) -> dict[str, Carrier]:
    """Only optional arguments count: code that needs one is checked at the value that it gets."""
    found: dict[str, Carrier] = {}
    for p in bench.built.parameters():
        for feature, pattern in _NAMES.items():
            unset = p.default is None or (feature != "scale" and p.default is not p.empty)
            if unset and p.name not in call.roles and hints.matches(pattern, p.name):
                found[feature] = p.name, lambda value: value
    for name in (name for name, role in call.roles.items() if role == "sinks"):
        found["sinks"] = name, lambda value: value
    if "window" in found:
        ways: list[Carrier] = [(found["window"][0], way) for way in _WINDOWS]
        flags = {"causal": causal}
        fits = (
            way
            for way in ways
            if _reach(bench, with_features(call, {"w": way}, {"w": 2}), flags) == 2
        )
        found["window"] = next(fits, ways[0])
    definition = bench.built.recipe.subject.definition
    if (
        "grouped" not in found
        and says(_GROUPS, definition.all_mentions)
        and call.layout.keeps_heads
    ):
        fewer = bench.arrays["key"][:, :1]
        if bench.run(call, {"key": fewer, "value": fewer}) is not None:
            found["grouped"] = "", bool
    return found


_WINDOWS: tuple[Callable[[int], Any], ...] = (
    lambda size: size,
    lambda size: size - 1,
    lambda size: (size - 1, 0),
)
"""With the query's own key, without it, or as the keys on the left and on the right."""


def with_features(call: Call, carriers: Mapping[str, Carrier], given: Mapping[str, Any]) -> Call:
    settings = {
        name: Fixed(convert(given[feature]))
        for feature, (name, convert) in carriers.items()
        if name and given.get(feature) is not None
    }
    return replace(call, roles={**call.roles, **settings})


def _reach(bench: Bench, call: Call, flags: Mapping[str, bool]) -> int:
    """How many keys the last query sees."""
    arrays = {"key": bench.arrays["key"], "value": np.zeros_like(bench.arrays["key"])}
    before, count = bench.run(call, arrays, {}, flags), 0
    for key in range(LENGTH) if before is not None else ():
        value = arrays["value"].copy()
        value[:BATCH, :, key] = 1
        after = bench.run(call, {**arrays, "value": value}, {}, flags)
        count += after is not None and bool(after[:, :, -1].any())
    return count
