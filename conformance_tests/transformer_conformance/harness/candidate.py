"""One component of the implementation under test, called with NumPy arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from transformer_conformance.harness.interface import (
    CONFIG_FIELDS,
    read_fields,
    read_interface,
    switches_left,
)
from transformer_conformance.harness.parameter_shapes import fitted, shape_fault
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.harness.weight_map import WeightMap
from transformer_conformance.libraries.base import Library
from transformer_conformance.oracle.evaluation import Formula
from transformer_conformance.records.cases import ANY_SIZE, Case
from transformer_conformance.records.dtypes import Array, DType
from transformer_conformance.records.exceptions import Raised, Unverifiable, Violation
from transformer_conformance.records.target_component import TargetComponent
from transformer_spec import Block, Config
from transformer_spec.variants import Choices

SAMPLE = Config(layers=1, d_model=8, d_ff=32, heads=2, d_k=4, d_v=4, vocab_size=11, max_length=32)
"""A size that every implementation can be built at."""


@dataclass(frozen=True)
class Path:
    """A way of calling that may select other code, and must not change the result."""

    name: str
    training: bool = False
    gradients: bool = True
    keyword: str | None = None


EVALUATION = Path("in evaluation mode")
TRAINING = Path("in training mode", training=True)
NO_GRADIENTS = Path("in evaluation mode without gradients", gradients=False)
WEIGHTS = Path("when the attention weights are requested", keyword="need_weights")
CACHED = Path("one position at a time", gradients=False, keyword="cached")
CHUNKED = Path("three positions at a time", gradients=False, keyword="chunked")
OTHER_BACKEND = Path("with the other attention back end", keyword="other_backend")

_FLAGS = ("causal", "need_weights", "cached", "chunked", "other_backend", "grouped")


def call_block(block: Block[Any], case: Case, arity: int, keywords: Mapping[str, Any]) -> Any:
    """The last argument fills any further places: self-attention passes one array three times."""
    arguments = list(case.arguments.values())
    arguments += arguments[-1:] * (arity - len(arguments))
    return block.call(*arguments[:arity], **keywords)


@dataclass(frozen=True, kw_only=True)
class ComponentForm:
    """How a component is built and called, and its formula. `Component` adds the checks."""

    name: str
    formula: Formula
    draw: Callable[[Any], Case]
    sight: Callable[[Any, Case], Mapping[str, Array]] | None = None
    """This and `draw` take a `Trial`. `Component` gives their full types and meanings."""

    fields: tuple[str, ...] | None = None
    """For a Block, the fields of Config that its builder must take. None for a plain function."""
    fewest_arguments: int | None = None
    invoke: Callable[[Block[Any], Case, int, Mapping[str, Any]], Any] = call_block
    fit: Callable[["Candidate", Config], Config] | None = None
    """Reads the fields that a builder does not take from what it built; by default, as sizes."""
    structure: Callable[["Candidate"], Choices] | None = None
    """The variants that its signature or its parameters settle, beyond the optional parameters."""
    keeps_weights: bool = False
    """It is a trained model, which the suite neither resizes nor overwrites."""


class Candidate:
    def __init__(
        self,
        component: ComponentForm,
        entry: TargetComponent,
        library: Library,
        held: Mapping[str, Sequence[int]] = {},
        thrifty: bool = False,
    ) -> None:
        """`held` gives the only sizes of some axes. `thrifty` asks for few shapes of cases."""
        self.held, self.thrifty = {**entry.held, **held}, thrifty
        if isinstance(entry.make, Exception):
            raise entry.make
        self.component, self.library, self.entry, self._make = component, library, entry, entry.make
        self.repeatable: dict[Path, bool] = {}
        self._maps: dict[Config, WeightMap] = {}
        needed = () if entry.name else component.fields or ()
        self._taken = () if component.fields is None else read_fields(entry.make, needed)
        self.fields = CONFIG_FIELDS if "config" in self._taken else frozenset(self._taken)
        heads = held.get("heads", [SAMPLE.heads])[0] if "heads" in self.fields else entry.heads
        d_k = held.get("d_k", [max(2, held.get("d_model", [SAMPLE.d_model])[0] // heads)])[0]
        sample = replace(
            SAMPLE, heads=heads, d_model=heads * d_k, d_k=d_k, d_v=d_k, d_ff=4 * heads * d_k
        )
        block = self.build(sample)
        self.interface = read_interface(component.name, block.call, component.fewest_arguments)
        self.ignored = switches_left(block.call, self.interface.keywords, self.interface.arity)
        """The optional arguments of the adapter's functions that the protocol does not know."""
        if component.fields is not None:
            self.ignored += switches_left(entry.make, self._taken)
        self.has_loss = block.loss is not None
        self.has_modes = library.has_modes(block.module)
        self.parameter_names = tuple(self.weight_map(sample).shapes)
        self.flaw = entry.flaw
        """How its parameters differ from the spec's, if they do at every size."""
        self.unmatched = bool(entry.unmatched or entry.flaw)
        """Whether the reference cannot be given its weights."""
        if component.keeps_weights:
            self.unmatched = not block.trained
        elif not self.unmatched:
            self.flaw = self.parameter_fault(self.fitted(sample)) or ""
            self.unmatched = bool(self.flaw)

    def fitted(self, config: Config) -> Config:
        if self.unmatched:
            return config
        if self.component.fit:
            return self.component.fit(self, config)
        return fitted(config, self.weight_map(config).shapes, self.fields)

    def parameter_fault(self, config: Config) -> str | None:
        structure = self.component.structure(self) if self.component.structure else {}
        shapes = self.weight_map(config).shapes
        return shape_fault(self.component.name, config, shapes, {**structure, **self.entry.settled})

    def takes(self, *keywords: str) -> bool:
        """Whether its call takes any of these keywords."""
        return not self.interface.keywords.isdisjoint(keywords)

    def build(self, config: Config) -> Block[Any]:
        if self.component.fields is None:
            return Block(None, self._make)
        values = {
            name: config if name == "config" else getattr(config, name) for name in self._taken
        }
        with target_code():
            block = self._make(**values)
        if not isinstance(block, Block):
            raise Unverifiable(
                f"the adapter's function returns {type(block).__name__}; "
                "it should return Block(module, call, weights)"
            )
        return block

    def weight_map(self, config: Config) -> WeightMap:
        if config not in self._maps:
            block = self.build(config)
            try:
                with target_code():
                    self._maps[config] = WeightMap(block, self.library)
            except Raised as error:
                raise Unverifiable(f"the adapter's weights {error.message}") from error
        return self._maps[config]


