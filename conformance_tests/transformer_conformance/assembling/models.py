"""The whole PyTorch models of a target: the outermost definitions in which attention runs."""

import ast
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from transformer_conformance.binding.binder import Binder
from transformer_conformance.binding.recipe import Subject
from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.discovery.execution import was_run
from transformer_conformance.harness.target_code import quiet, step
from transformer_conformance.records.exceptions import Raised, Unverifiable, Violation
from transformer_spec import InputError

if TYPE_CHECKING:
    from transformer_conformance.assembling.assembly import Assembly
    from transformer_conformance.assembling.building import Change

WHOLE = ("transformer", "rotary_decoder")
"""The components that are whole models."""

_PRODUCTS = re.compile(r"(?i) @ |mm\(|matmul|einsum|softmax|attention|attn|transformer")
"""How the libraries spell a product of two activations, or a part that has one."""


@dataclass(frozen=True)
class Found:
    definition: Definition
    assembly: "Assembly"
    component: str
    again: Callable[["Change"], "Assembly"]
    """Makes a second instance."""

    def runs(self, definition: Definition) -> bool:
        return definition is self.definition or was_run(definition, self.assembly.executed)


class Models:
    def __init__(
        self, binder: Binder, context: Sequence[Definition], files: Collection[str]
    ) -> None:
        self._binder, self._context, self._files = binder, context, files
        self.found: list[Found] = []
        self._errors: dict[Definition, Exception] = {}

    def search(self, definitions: Sequence[Definition]) -> None:
        """The outermost first. A function is tried only for a class that nothing else has run."""
        functions = [d for d in definitions if not d.is_class]
        for definition in sorted(definitions, key=lambda d: -len(d.uses)):
            if definition.is_class:
                self._try(definition)
                for builder in (d for d in functions if definition in d.direct_uses):
                    if definition in self._errors and not self.runs(definition):
                        self._try(builder)
        for function in functions:
            if not any(self.runs(used) for used in function.direct_uses if used.is_module):
                self._try(function)

    def runs(self, definition: Definition) -> bool:
        return any(found.runs(definition) for found in self.found)

    def failures(self) -> Iterator[tuple[Definition, Exception]]:
        """The models that nothing could run. A class and its builder are one model."""
        told: set[Definition] = set()
        for definition, error in self._errors.items():
            if self._binder.seems_a_model(definition) and not self.runs(definition):
                if definition not in told and not any(definition in d.uses for d in told):
                    yield definition, error
                told |= {definition, *(d for d in self._errors if definition in d.direct_uses)}

    def has_failed(self, definition: Definition) -> bool:
        return any(definition is failed for failed, _ in self.failures())

    def _try(self, definition: Definition) -> None:
        if self.runs(definition) or definition in self._errors:
            return
        if not (definition.is_module if definition.is_class else _makes_a_module(definition)):
            return
        if not _may_attend(definition):
            return
        if not (subject := self._binder.as_a_model(definition)):
            return
        from transformer_conformance.assembling.assembly import NoModel  # It needs PyTorch.

        subject = replace(subject, configs=[d for d in self._context if d.is_class])
        try:
            with suppress(NoModel):
                assembly = self._assemble(subject)
                component = self._binder.heading(definition, assembly.is_deep)
                again = partial(
                    self._assemble,
                    subject,
                )
                self.found.append(Found(definition, assembly, component, again))
        except InputError:
            raise
        except Exception as error:
            is_finding = isinstance(error, Violation) and not isinstance(error, Raised)
            self._errors[definition] = error if is_finding else _with_the_way_on(definition, error)

    def _assemble(self, subject: Subject, change: "Change" = "") -> "Assembly":
        from transformer_conformance.assembling.assembly import assemble

        name = f"assembling {subject.definition.label}"
        with step(name), quiet(), subject.library.seeded(0):
            return assemble(subject, self._files, change)


def _may_attend(definition: Definition) -> bool:
    """A network of convolutions alone is not worth the search for its input."""
    codes = (part.code for part in (definition, *definition.uses))
    return definition.instance is not None or any(map(_PRODUCTS.search, codes))


def _makes_a_module(function: Definition) -> bool:
    """It returns something, and calls a class of the target's modules or of PyTorch's."""
    nodes = function.nodes
    called = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
    own = {used.name for used in function.direct_uses if used.is_module}
    builds = any(name.rpartition(".")[2] in own or "nn.Transformer" in name for name in called)
    return builds and any(isinstance(node, ast.Return) and node.value for node in nodes)


def _with_the_way_on(definition: Definition, error: Exception) -> Unverifiable:
    own = isinstance(error, Unverifiable | Violation)
    return Unverifiable(
        f"it could not be built and called: {error if own else repr(error)}; build it yourself:\n"
        "from transformer_conformance import verify\n"
        f"model = {definition.name}(...)\n"
        "print(verify(model, example=(...,)))  # the arguments of one call"
    )
