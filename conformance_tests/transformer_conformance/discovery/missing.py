"""What stands in for a global that cannot be loaded, such as a package that is long gone."""

import inspect
import sys
from typing import Any

from transformer_conformance.records.exceptions import Unverifiable


class Missing:
    """It can be named, called and derived from, as a logger or a base class is.

    Computing with it is no fault of the target: it makes the component unverified.
    """

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __getattr__(self, name: str) -> "Missing":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        decorates = len(args) == 1 and (inspect.isfunction(args[0]) or inspect.isclass(args[0]))
        return args[0] if decorates else self

    def __getitem__(self, key: Any) -> "Missing":
        return self

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        """A model's missing base class is most often some library's own `nn.Module`."""
        torch = sys.modules.get("torch")
        alone = all(isinstance(base, Missing) for base in bases) and self is bases[0]
        return (torch.nn.Module,) if torch and alone else ()

    def _refuse(self, *args: Any, **keywords: Any) -> Any:
        raise Unverifiable(self.reason)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), named: Any = None
    ) -> Any:
        given = [*args, *(named or {}).values()]
        raise Unverifiable(next((x.reason for x in given if isinstance(x, cls)), "a missing value"))

    __bool__ = __iter__ = __len__ = __index__ = __array__ = __enter__ = __exit__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __matmul__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmatmul__ = _refuse
