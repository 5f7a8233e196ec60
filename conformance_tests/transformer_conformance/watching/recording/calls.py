"""The calls of a model that are under way, read from Python's stack, and how to repeat one."""

import inspect
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

Site = tuple[tuple[CodeType, int], ...]
"""Where each frame of the stack stands, from the outermost in."""

_MODULE_CALL = nn.Module._call_impl.__code__
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
_OWN = str(Path(__file__).parents[1])
_TORCH_MODULES = inspect.getfile(nn.Module)
_DEEPEST_OBJECT, _LONGEST_CONTAINER = 3, 1000


@dataclass(frozen=True, eq=False)
class Call:
    module: nn.Module
    function: Callable[..., Any]
    """The module itself, or the method of it that was called."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    callers: Site

    @property
    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    @property
    def is_forward(self) -> bool:
        return self.function in (self.module, self.module.forward)

    def is_same(self, other: "Call") -> bool:
        return self.function == other.function and self.callers == other.callers

    def holds(self, site: Site) -> bool:
        return site[: len(self.callers)] == self.callers

    def with_values(self, values: list[Any]) -> "Call":
        """They are in the order of its own."""
        keywords = dict(zip(self.kwargs, values[len(self.args) :], strict=True))
        return replace(self, args=(*values[: len(self.args)],), kwargs=keywords)

    def repeat(self, values: list[Any]) -> Any:
        call = self.with_values(values)
        return call.function(*call.args, **call.kwargs)


def shared_calls(first: list[Call], *others: list[Call]) -> list[Call]:
    """Those that were under way at each of several moments."""
    levels = zip(first, *others, strict=False)
    return [same[0] for same in takewhile(lambda calls: all(map(calls[0].is_same, calls)), levels)]


def frames() -> list[FrameType]:
    found, frame = [], inspect.currentframe()
    while frame:
        if not frame.f_code.co_filename.startswith(_OWN):
            found.append(frame)
        frame = frame.f_back
    return found[::-1]


def current_site() -> Site:
    return tuple((frame.f_code, frame.f_lasti) for frame in frames())


def source_line(site: Site = ()) -> str:
    """The innermost line of the user's own code there, or else right now, as `train.py:41`."""
    for code, offset in reversed(site or current_site()):
        if not code.co_filename.startswith(_LIBRARIES):
            line = next(line for _, end, line in code.co_lines() if offset < end)
            return f"{Path(code.co_filename).name}:{line}"
    return ""


def current_calls() -> list[Call]:
    """From the outermost in. Hooks would miss `model.forward(...)`, `encode` and `decode`."""
    calls: list[Call] = []
    site = current_site()
    for depth, frame in enumerate(frames()):
        code = frame.f_code
        if code.co_varnames[:1] != ("self",):
            continue
        names = frame.f_locals
        if not isinstance(module := names.get("self"), nn.Module):
            continue
        if code is _MODULE_CALL:
            calls.append(Call(module, module, names["args"], dict(names["kwargs"]), site[:depth]))
        elif not (calls and calls[-1].function is module):
            method = getattr(module, code.co_name, None)
            if callable(method) and not code.co_filename.startswith(_TORCH_MODULES):
                calls.append(Call(module, method, *_arguments(frame), site[:depth]))
    return calls


def _arguments(frame: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    names, rest, keywords, values = inspect.getargvalues(frame)
    count = frame.f_code.co_argcount
    args = (*(values.get(name) for name in names[1:count]), *values.get(rest or "", ()))
    return args, {name: values.get(name) for name in names[count:]} | values.get(keywords or "", {})


class Snapshot:
    """What a model and its arguments hold, besides parameters: buffers, caches, counters, modes."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._roots = list(roots)
        self._contents: dict[int, tuple[Any, Any]] = {}
        for root in self._roots:
            self._keep(root, 0)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Goes back to the moment of the snapshot, and afterwards returns to the present."""
        present = Snapshot([*self._roots, *(holder for holder, _ in self._contents.values())])
        self._put_back()
        try:
            yield
        finally:
            present._put_back()

    def _keep(self, value: Any, depth: int) -> None:
        if id(value) in self._contents or isinstance(value, nn.Parameter):
            return
        if isinstance(value, Tensor):
            if value.layout == torch.strided and not value.is_meta:
                self._contents[id(value)] = value, value.detach().clone()
        elif isinstance(value, dict | list | tuple | deque):
            if len(value) <= _LONGEST_CONTAINER:
                items = dict(value) if isinstance(value, dict) else list(value)
                if not isinstance(value, tuple):
                    self._contents[id(value)] = value, items
                for item in items.values() if isinstance(items, dict) else items:
                    self._keep(item, depth)
        elif isinstance(value, nn.Module):
            self._keep(vars(value), depth)
        elif depth < _DEEPEST_OBJECT and not (callable(value) or inspect.ismodule(value)):
            self._keep(getattr(value, "__dict__", None) or (), depth + 1)

    def _put_back(self) -> None:
        for holder, contents in self._contents.values():
            if isinstance(holder, Tensor):
                if holder.shape == contents.shape and not torch.equal(holder, contents):
                    with torch.inference_mode(holder.is_inference()):
                        holder.data.copy_(contents)
            elif isinstance(holder, dict):
                if _identities(holder.items()) != _identities(contents.items()):
                    holder.clear()
                    for key, value in contents.items():  # Some mappings refuse `update`.
                        holder[key] = value
            elif list(map(id, holder)) != list(map(id, contents)):
                holder.clear()
                holder.extend(contents)


def _identities(items: Iterable[tuple[Any, Any]]) -> list[tuple[int, int]]:
    return [(id(key), id(value)) for key, value in items]
