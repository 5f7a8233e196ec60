"""The dtypes and sizes that a kernel accepts, found by trying them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.binding.bench import LENGTH
from transformer_conformance.binding.call import SEQUENCES, Call, MaskUse
from transformer_conformance.binding.first_call import call_roles
from transformer_conformance.binding.layouts import BATCH_FIRST, UNBATCHED, WITH_HEADS
from transformer_conformance.binding.recipe import PROBE, Recipe, Subject
from transformer_conformance.discovery.kinds import ATTENDING
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.libraries.kernel_library import (
    FLEX,
    NO_BACKWARD,
    TRITON,
    KernelLibrary,
    NoBackward,
)
from transformer_conformance.libraries.launches import OutOfBounds, Unsupported
from transformer_conformance.records.dtypes import DTYPES
from transformer_conformance.records.exceptions import (
    Raised,
    Uninformative,
    Unverifiable,
    Violation,
)
from transformer_conformance.records.target_component import TargetComponent

_WIDTHS = (16, 64, 32, 128, 256, 8, 4, 5, 24, 80, 96)
"""The likeliest first."""
_LENGTHS = (LENGTH, 16, 32, 64, 128, 256)
_FIRST_DTYPES = ("float32", "float16", "bfloat16")
_MOST_CALLS, _FIRST_WIDTHS, _FEW = 3, 4, 2


def _error_of(run: Callable[[], object]) -> Exception | None:
    try:
        with target_code():
            run()
    except (Raised, Uninformative, Unverifiable) as error:
        if isinstance(error, Raised) and error.is_fatal:
            raise
        return error
    return None


def _strays(error: Exception | None) -> bool:
    return isinstance(error, Raised) and isinstance(error.__cause__, OutOfBounds)


def _array(library: KernelLibrary, dtype: str, *shape: int) -> Any:
    return library.array(np.random.default_rng(0).standard_normal(shape), DTYPES[dtype])


def first_accepted(subject: Subject, library: KernelLibrary) -> Subject:
    """At a dtype and at sizes with which some call goes through, for binding to probe with."""
    built, attends = Recipe(subject, {}).build(PROBE), subject.kind == ATTENDING
    found = call_roles(subject, built.parameters(), 3 if attends else 1)
    layouts = (*WITH_HEADS, BATCH_FIRST) if attends else (BATCH_FIRST, UNBATCHED)
    calls = [
        Call(roles, layout, {name: MaskUse() for name, role in roles.items() if role == "mask"})
        for roles, _ in itertools.islice(found, _MOST_CALLS)
        for layout in layouts
    ]
    calls = [call for call in calls if call.takes("value" if attends else "query")]
    lengths = subject.held.get("length", _LENGTHS if attends else _LENGTHS[:1])
    widths = subject.held.get("d_k", _WIDTHS[:_FIRST_WIDTHS]) if attends else [LENGTH]
    errors = []
    for dtype in _FIRST_DTYPES:
        for length, width, call in itertools.product(lengths, widths, calls):
            x = _array(library, dtype, *[_FEW] * (1 + attends), length, width)
            with library.watching() as launches:
                run = partial(call.run, built, dict.fromkeys(SEQUENCES, x), {}, {})
                launches.seed = 0
                while not (error := _error_of(run)) and launches.seed + 1 < launches.configurations:
                    launches.seed += 1
            if not (error or launches.count or library.on_gpu or TRITON not in library.tools):
                error = Unverifiable("no call that goes through launches its kernel")
            if error:
                errors.append(error)
                continue
            if dtype == "float32" and launches.rounds_to_half:
                break
            library.dtypes = (dtype, *(name for name in library.dtypes if name != dtype))
            held = {"d_k": [width], "length": [length], **subject.held}
            return replace(subject, held=held) if attends else subject
    causes = [error.__cause__ if isinstance(error, Raised) else error for error in errors]
    for cause in causes:
        if isinstance(cause, Unsupported | Unverifiable):
            raise Unverifiable(str(cause))
    for cause in causes:
        if isinstance(cause, OutOfBounds):
            raise Violation(*cause.args, fault="out-of-bounds")
        if isinstance(cause, Uninformative):
            raise Unverifiable(str(cause))
    return subject


class _Sizes:
    """Calls a bound kernel at one size after another."""

    def __init__(self, entry: TargetComponent, subject: Subject, library: KernelLibrary) -> None:
        assert callable(entry.make)
        self._make, self._library = entry.make, library
        self._attends = entry.component == "attention"
        self.length = subject.held.get("length", [LENGTH])[0]
        self.width = subject.held.get("d_k", _WIDTHS)[0]

    def _arrays(self, dtype: str = "", **sizes: int) -> dict[str, Any]:
        length, d_k = sizes.get("length", self.length), sizes.get("d_k", self.width)
        keys, d_v = sizes.get("keys", length), sizes.get("d_v", d_k)
        shapes: dict[str, tuple[int, ...]] = {
            "query": (length, d_k),
            "key": (keys, d_k),
            "value": (keys, d_v),
        }
        shapes = {name: (*[sizes.get("heads", _FEW)] * 2, *shape) for name, shape in shapes.items()}
        own = shapes if self._attends else {"scores": (_FEW, length, d_k)}
        dtype = dtype or self._library.dtypes[0]
        return {name: _array(self._library, dtype, *shape) for name, shape in own.items()}

    def error(self, dtype: str = "", **sizes: int) -> Exception | None:
        def run() -> None:
            arrays = list(self._arrays(dtype, **sizes).values())
            if self._make(*arrays).shape != (*arrays[0].shape[:-1], arrays[-1].shape[-1]):
                raise Raised("returns the wrong shape")

        return _error_of(run)

    def gradient_error(self) -> Exception | None:
        def run() -> None:
            output, pullback = self._library.differentiate(
                None, self._arrays(), lambda arrays: self._make(*arrays.values())
            )
            pullback(output.detach())

        return _error_of(run)

    def rounds_to_half(self) -> bool:
        """At a short length or a long one, which may take another path."""
        with self._library.interpreted(), self._library.watching() as launches:
            for length in (self.length, _LENGTHS[-1]):
                self.error("float32", length=length, heads=1)
        return launches.rounds_to_half

    def crosses(self) -> bool:
        """A launch that is never told how many keys there are is one for self-attention."""
        keys = self.length + 1 if self.length == LENGTH else 3 * self.length
        with self._library.interpreted(), self._library.watching() as launches:
            error = self.error(keys=keys)
        is_told = keys in launches.integers or not launches.count
        return is_told and (not error or _strays(error))


def with_limits(
    entry: TargetComponent,
    subject: Subject,
    library: KernelLibrary,
    chosen: Mapping[str, Sequence[int]],
) -> TargetComponent:
    """Held to what it accepts, which its report then states. `chosen` are the user's sizes."""
    sizes = _Sizes(entry, subject, library)
    errors = {name: sizes.error(name) for name in library.dtypes}
    untried = [name for name, error in errors.items() if isinstance(error, Uninformative)]
    accepted = [name for name, error in errors.items() if not error]
    if is_half := {"float32", "float16"} <= {*accepted} and sizes.rounds_to_half():
        accepted.remove("float32")
    library.dtypes = tuple(accepted) or library.dtypes[:1]
    accepts = [", ".join(library.dtypes) + ", and float32, which it rounds to float16" * is_half]
    held: dict[str, Sequence[Any]] = {}
    if entry.component == "attention":
        accepts += [*_widths(sizes, library, held, chosen), *_lengths(sizes, held, chosen)]
    notes = [_where(library), *(f"{name} was not run: {errors[name]}" for name in untried)]
    error = sizes.gradient_error()
    if isinstance(error, NoBackward) or (
        error and isinstance(error.__cause__, NotImplementedError)
    ):
        library.differentiable = False
        on_cpu = FLEX in library.tools and not library.on_gpu
        library.why_no_gradients = (
            "flex_attention has no gradients on a CPU" if on_cpu else NO_BACKWARD
        )
        notes.append(library.why_no_gradients)
    told = {"accepts": "; ".join(accepts), "kernel": "; ".join(notes)}
    return replace(entry, held=held, conventions={**entry.conventions, **told})


