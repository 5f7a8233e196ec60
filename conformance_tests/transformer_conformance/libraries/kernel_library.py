"""PyTorch code that launches kernels: Triton's, `flex_attention`, or an `autograd.Function`."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from transformer_conformance.libraries.base import Pullback
from transformer_conformance.libraries.launches import Launches, OutOfBounds, Unsupported
from transformer_conformance.libraries.pretend_gpu import pretending
from transformer_conformance.libraries.torch_library import TorchLibrary
from transformer_conformance.records.exceptions import (
    Uninformative,
    Unverifiable,
    Violation,
    was_raised_on_purpose,
)
from transformer_spec.errors import extras

TRITON, FLEX = "triton", "flex_attention"
NO_BACKWARD = "it has no backward pass"

_ALLOCATORS: list[tuple[Any, str]] = [(torch, n) for n in ("empty", "empty_like", "empty_strided")]
_ALLOCATORS += [(torch.Tensor, "new_empty")]


class NoBackward(Uninformative):
    pass


class KernelLibrary(TorchLibrary):
    runs_kernels = True
    why_no_gradients = NO_BACKWARD

    def __init__(self, device: str | None, tools: Collection[str] = (TRITON,)) -> None:
        """`tools` are those that are meant for a GPU: `TRITON` and `FLEX`."""
        super().__init__(device or ("cuda" if tools and torch.cuda.is_available() else "cpu"))
        self.tools, self.on_gpu = tools, self.device != "cpu"
        self.compiles = self.on_gpu and bool(tools)
        self.dtypes = tuple(name for name in self.dtypes if name != "float64" or not tools)
        if TRITON in tools:
            with extras("triton"):
                import triton  # noqa: F401
        self.widths: tuple[int, ...] = ()
        """The widths of a head that it does not refuse, if those were tried."""
        self.is_judged = True
        """While it is being bound, whatever goes wrong in a call is a plain error."""
        self.launches = Launches()
        self._fill, self._interprets, self._is_hosting = math.nan, not self.on_gpu, False

    @contextmanager
    def watching(self, fill: float = math.nan, **how: Any) -> Iterator[Launches]:
        """Memory that is left uninitialised holds `fill`. `how` is as in `Launches`."""
        before = self.launches, self._fill
        self.launches, self._fill = Launches(self.launches.seed, **how), fill
        try:
            yield self.launches
        finally:
            self.launches, self._fill = before

    @contextmanager
    def interpreted(self) -> Iterator[None]:
        """On a GPU too, since only the interpreter shows each access to memory."""
        with patch.object(self, "_interprets", True):
            yield

    @contextmanager
    def hosting(self) -> Iterator[None]:
        """All of a kernel's code runs in here, from its imports to its backward pass."""
        with ExitStack() as stack:
            if not self._is_hosting:
                stack.enter_context(patch.object(self, "_is_hosting", True))
                for surrounding in self._surroundings():
                    stack.enter_context(surrounding)
            try:
                yield
            except (Violation, Uninformative, Unverifiable):
                raise
            except Exception as error:
                if self.is_judged and isinstance(error, OutOfBounds):
                    raise Violation(*error.args, fault="out-of-bounds") from error
                if self.is_judged and isinstance(error, Unsupported):
                    raise Unverifiable(str(error)) from error
                if self.is_judged and was_raised_on_purpose(error):
                    raise Uninformative(f"it refuses such cases: {error!r}") from error
                raise

    def _surroundings(self) -> Iterator[Any]:
        fill = self._fill if self.is_judged else 0.0
        for owner, name in _ALLOCATORS:
            yield patch.object(owner, name, _filling(getattr(owner, name), fill))
        if TRITON in self.tools and self._interprets:
            from transformer_conformance.libraries.triton_interpreter import interpreting

            yield interpreting(self.launches)
        if FLEX in self.tools and not self.on_gpu:
            from torch.nn.attention import flex_attention

            yield patch.object(flex_attention, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
        if not self.on_gpu:
            yield patch.object(torch, "compile", _uncompiled)
        if self.tools and not self.on_gpu:
            yield pretending()

    @contextmanager
    def mode(self, module: Any, *, training: bool, gradients: bool) -> Iterator[None]:
        with super().mode(module, training=training, gradients=gradients), self.hosting():
            yield

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        with super().seeded(seed), patch.object(self.launches, "seed", seed):
            yield

    def differentiate(
        self, module: Any, inputs: Mapping[str, Any], call: Callable[[Mapping[str, Any]], Any]
    ) -> tuple[Any, Pullback]:
        before = self.launches.count
        output, pullback = super().differentiate(module, inputs, call)
        launched = self.launches.count > before or (self.on_gpu and TRITON in self.tools)
        if launched and not getattr(output, "requires_grad", True):
            raise NoBackward(NO_BACKWARD)

        def hosted(upstream: Any) -> Any:
            with self.hosting():
                try:
                    return pullback(upstream)
                except NotImplementedError as error:
                    raise NoBackward(NO_BACKWARD) from error

        return output, hosted

    def rearranged(self, native: Any, first: int, second: int) -> Any:
        """An array that is not contiguous stays so, since a kernel must follow its strides."""
        if native.is_contiguous():
            return super().rearranged(native, first, second)
        return native.swapaxes(first, second)


def _filling(allocate: Callable[..., Any], fill: float) -> Callable[..., Any]:
    @functools.wraps(allocate)
    def filled(*args: Any, **keywords: Any) -> Any:
        array = allocate(*args, **keywords)
        if array.is_floating_point():
            array.detach().fill_(fill)
        return array

    return filled


def _uncompiled(function: Any = None, **options: Any) -> Any:
    return _uncompiled if function is None else function
