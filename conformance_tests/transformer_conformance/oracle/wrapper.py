"""The base of the array stand-ins that the unchanged reference is run on."""

from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

STEPS = {np.equal, np.less_equal, np.greater_equal, np.floor, np.sort, np.argsort}
"""Their results are plain arrays: a case is judged only where rounding cannot move them."""


class Wrapper(NDArrayOperatorsMixin):
    """Not an ndarray subclass, which `where` and `asarray` would silently strip."""

    value: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @property
    def dtype(self) -> np.dtype[np.float64]:
        return np.dtype(np.float64)

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    def swapaxes(self, first: int, second: int) -> Any:
        raise NotImplementedError

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"{type(self).__name__} would be lost in a plain array")


def plain(x: Any) -> Any:
    """The array inside any number of wrappers."""
    while isinstance(x, Wrapper):
        x = x.value
    return x