class Instance:
    """A candidate built at one case's size, holding that case's parameters."""

    def __init__(self, candidate: Candidate, case: Case, dtype: DType) -> None:
        self.candidate, self.dtype, self.library = candidate, dtype, candidate.library
        self._map, self.block = candidate.weight_map(case.config), candidate.build(case.config)
        with target_code():
            self.library.load(self.block.module, self._map.to_module(case.weights), dtype)

    def natives(self, case: Case) -> dict[str, Any]:
        return {
            name: self.library.array(x, self.dtype, strided=case.strided and name in case.arguments)
            for name, x in case.arrays().items()
        }

    def call(self, case: Case, natives: dict[str, Any], path: Path = EVALUATION) -> Any:
        """The implementation's own result."""
        interface, called = self.candidate.interface, case.changed(natives)
        keywords = {name: False if name in _FLAGS else None for name in interface.required}
        keywords |= {**called.keywords, **({path.keyword: True} if path.keyword else {})}
        mode = self.library.mode(
            self.block.module, training=path.training, gradients=path.gradients
        )
        with target_code(_excuse(case)), mode:
            return self.candidate.component.invoke(self.block, called, interface.arity, keywords)

    def read(self, native: Any, shape: tuple[int, ...]) -> Array:
        if isinstance(native, tuple):
            raise Unverifiable("it returns a tuple; make the adapter return the output alone")
        try:
            output = self.library.numpy(native)
        except (TypeError, ValueError) as error:
            raise Violation(f"returns {type(native).__name__}, not an array") from error
        if len(output.shape) != len(shape) or any(
            size not in (own, ANY_SIZE) for own, size in zip(output.shape, shape, strict=True)
        ):
            raise Raised("returns the wrong shape", f"got {output.shape}, expected {shape}")
        return output

    def gradients(
        self, case: Case, upstream: Array, path: Path = EVALUATION
    ) -> tuple[Array, dict[str, Array]]:
        """The output, and the gradient of Σ(output · upstream). What is not reached gets zeros."""
        library, natives = self.library, self.natives(case)
        inputs = {
            name: natives[name] for name in sorted(case.leaves().keys() & case.arguments.keys())
        }
        native, pullback = library.differentiate(
            self.block.module, inputs, lambda given: self.call(case, {**natives, **given}, path)
        )
        output = self.read(native, upstream.shape)
        with target_code(_excuse(case)):
            of_inputs, of_own = pullback(library.array(upstream, self.dtype, strided=case.strided))

        def read(leaves: Mapping[str, Any], found: Mapping[str, Any]) -> dict[str, Array]:
            return {
                name: np.zeros(tuple(x.shape))
                if found[name] is None
                else library.numpy(found[name])
                for name, x in leaves.items()
            }

        own = self._map.to_spec(read(library.parameters(self.block.module), of_own))
        return case.judged(output), read(inputs, of_inputs) | own


def _excuse(case: Case) -> str:
    return "the arrays were not contiguous" if case.strided else ""