def _widths(
    sizes: _Sizes, library: KernelLibrary, held: dict[str, Any], chosen: Mapping[str, Any]
) -> Iterator[str]:
    errors = {width: sizes.error(d_k=width) for width in sorted(chosen.get("d_k", _WIDTHS))}
    library.widths = tuple(n for n, error in errors.items() if not error or _strays(error))
    refused = [str(width) for width in errors if width not in library.widths]
    yield f"widths {', '.join(map(str, library.widths))}" + (
        f", and not {', '.join(refused)}" if refused else ""
    )
    if needs_one_width := sizes.error(d_v=2 * sizes.width):
        yield "values as wide as the keys"
    if needs_one_width or any(errors.values()):
        held.update(d_k=[sizes.width], d_v=[sizes.width])


def _lengths(sizes: _Sizes, held: dict[str, Any], chosen: Mapping[str, Any]) -> Iterator[str]:
    if not sizes.crosses():
        held["use"] = ["self"]
        yield "as many queries as keys"
    if (length := sizes.length) != LENGTH and "length" not in chosen:
        held.update(length=[length], queries=[length], keys=[length, 2 * length])
        held.update(batch=[1, _FEW], heads=[1, _FEW])
        yield f"a length of {length}, the shortest tried that goes through"


def _where(library: KernelLibrary) -> str:
    if library.on_gpu or not library.tools:
        return f"run on {library.device}"
    return "run by Triton's interpreter" if TRITON in library.tools else "run uncompiled on the CPU"
