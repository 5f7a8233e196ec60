"""Whether a file is an adapter's, which alone is run whole. Finding that out runs none of it."""

import ast
import inspect

from transformer_conformance.discovery.project import Source
from transformer_spec import Adapter


def holds_adapter(source: Source, attribute: str, seen: tuple[Source, ...] = ()) -> bool:
    """It makes one, or it imports one, or a function that makes one, under a telling name."""
    if source in seen or source.definition(attribute):
        return False
    if _makes_adapter(source):
        return True
    for name in [n for n in source.binders if n == attribute or n.lower().endswith("adapter")]:
        if home := source.home_of(name):
            if holds_adapter(home, "", (*seen, source)):
                return True
        elif all(isinstance(s, ast.Import | ast.ImportFrom) for s in source.binders[name]):
            value = source.lookup(name)  # It is installed, so only that import runs.
            beside = vars(inspect.getmodule(value) or inspect).values()
            if isinstance(value, Adapter) or any(other is Adapter for other in beside):
                return True
    return False


def _makes_adapter(source: Source) -> bool:
    names = {name: source.package_of(name) for name in source.binders}
    mentioned = any(
        (isinstance(node, ast.alias) and node.name in ("Adapter", "*"))
        or (isinstance(node, ast.Attribute) and node.attr == "Adapter")
        for node in source.nodes
    )
    packages = {*names.values(), *((star.module or "") for star in source.stars)}
    return "transformer_adapters" in packages or (mentioned and "transformer_spec" in packages)
