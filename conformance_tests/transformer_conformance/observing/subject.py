"""The user's model on loan. Every call starts from its first state, and it goes back in that."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from transformer_conformance.harness.target_code import target_code
from transformer_conformance.observing.calls import Call, tensors_in
from transformer_conformance.observing.tracing.graph import Graph
from transformer_conformance.observing.tracing.recording import record


class Subject:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.filled: list[str] = []
        """The parameters that hold random values while it is on loan."""
        self._containers: list[tuple[Any, Any]] = []
        self._contents: dict[int, tuple[Tensor, Tensor]] = {}
        self._autocasts = [
            (device, torch.get_autocast_dtype(device))
            for device in ("cpu", "cuda")
            if torch.is_autocast_enabled(device)
        ]

    @contextmanager
    def on_loan(self, seed: int, fills_blanks: bool = True) -> Iterator[None]:
        """In evaluation mode, and with the suite's own arithmetic outside any autocast."""
        with ExitStack() as stack:
            stack.enter_context(seeded(seed))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            for device, _ in self._autocasts:
                stack.enter_context(torch.autocast(device, enabled=False))
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._remember()
            stack.callback(self._restore)
            if fills_blanks:
                stack.enter_context(self._without_blanks())
            yield

    @contextmanager
    def running(self, training: bool = False) -> Iterator[None]:
        """Around anything that runs the model's code."""
        with ExitStack() as stack:
            stack.callback(self._restore)
            for device, dtype in self._autocasts:
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            with target_code():
                self.model.train(training)
                yield

    def run(self, call: Call, training: bool = False, gradients: bool = False) -> list[Tensor]:
        """The tensors of its result. Nothing watches it, so it takes its usual path."""
        arguments, keywords, _ = call.copied()
        with self.running(training), torch.set_grad_enabled(gradients):
            return [x.clone() for _, x in tensors_in(self.model(*arguments, **keywords))]

    def record(self, call: Call, training: bool = False) -> Graph:
        arguments, keywords, tensors = call.copied()

        def results() -> list[Tensor]:
            return [x for _, x in tensors_in(self.model(*arguments, **keywords))]

        with self.running(training):
            graph = record(self.model, results, tensors)
        # Parameters are too large to copy, unless the model turns out to overwrite them.
        steps = (node.step for node in graph.nodes if node.step)
        for name in {old.parameter for step in steps for old in step.writes} - {""}:
            self._keep(self.model.get_parameter(name))
        return graph

    def _remember(self) -> None:
        seen = {id(module) for module in self.model.modules()}

        def visit(value: object, depth: int) -> None:
            if isinstance(value, Tensor):
                if not isinstance(value, nn.Parameter) and value.layout == torch.strided:
                    self._keep(value)
            elif depth and id(value) not in seen and not isinstance(value, ModuleType):
                seen.add(id(value))
                if isinstance(value, dict | list):
                    self._containers.append((value, value.copy()))
                if isinstance(value, dict | list | tuple):
                    for item in value.values() if isinstance(value, dict) else value:
                        visit(item, depth - 1)
                elif not callable(value) and next(tensors_in(value, depth=2), None):
                    visit(vars(value), depth)

        for module in self.model.modules():
            visit(vars(module), 4)

    def _keep(self, x: Tensor) -> None:
        self._contents.setdefault(id(x), (x, x.detach().clone()))

    def _restore(self) -> None:
        for container, content in self._containers:
            if isinstance(container, list):
                container[:] = content
            else:
                container.clear()
                container.update(content)
        for x, content in self._contents.values():
            if x.shape != content.shape:
                x.data = content.clone()
            elif not torch.equal(x, content):
                with torch.inference_mode(x.is_inference()):
                    x.data.copy_(content)

    @contextmanager
    def _without_blanks(self) -> Iterator[None]:
        """A matrix of zeros hides all that comes before it, and uninitialised memory all after."""
        blank = {n: (x, x.data) for n, x in self.model.named_parameters() if _is_blank(x)}
        self.filled = list(blank)
        try:
            for parameter, data in blank.values():
                fan_in = data.shape[-1] if data.ndim > 1 else 1
                parameter.data = torch.randn_like(data) / fan_in**0.5
            yield
        finally:
            for parameter, data in blank.values():
                parameter.data = data


def _is_blank(parameter: Tensor) -> bool:
    if not parameter.is_floating_point() or not parameter.numel():
        return False
    largest = max(abs(float(x)) for x in parameter.detach().aminmax())
    return not largest < 1e6 or (largest < 1e-20 and parameter.squeeze().ndim > 1)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The caller's random state comes back afterwards."""
    states = random.getstate(), np.random.get_state()
    uses_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    devices = range(torch.cuda.device_count()) if uses_cuda else ()
    try:
        with torch.random.fork_rng(devices):
            on_devices = (torch.cuda.default_generators[device] for device in devices)
            for generator in (torch.default_generator, *on_devices):
                generator.manual_seed(seed % 2**63)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
