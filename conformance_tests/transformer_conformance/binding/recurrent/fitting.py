"""Choosing among conventions by how well the reference explains the output under each.

A convention only renames and rearranges, so none can turn wrong code into right code. Faults count
as explanations, or the convention of faulty code could not be found.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from transformer_conformance.binding.attempts import Binding, Failures
from transformer_conformance.binding.entries import entry_for, refusals
from transformer_conformance.binding.recipe import Built, Recipe
from transformer_conformance.checks import COMPONENTS
from transformer_conformance.faults import FAULTS
from transformer_conformance.harness.interface import CONFIG_FIELDS, with_signature
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.oracle.evaluation import Oracle
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import DTYPES, Array
from transformer_conformance.records.exceptions import Raised
from transformer_spec import Block, Config
from transformer_spec.variants import VARIANTS

BATCH, LENGTH, WIDTH = 3, 5, 7
SIZE = Config(layers=1, d_model=WIDTH, heads=1, dropout=0.0, vocab_size=23)
REAL = np.arange(LENGTH) < np.array([[3], [LENGTH], [2]])

Misfit = tuple[float, int]
"""The relative distance, which is 0 within rounding, and the number of faults that it takes."""
EXACT: Misfit = (0.0, 0)
_ROUNDING = 1e-4
_UNEXPLAINED = (
    "its output differs from the reference, and no catalogued fault explains how; recurrent "
    "models vary, so write an adapter to have it judged"
)


@cache
def _oracles(name: str, settled: tuple[tuple[str, str], ...]) -> list[Oracle]:
    component, options = COMPONENTS[name], [dict(settled)]
    for variant in (variant for search in component.searches for variant in search.variants):
        options = [{**o, variant: value} for value in VARIANTS[variant].values for o in options]
    faults = [f for f in FAULTS.values() if f.part in (name, *component.parts)]
    forms = [(), *(form for fault in faults for form in fault.forms)]
    return [Oracle(component.formula, choices, form) for form in forms for choices in options]


def misfit(component: str, case: Case, got: Array, **settled: str) -> Misfit:
    best = math.inf, 0
    for oracle in _oracles(component, tuple(settled.items())):
        with suppress(ValueError, IndexError, KeyError):
            expected, judged = oracle.output(case), case.judged(got)
            both_nan = np.isnan(expected) & np.isnan(judged)
            error, size = (np.linalg.norm(x[~both_nan]) for x in (expected - judged, judged))
            distance = float(error / size)
            if distance < _ROUNDING:
                return 0.0, len(oracle.faults)
            if distance < best[0]:
                best = distance, len(oracle.faults)
    return best


def native(built: Built, values: Array) -> Any:
    return built.library.array(values, DTYPES[built.library.dtypes[0]])


def tried(failures: Failures, built: Built, run: Callable[[], Any]) -> Array | None:
    """The output in evaluation mode, unless it raises or none of it is finite."""
    library = built.library
    try:
        with target_code(), library.mode(built.module, training=False, gradients=True):
            output = library.numpy(run())
    except Raised as error:
        failures.note(built.recipe, error, built.recipe.guessed)
        return None
    return output if np.isfinite(output).any() else None


def own_weights(built: Built) -> dict[str, Array]:
    return {n: built.library.numpy(p) for n, p in built.library.parameters(built.module).items()}


def load(built: Built, values: Mapping[str, Array]) -> None:
    built.library.load(built.module, values, DTYPES[built.library.dtypes[0]])


def randomise(built: Built) -> None:
    rng = np.random.default_rng(1)
    load(built, {n: 0.4 * rng.standard_normal(x.shape) for n, x in own_weights(built).items()})


def block(
    built: Built, call: Any, used: Iterable[str], named: Callable[[], Mapping[str, Any]]
) -> Block[Any]:
    own = built.library.parameters(built.module)
    for name in own.keys() - set(used):
        built.library.freeze(own[name])
    return Block(built.module, call, named)


def binding(
    recipe: Recipe, component: str, build: Callable[[Config], Block[Any]], called: str, **more: Any
) -> Binding:
    def make(**values: Any) -> Block[Any]:
        with refusals():
            return build(replace(SIZE, **values))

    fields = sorted((recipe.taken & CONFIG_FIELDS) - {"vocab_size", "heads"} | {"d_model"})
    maker = with_signature(make, fields)
    return Binding(
        entry_for(recipe, component, maker, called, tentative=_UNEXPLAINED, **more), recipe
    )
