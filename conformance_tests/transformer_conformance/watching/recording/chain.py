"""From the calls that made up one pass to one module and one example, which can be verified.

Most scripts call their model once. Others call `encode`, `decode` and a head in turn.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from transformer_conformance.observing.calls import tensors_in
from transformer_conformance.watching.recording.calls import Call, Site, shared_calls
from transformer_conformance.watching.recording.passes import Entry, Product


@dataclass(frozen=True)
class Link:
    call: Call
    sources: Mapping[int, int]
    """For each argument that an earlier link returned, the number of that link."""


def links_of(
    entries: list[Entry], head: Product, site_of: Callable[[Any], Site], is_trained: bool
) -> list[Link]:
    """Without training, a method around the pass is likely to be a whole decoding loop."""
    # The earliest sight of a call comes first: later, it may have reassigned its arguments.
    around = shared_calls(*(entry.calls for entry in entries), head.calls)
    if around and (is_trained or around[-1].is_forward):
        return _detached([Link(around[-1], {})])
    depth, calls = len(around), list[Call]()
    moments = (*(entry.calls for entry in entries), *head.calls_between, head.calls)
    for call in (moment[depth] for moment in moments if len(moment) > depth):
        if not any(map(call.is_same, calls)):
            calls.append(call)
    links = [Link(call, _sources(call, calls[:n], site_of)) for n, call in enumerate(calls)]
    return _detached(_largest_part(links)) if links else []


def _sources(call: Call, earlier: list[Call], site_of: Callable[[Any], Site]) -> dict[int, int]:
    """A value that the script changed on its way has no source, and is part of the example."""
    return {
        index: number
        for index, value in enumerate(call.values)
        for number, other in enumerate(earlier)
        if other.holds(site_of(value))
    }


def _largest_part(links: list[Link]) -> list[Link]:
    """A link with all that it depends on. Of those, the one with the most parameters."""
    parts: list[set[int]] = []
    for number, link in enumerate(links):
        parts.append({number}.union(*(parts[source] for source in link.sources.values())))

    def size(part: set[int]) -> tuple[int, int]:
        modules = nn.ModuleList(links[number].call.module for number in part)
        return sum(parameter.numel() for parameter in modules.parameters()), len(part)

    kept = sorted(max(parts, key=size))
    return [
        Link(links[n].call, {index: kept.index(old) for index, old in links[n].sources.items()})
        for n in kept
    ]


def _detached(links: list[Link]) -> list[Link]:
    """The script's graph is not kept alive. A tensor that is passed twice stays one tensor."""
    copies: dict[int, Tensor] = {}

    def copy(value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.requires_grad):
            return value
        return copies.setdefault(id(value), value.detach())

    return [replace(x, call=x.call.with_values([*map(copy, x.call.values)])) for x in links]


class Chain(nn.Module):
    """Makes the calls in turn. Its keywords are the arguments that no earlier call returned."""

    def __init__(self, links: list[Link]) -> None:
        super().__init__()
        self._links, self._keywords = links, dict[str, tuple[int, int]]()
        modules = dict.fromkeys(link.call.module for link in links)
        inner = {part for module in modules for part in list(module.modules())[1:]}
        for module in (module for module in modules if module not in inner):
            self.add_module(_unused(type(module).__name__, self._modules), module)
        for number, link in enumerate(links):
            for index, name in enumerate(_argument_names(link.call)):
                if index not in link.sources:
                    self._keywords[_unused(name, self._keywords)] = number, index
        self.example = {name: links[n].call.values[i] for name, (n, i) in self._keywords.items()}

    def forward(self, **keywords: Any) -> Any:
        given = {place: keywords[name] for name, place in self._keywords.items()}
        results: list[Any] = []
        for number, link in enumerate(self._links):
            values = [
                _like(old, results[link.sources[i]]) if i in link.sources else given[number, i]
                for i, old in enumerate(link.call.values)
            ]
            results.append(link.call.repeat(values))
        return results[-1]


def _like(old: Tensor, result: Any) -> Tensor:
    """The tensor in a result that stands where `old` did. Its batch and length may be others."""
    found = [x for _, x in tensors_in(result) if x.ndim == old.ndim and x.is_floating_point()]
    return max(found, key=lambda x: x.shape[-1:] == old.shape[-1:])


def _argument_names(call: Call) -> list[str]:
    function = call.module.forward if call.function is call.module else call.function
    names = [*inspect.signature(function).parameters, *["argument"] * len(call.args)]
    return [*names[: len(call.args)], *call.kwargs]


def _unused(name: str, taken: Mapping[str, object]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name
