"""The floating-point formats that are judged."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class DType:
    name: str
    roundoff: float
    underflow: float
    """What a result near zero may lose: a subnormal's step, or all where hardware flushes."""
    largest: float

    @property
    def numpy(self) -> Any:
        # Importing ml_dtypes takes over half a second, and many runs never need it.
        return getattr(np if hasattr(np, self.name) else import_module("ml_dtypes"), self.name)

    def round(self, values: Array) -> Array:
        """The nearest values of this format, as float64. Ids and masks pass through."""
        if values.dtype.kind != "f":
            return values
        if self.name == "bfloat16":
            # Eight bits, in the range of float32. This spares a worker the import of ml_dtypes.
            step = np.ldexp(1.0, np.maximum(np.frexp(values)[1], -125) - 8)
            return np.asarray(np.rint(values / step) * step, np.float32).astype(np.float64)
        return values.astype(self.numpy).astype(np.float64)


FLOAT32 = DType("float32", 2.0**-24, 2.0**-126, 3.4e38)

DTYPES = {
    dtype.name: dtype
    for dtype in (
        FLOAT32,
        # Correct float64 code often holds a float32 constant or table, so it gets that budget.
        DType("float64", FLOAT32.roundoff, FLOAT32.underflow, FLOAT32.largest),
        DType("bfloat16", 2.0**-8, 2.0**-126, 3.3e38),
        DType("float16", 2.0**-11, 2.0**-24, 65504.0),
    )
}


def judged_as(dtype: str | None) -> DType:
    """A component that takes no arrays has the budget of float32."""
    return DTYPES[dtype] if dtype else FLOAT32
