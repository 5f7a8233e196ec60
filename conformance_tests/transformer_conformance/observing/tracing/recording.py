"""Recording the operations of one call, as PyTorch's dispatcher sees them."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from transformer_conformance.observing.tracing.graph import (
    Graph,
    Node,
    Place,
    Step,
    View,
    flattened,
    mapped,
)
from transformer_conformance.observing.tracing.unfused import UnfusedAttention

_PYTORCH = str(Path(torch.__file__).parent)
_SUITE = str(Path(__file__).parents[2])


def record(
    model: nn.Module, call: Callable[[], Sequence[Tensor]], arguments: Mapping[str, Tensor]
) -> Graph:
    """`call` runs `model` on `arguments`, and gives the tensors of its result."""
    recorder = _Recorder(model, arguments)
    try:
        with torch.no_grad(), _plain_attention(), UnfusedAttention(), recorder:
            results = call()
        views = [recorder.view(x) if _key(x) in recorder.current else None for x in results]
    finally:
        recorder.undo_writes()
    return Graph(recorder.nodes, views)


@contextmanager
def _plain_attention() -> Iterator[None]:
    """Fused paths hide their products, or run in few dtypes. The laws judge those paths."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _key(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def _whole_memory(x: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage())


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module, arguments: Mapping[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[Node] = []
        self.current: dict[int, Node] = {}
        self._parameters = {_key(x): name for name, x in model.named_parameters()}
        self._arguments = {_key(x): name for name, x in arguments.items()}
        self._modules = {id(module): name for name, module in model.named_modules()}
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and operation._can_decompose():
            with self:  # In that mode, `linear` and its like arrive whole.
                return operation.decompose(*args, **kwargs)
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)

        arguments, keywords = mapped(
            lambda x: self.view(x) if isinstance(x, Tensor) else x, (args, kwargs)
        )
        reads = [x for x in flattened((arguments, keywords)) if isinstance(x, View)]
        step = Step(operation, arguments, keywords, self._place(), reads)
        if step.name.endswith("_like") or step.name.startswith("new_"):
            step.reads = []  # They take only a shape from their argument.
        written = {_key(x): x for x in _written_by(operation, args, kwargs)}
        for key in written:
            self._keep_a_copy(self.current[key])

        result = operation(*args, **kwargs)

        for key, x in written.items():
            old = self.current[key]
            step.writes[old] = new = self._add(x, step)
            if len(new.value) == len(old.value):
                new.view = View.onto(new, old.view.of(new.value))
        for index, x in enumerate(flattened(result)):
            if isinstance(x, Tensor) and _key(x) not in self.current:
                step.results[index] = self._add(x, step)
        # Fused kernels have this tag even where their dropout is 0.
        step.is_random = torch.Tag.nondeterministic_seeded in operation.tags and not _is_fused(step)
        return result

    def view(self, x: Tensor) -> View:
        key = _key(x)
        if key not in self.current:
            node = self._add(x, None)
            node.parameter = self._parameters.get(key, "")
            node.argument = self._arguments.get(key, "")
        return View.onto(self.current[key], x)

    def undo_writes(self) -> None:
        """Give back what the call overwrote of the tensors that were there before it."""
        for node in self.current.values():
            if any(node.value.is_set_to(memory) for memory, _ in self._overwritten):
                node.value = node.value.clone()
        for memory, content in self._overwritten:
            memory.copy_(content)

    def _add(self, x: Tensor, step: Step | None) -> Node:
        node = self.current[_key(x)] = Node(_whole_memory(x), len(self.nodes), step)
        node.view = View.onto(node, x)
        self.nodes.append(node)
        return node

    def _keep_a_copy(self, node: Node) -> None:
        with torch.inference_mode(False):
            memory, node.value = node.value, node.value.clone()
        if not node.step:
            self._overwritten.append((memory, node.value))

    def _place(self) -> Place:
        """The innermost module of the model, and the innermost line that is not PyTorch's."""
        module, file, line = None, "", 0
        frame: FrameType | None = sys._getframe(2)
        while frame and (module is None or not file):
            code = frame.f_code
            if not file and not code.co_filename.startswith((_PYTORCH, _SUITE)):
                file, line = Path(code.co_filename).name, frame.f_lineno
            if module is None and code.co_argcount:
                module = self._modules.get(id(frame.f_locals.get(code.co_varnames[0])))
            frame = None if code is record.__code__ else frame.f_back
        return Place(module or "", file, line)


def _written_by(operation: Any, args: Any, kwargs: Any) -> Iterator[Tensor]:
    for index, declared in enumerate(operation._schema.arguments):
        if declared.alias_info and declared.alias_info.is_write:
            given = args[index] if index < len(args) else kwargs.get(declared.name)
            yield from (x for x in flattened(given) if isinstance(x, Tensor))


def _is_fused(step: Step) -> bool:
    return any(declared.name == "dropout_p" for declared in step.operation._schema.arguments)
