"""Flax and Keras modules as plain functions of one dictionary of parameters."""

import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import jax

from transformer_conformance.records.exceptions import Unverifiable

Arrays = dict[str, Any]
_Apply = Callable[[Arrays, tuple[Any, ...], dict[str, Any]], Any]


class Hosted:
    """It runs in evaluation mode. A Linen or Keras module has no arrays until its first call."""

    def __init__(self, method: Any, apply: _Apply) -> None:
        self.arrays: Arrays = {}
        self.__signature__, self._apply = inspect.signature(method), apply

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._apply(self.arrays, args, keywords)


def hosted(module: Any) -> Any:
    """Any other object is left as it is."""
    for package, base, host in (
        ("flax.nnx", "Module", _nnx),
        ("flax.linen", "Module", _linen),
        ("keras", "Layer", _keras),
    ):
        if package in sys.modules and isinstance(module, getattr(sys.modules[package], base)):
            return host(module)
    return module


def _name(path: Any) -> str:
    return ".".join(map(str, path))


def _nnx(module: Any) -> Hosted:
    from flax import nnx

    module.eval()
    graph, state, rest = nnx.split(module, nnx.Param, ...)
    flat = nnx.to_flat_state(state)

    def apply(arrays: Arrays, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        own = nnx.from_flat_state({path: nnx.Param(arrays[_name(path)]) for path, _ in flat})
        return nnx.merge(graph, own, rest, copy=True)(*args, **keywords)

    host = Hosted(module, apply)
    host.arrays.update({_name(path): variable[...] for path, variable in flat})
    return host


def _linen(module: Any) -> Hosted:
    from flax.traverse_util import flatten_dict, unflatten_dict

    others: list[Any] = []

    def apply(arrays: Arrays, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not others:
            variables = dict(module.init(jax.random.key(0), *args, **keywords))
            arrays.update(flatten_dict(variables.pop("params", {}), sep="."))
            others.append(variables)
        variables = {"params": unflatten_dict(arrays, sep="."), **others[0]}
        return module.apply(variables, *args, **keywords)

    return Hosted(module, apply)


def _keras(layer: Any) -> Hosted:
    import keras

    if keras.backend.backend() != "jax":
        raise Unverifiable("Keras code is checked on its JAX back end; set KERAS_BACKEND=jax")
    variables: Arrays = {}
    first = next(iter(inspect.signature(layer.call).parameters))

    def apply(arrays: Arrays, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        keywords = dict(keywords)
        args = args or (keywords.pop(first),)
        if not variables:
            layer(*args, **keywords)
            # Keras numbers its layers across the whole process, so places give the names.
            owners = list(dict.fromkeys(v.path.rpartition("/")[0] for v in layer.trainable_weights))
            for variable in layer.trainable_weights:
                owner, _, leaf = variable.path.rpartition("/")
                kind = re.sub(r"_\d+$", "", owner.rpartition("/")[2])
                variables[f"{kind}_{owners.index(owner)}.{leaf}"] = variable
            arrays.update({name: variable.value for name, variable in variables.items()})
        with keras.StatelessScope([(variables[name], x) for name, x in arrays.items()]):
            return layer(*args, **keywords)

    return Hosted(layer.call, apply)
