"""On a machine with no GPU, the answers that a kernel's wrapper expects from one.

Only code outside PyTorch is told so. The card that it is told of is an A100.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

_CPU = torch.device("cpu")
_PROCESSORS, _SHARED_BYTES = 108, 166_912


class _Device(str):
    """PyTorch takes it for the string "cpu"."""

    type = "cuda"
    index: Any = 0
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Device) or other == _CPU

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __str__(self) -> str:
        return "cuda:0"


def _always(value: Any) -> Callable[..., Any]:
    return lambda *args, **keywords: value


_CARD = SimpleNamespace(
    name="A100", major=8, minor=0, multi_processor_count=_PROCESSORS, total_memory=40 << 30
)
_OF_CUDA = {
    "is_available": True,
    "is_bf16_supported": True,
    "current_device": _Device("cpu"),
    "device_count": 1,
    "get_device_capability": (_CARD.major, _CARD.minor),
    "get_device_name": _CARD.name,
    "get_device_properties": _CARD,
    "device": nullcontext(),
    "device_of": nullcontext(),
    "set_device": None,
    "synchronize": None,
}
_OF_A_TENSOR = {"is_cuda": True, "is_cpu": False, "device": _Device("cpu")}
_LIMITS = {"multiprocessor_count": _PROCESSORS, "max_shared_mem": _SHARED_BYTES}
_DRIVER = SimpleNamespace(
    get_current_target=_always(SimpleNamespace(backend="cuda", arch=80, warp_size=32)),
    get_active_torch_device=_always(_CPU),
    get_current_device=_always(0),
    utils=SimpleNamespace(
        get_device_properties=_always({**_LIMITS, "max_num_regs": 65_536, "warpSize": 32})
    ),
)


def _outside_torch(answer: Any, true: Callable[..., Any]) -> Callable[..., Any]:
    def ask(*args: Any, **keywords: Any) -> Any:
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        return true(*args, **keywords) if package == "torch" else answer

    return ask


@contextmanager
def pretending() -> Iterator[None]:
    of_cuda: dict[str, Any] = {
        n: _outside_torch(x, getattr(torch.cuda, n)) for n, x in _OF_CUDA.items()
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **of_cuda))
        for name, answer in _OF_A_TENSOR.items():
            asked = property(_outside_torch(answer, getattr(torch.Tensor, name).__get__))
            stack.enter_context(patch.object(torch.Tensor, name, asked))
        if triton := sys.modules.get("triton"):
            stack.enter_context(patch.object(triton.runtime.driver, "_active", _DRIVER))
        yield
