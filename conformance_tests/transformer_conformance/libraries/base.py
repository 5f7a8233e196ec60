"""What the suite needs from an array library."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from transformer_conformance.records.dtypes import Array, DType

Pullback = Callable[[Any], tuple[Mapping[str, Any], Mapping[str, Any]]]
"""To the gradients of the inputs and of the parameters; None for one that is not reached."""


class Library(Protocol):
    name: str
    namespace: Any
    """The module that has `concatenate`, `log` and the like."""
    device: str
    dtypes: tuple[str, ...]
    """Those tried by default. Code in this library is taken to claim the first."""
    differentiable: bool
    runs_kernels: bool
    """Whether the laws of kernels apply."""
    compiles: bool
    """Whether each new shape is costly, so that cases should share a few."""

    def array(self, values: Array, dtype: DType, *, strided: bool = False) -> Any:
        """A native copy. Real numbers take `dtype`; ids and masks keep their kind."""

    def numpy(self, native: Any) -> Array:
        """A float64 copy. Raises TypeError or ValueError if `native` is no array or number."""

    def dtype_name(self, native: Any) -> str: ...

    def parameters(self, module: Any) -> dict[str, Any]:
        """The module's arrays, by its own names for them."""

    def is_trainable(self, parameter: Any) -> bool:
        """Whether the library marks it as one that an optimiser would change."""

    def freeze(self, parameter: Any) -> None:
        """Mark it as one that no optimiser would change."""

    def load(self, module: Any, values: Mapping[str, Array], dtype: DType) -> None:
        """Cast the module, and overwrite the named parameters."""

    def has_modes(self, module: Any) -> bool:
        """Whether the module can be switched between training and evaluation."""

    def mode(
        self, module: Any, *, training: bool, gradients: bool
    ) -> AbstractContextManager[Any]: ...

    def differentiate(
        self, module: Any, inputs: Mapping[str, Any], call: Callable[[Mapping[str, Any]], Any]
    ) -> tuple[Any, Pullback]:
        """The result of `call` on `inputs`, and the way back from its gradient."""

    def adopt(self, module: Any) -> Any:
        """What stands for a module that binding has built."""

    def seeded(self, seed: int) -> AbstractContextManager[Any]:
        """Seed the library's global generator, and restore it afterwards."""

    def is_array(self, value: Any) -> bool: ...

    def rearranged(self, native: Any, first: int, second: int) -> Any:
        """A contiguous copy with two axes swapped."""

    def overwrite(self, native: Any, values: Any) -> None:
        """In place, and unseen by the backward pass."""

    def holder(self, values: Mapping[str, Array]) -> Any:
        """A module that holds these parameters, and gives each when indexed by its name."""

    def constructing(self) -> AbstractContextManager[Any]:
        """Where the library can, memory that is left uninitialised holds NaN."""

    def uses(self, module: Any, call: Callable[[], object]) -> list[str]:
        """The names of the module's parameters, each time that `call` computes with one."""

    def makes_parameters(self, call: Callable[[], object]) -> bool:
        """Whether `call` creates any, as far as the library can tell."""
