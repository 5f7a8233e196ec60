"""PyTorch code. A module is an `nn.Module`, or None."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from transformer_conformance.libraries.base import Pullback
from transformer_conformance.records.dtypes import Array, DType
from transformer_conformance.records.exceptions import Unverifiable
from transformer_spec.errors import require_device

_MOST_PARAMETERS = 50_000_000


class TorchLibrary:
    name = "torch"
    namespace: Any = torch
    dtypes: tuple[str, ...] = ("float32", "float64", "bfloat16", "float16")
    differentiable = True
    runs_kernels = False
    compiles = False

    def __init__(self, device: str | None) -> None:
        self.device = device or "cpu"
        require_device(self.device, torch.cuda.device_count())

    def array(self, values: Array, dtype: DType, *, strided: bool = False) -> Any:
        kind = getattr(torch, dtype.name) if values.dtype.kind == "f" else None
        native = torch.from_numpy(values.copy()).to(self.device, kind)
        return torch.stack([native, native], -1)[..., 0] if strided else native

    def numpy(self, native: Any) -> Array:
        if isinstance(native, np.ndarray | np.generic | float | int):
            return np.array(native, dtype=np.float64)
        if not isinstance(native, torch.Tensor):
            raise TypeError(type(native).__name__)
        return native.detach().to("cpu", torch.float64, copy=True).numpy()

    def dtype_name(self, native: Any) -> str:
        return str(
            (native if self.is_array(native) else torch.as_tensor(native)).dtype
        ).removeprefix("torch.")

    def parameters(self, module: Any) -> dict[str, Any]:
        if module is None:
            return {}
        if not isinstance(module, nn.Module):
            raise Unverifiable(f"a Block's module is an nn.Module, not {type(module).__name__}")
        return {n: p for n, p in module.named_parameters() if not nn.parameter.is_lazy(p)}

    def is_trainable(self, parameter: Any) -> bool:
        return bool(parameter.requires_grad)

    def freeze(self, parameter: Any) -> None:
        parameter.requires_grad_(False)

    def load(self, module: Any, values: Mapping[str, Array], dtype: DType) -> None:
        if module is None:
            return
        module.to(self.device, getattr(torch, dtype.name))
        with torch.no_grad():
            for name, parameter in module.named_parameters():
                if name in values:
                    parameter.copy_(torch.from_numpy(values[name]))

    def has_modes(self, module: Any) -> bool:
        return module is not None

    @contextmanager
    def mode(self, module: Any, *, training: bool, gradients: bool) -> Iterator[None]:
        if module is not None:
            module.train(training)
        # cuDNN's recurrent layers round to TF32, and have no gradients in evaluation mode.
        parts = () if module is None else module.modules()
        was, cudnn = torch.backends.cudnn.enabled, torch.backends.cudnn
        cudnn.enabled = was and not any(isinstance(part, nn.RNNBase) for part in parts)
        try:
            with torch.set_grad_enabled(gradients):
                yield
        finally:
            cudnn.enabled = was

    def differentiate(
        self, module: Any, inputs: Mapping[str, Any], call: Callable[[Mapping[str, Any]], Any]
    ) -> tuple[Any, Pullback]:
        # Autograd forbids writing to a leaf, but overwriting an input is another check's matter.
        copies = {}
        with torch.enable_grad():
            for name, leaf in inputs.items():
                empty = leaf.new_empty_strided(leaf.shape, leaf.stride())
                copies[name] = empty.copy_(leaf.requires_grad_())
        output, own = call(copies), self.parameters(module)

        def pullback(upstream: Any) -> tuple[dict[str, Any], dict[str, Any]]:
            for leaf in own.values():
                leaf.grad = None
            if getattr(output, "requires_grad", False):
                # Passing the gradient to `backward` would import SymPy, which takes half a second.
                result = output.view_as(output)
                result.register_hook(lambda _: upstream.to(output.dtype))
                result.sum().backward()
            return {n: x.grad for n, x in inputs.items()}, {n: x.grad for n, x in own.items()}

        return output, pullback

    def adopt(self, module: Any) -> Any:
        return module

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        gpus = [] if self.device == "cpu" else [torch.device(self.device)]
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
            yield

    def is_array(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def rearranged(self, native: Any, first: int, second: int) -> Any:
        return native.swapaxes(first, second).clone(memory_format=torch.contiguous_format)

    def overwrite(self, native: Any, values: Any) -> None:
        native.data.copy_(values.detach())

    def holder(self, values: Mapping[str, Array]) -> Any:
        return nn.ParameterDict(
            {name: nn.Parameter(torch.from_numpy(x).float()) for name, x in values.items()}
        )

    @contextmanager
    def constructing(self) -> Iterator[None]:
        # The public switch also imports the compiler, which takes seconds.
        was = torch.are_deterministic_algorithms_enabled()
        warned = torch.is_deterministic_algorithms_warn_only_enabled()
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        sizes: list[int] = []

        def count(module: Any, name: str, parameter: Any) -> None:
            """Its memory is not yet touched, so a model that is too large costs nothing."""
            sizes.append(0 if nn.parameter.is_lazy(parameter) else parameter.numel())
            if sum(sizes) > _MOST_PARAMETERS:
                raise OverflowError(f"it is built with over {_MOST_PARAMETERS:,} parameters")

        try:
            with register_module_parameter_registration_hook(count):
                yield
        finally:
            torch._C._set_deterministic_algorithms(was, warn_only=warned)

    def makes_parameters(self, call: Callable[[], object]) -> bool:
        made: list[str] = []
        with register_module_parameter_registration_hook(lambda _, name, __: made.append(name)):
            call()
        return bool(made)

    def uses(self, module: Any, call: Callable[[], object]) -> list[str]:
        with _Recorder({id(p): name for name, p in self.parameters(module).items()}) as recorder:
            call()
        return recorder.used


class _Recorder(TorchFunctionMode):
    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__()
        self._names, self.used = names, list[str]()

    def __enter__(self) -> "_Recorder":
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(first, torch.Tensor):  # Asking for a shape or a dtype is no use of it.
            given = [*args, *(kwargs or {}).values()]
            flat = [x for g in given for x in (g if isinstance(g, tuple | list) else [g])]
            self.used += [self._names[id(x)] for x in flat if id(x) in self._names]
        return result
