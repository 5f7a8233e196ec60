"""JAX code. A module is a nest of objects that holds arrays, as in NumPy, or Flax's or Keras's."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from transformer_conformance.libraries.base import Pullback
from transformer_conformance.libraries.hosting import Hosted, hosted
from transformer_conformance.libraries.numpy_library import NumPyLibrary, Slot, walk
from transformer_conformance.records.dtypes import Array, DType
from transformer_conformance.records.exceptions import Unverifiable
from transformer_spec import InputError

os.environ.setdefault("KERAS_BACKEND", "jax")


class JaxLibrary(NumPyLibrary):
    name = "jax"
    namespace: Any = jnp
    dtypes: tuple[str, ...] = ("float32",)
    differentiable = True
    runs_kernels = False
    compiles = True

    def __init__(self, device: str | None) -> None:
        self.device = device or "cpu"
        platform, _, index = self.device.partition(":")
        try:
            self._device = jax.devices(platform)[int(index or 0)]
        except (RuntimeError, IndexError, ValueError) as error:
            raise InputError(f"no device {self.device!r}; JAX finds {jax.devices()}") from error

    def array(self, values: Array, dtype: DType, *, strided: bool = False) -> Any:
        if dtype.name == "float64" and not jax.config.read("jax_enable_x64"):
            raise Unverifiable("JAX has float64 only with JAX_ENABLE_X64=1")
        return jax.device_put(super().array(values, dtype), self._device)

    def numpy(self, native: Any) -> Array:
        if not isinstance(native, jax.Array):
            return super().numpy(native)
        try:
            return np.array(jax.lax.stop_gradient(native) if _is_traced(native) else native, float)
        except jax.errors.TracerArrayConversionError:
            return np.zeros(native.shape)  # `uses` follows the operations, and has no values.

    def dtype_name(self, native: Any) -> str:
        return str(native.dtype) if self.is_array(native) else super().dtype_name(native)

    def is_array(self, value: Any) -> bool:
        return isinstance(value, jax.Array | np.ndarray)

    def adopt(self, module: Any) -> Any:
        return hosted(module)

    def slots(self, module: Any) -> Iterator[Slot]:
        for name, holder, key in walk(module.arrays if isinstance(module, Hosted) else module):
            if self.is_array(holder[key]) and jnp.issubdtype(holder[key].dtype, jnp.floating):
                yield name, holder, key

    def load(self, module: Any, values: Mapping[str, Array], dtype: DType) -> None:
        own = {name: self.numpy(x) for name, x in self.parameters(module).items()}
        first = {id(x): name for name, x in reversed(self.parameters(module).items())}
        tied = {first[id(self.parameters(module)[name])]: x for name, x in values.items()}
        self._put(module, {n: self.array(tied.get(n, own[n]), dtype) for n in first.values()})

    def has_modes(self, module: Any) -> bool:
        return not isinstance(module, Hosted) and super().has_modes(module)

    def overwrite(self, native: Any, values: Any) -> None:
        """Does nothing, since JAX arrays cannot change."""

    def differentiate(
        self, module: Any, inputs: Mapping[str, Any], call: Callable[[Mapping[str, Any]], Any]
    ) -> tuple[Any, Pullback]:
        def function(inputs: Mapping[str, Any], parameters: Mapping[str, Any]) -> Any:
            with self._holding(module, parameters):
                return call(inputs)

        output, pullback = jax.vjp(function, dict(inputs), self.parameters(module))
        return output, lambda upstream: pullback(upstream.astype(output.dtype))

    def uses(self, module: Any, call: Callable[[], object]) -> list[str]:
        own = self.parameters(module)

        def function(*parameters: Any) -> None:
            with self._holding(module, dict(zip(own, parameters, strict=True))):
                call()

        program = jax.make_jaxpr(function)(*own.values()).jaxpr
        return list(_read_by(program, list(own)))

    def _put(self, module: Any, values: Mapping[str, Any]) -> None:
        """Slots that hold one array, as tied weights do, all take the value of the first."""
        new: dict[int, Any] = {}
        for name, holder, key, old in [(*slot, slot[1][slot[2]]) for slot in self.slots(module)]:
            holder[key] = new.setdefault(id(old), values.get(name))

    @contextmanager
    def _holding(self, module: Any, values: Mapping[str, Any]) -> Iterator[None]:
        before = [(holder, key, holder[key]) for _, holder, key in self.slots(module)]
        self._put(module, values)
        try:
            yield
        finally:
            for holder, key, old in before:
                holder[key] = old


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def _read_by(program: Any, names: Sequence[str | None]) -> Iterator[str]:
    """The named inputs of a jaxpr, each time that an operation reads one."""
    known = dict(zip(map(id, program.invars), names, strict=True))
    for equation in program.eqns:
        given = [known.get(id(variable)) for variable in equation.invars]
        inner = getattr(equation.params.get("jaxpr"), "jaxpr", None)
        if inner and len(inner.invars) == len(given):
            yield from _read_by(inner, given)
        else:
            yield from filter(None, given)
