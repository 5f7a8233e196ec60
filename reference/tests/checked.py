"""The reference, with every call checked against its jaxtyping shapes."""

import inspect
from functools import cache

from beartype import beartype
from jaxtyping import jaxtyped

from transformer_reference.substitution import MODULES, Reference

FUNCTIONS = [
    name
    for module in MODULES
    for name, value in vars(module).items()
    if inspect.isfunction(value) and value.__module__ == module.__name__
]

_with_shapes = cache(jaxtyped(typechecker=beartype))

ref = Reference(
    (name, lambda _, paper, *args, **keywords: _with_shapes(paper)(*args, **keywords))
    for name in FUNCTIONS
)
