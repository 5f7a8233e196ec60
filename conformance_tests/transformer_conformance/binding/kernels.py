"""Kernels: the wrapper of a launch, or an `autograd.Function`, is bound as one function."""

import functools
import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from inspect import Parameter
from typing import Any

from transformer_conformance.binding.attempts import Binding
from transformer_conformance.binding.kernel_limits import first_accepted, with_limits
from transformer_conformance.binding.recipe import Subject, Value
from transformer_conformance.binding.sizes import Sizes
from transformer_conformance.discovery.kinds import ATTENDING
from transformer_conformance.libraries.kernel_library import KernelLibrary
from transformer_conformance.records.exceptions import Unverifiable
from transformer_spec import Config, InputError

_WITH_LIMITS = (ATTENDING, "softmax")


class _OwnSettings(Sizes):
    """A kernel's globals, such as BLOCK_SIZE, are sizes of tiles and not of a model."""

    def replaces(self, name: str) -> bool:
        return self.role_of(name) == "device" or name in self._pinned


@dataclass(frozen=True)
class _Kernel(Subject):
    library: KernelLibrary
    chosen: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The sizes of `held` that the user gave."""

    def sizes(self, config: Config, taken: set[str], extra: Any) -> Sizes:
        return _OwnSettings(config, self.kind, self.library.device, self.pinned, taken, extra)

    def options(self, parameter: Parameter) -> list[Value] | None:
        is_a_tile = type(parameter.default) is int and parameter.default > 1
        return (
            None if is_a_tile and parameter.name not in self.pinned else super().options(parameter)
        )

    def load(self, sizes: Sizes) -> Any:
        with self.library.hosting():
            loaded = super().load(sizes)
        function = _applying(loaded) if inspect.isclass(loaded) else loaded

        @functools.wraps(function)
        def hosted(*args: Any, **keywords: Any) -> Any:
            with self.library.hosting():
                return function(*args, **keywords)

        return hosted

    def finished(self, binding: Binding) -> Binding:
        entry = replace(binding.entry, host=self.library)
        if entry.component in ("attention", "softmax"):
            entry = with_limits(entry, self, self.library, self.chosen)
        self.library.is_judged = True
        return replace(binding, entry=entry)


def _applying(kernel: Any) -> Any:
    """An `autograd.Function` as a function of the arguments of its `forward`."""
    takes_context = not any("setup_context" in vars(base) for base in kernel.__mro__[:1])
    parameters = list(inspect.signature(kernel.forward).parameters.values())[takes_context:]
    signature = inspect.Signature(parameters)

    def apply(*args: Any, **keywords: Any) -> Any:
        given = signature.bind(*args, **keywords)
        given.apply_defaults()
        return kernel.apply(*given.args)

    vars(apply)["__signature__"] = signature
    return apply


def as_kernel(subject: Subject, tools: Collection[str], device: str | None) -> Subject:
    """With a library that hosts it, set to a dtype and to sizes that it accepts."""
    try:
        library = KernelLibrary(device, tools)
    except InputError as error:  # The target's other code can still be judged.
        raise Unverifiable(str(error)) from error
    library.is_judged = False
    function = replace(subject.definition, is_class=False)
    kernel = _Kernel(
        **{**vars(subject), "definition": function, "library": library}, chosen=subject.held
    )
    return first_accepted(kernel, library) if subject.kind in _WITH_LIMITS else kernel
