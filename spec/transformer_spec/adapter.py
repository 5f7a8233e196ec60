"""How an implementation presents its components to the suite."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from transformer_spec.config import Config
from transformer_spec.errors import InputError

_Call = TypeVar("_Call", bound=Callable[..., Any], covariant=True)
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Block(Generic[_Call]):
    """A component that has parameters or a training mode.

    The suite casts `module`, switches its mode and overwrites its parameters. `weights` returns
    them under the spec's names and in the spec's shapes; it may transpose, slice, reshape and
    concatenate, and the suite works out the way back. Without it, the module's own names are used.
    """

    module: Any
    call: _Call
    weights: Callable[[], Mapping[str, Any]] | None = None
    loss: Callable[..., Any] | None = None
    """For a whole model: (source, target, smoothing) to the loss that it trains on."""
    trained: tuple[Config, Mapping[str, Any]] | None = None
    """For a checkpoint: its size, and its weights as NumPy arrays under the spec's names."""


@dataclass(frozen=True)
class WholeModel:
    """A PyTorch module and one call of it, which is all that the suite needs to observe it."""

    module: Any
    example: object
    """A tuple of arguments, or a dict of keywords."""
    is_published: bool = False
    """Whether the model is the authority on its own constants."""


class Adapter:
    """A set of components. Decorate a function that bears a component's name with `component`.

    `dtypes` are those the implementation claims to support: wrong values in one of them fail,
    where trouble in any other only makes the component fragile.
    """

    def __init__(
        self, library: Literal["numpy", "torch", "triton", "jax"], *, dtypes: Sequence[str] = ()
    ) -> None:
        self.library, self.dtypes = library, tuple(dtypes)
        self.components: dict[str, Callable[..., Any]] = {}
        self.models: dict[str, WholeModel] = {}
        """Those that are observed, by the component that each is reported as."""

    def component(self, function: _Function) -> _Function:
        if function.__name__ in self.components:
            raise InputError(f"the adapter defines {function.__name__} twice")
        self.components[function.__name__] = function
        return function
