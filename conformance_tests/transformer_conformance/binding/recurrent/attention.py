"""Bahdanau's and Luong's attention."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.binding.attempts import Binding, Failures, NoComponent
from transformer_conformance.binding.mask_forms import PER_KEY
from transformer_conformance.binding.pins import mask_advice
from transformer_conformance.binding.recipe import Built, Recipe, Subject, recipes
from transformer_conformance.binding.recurrent import fitting
from transformer_conformance.binding.recurrent.attention_call import (
    AttentionCall,
    Unlike,
    attention_calls,
    takes_mask,
)
from transformer_conformance.binding.recurrent.attention_weights import (
    Arrangement,
    arranged,
    arrangements,
)
from transformer_conformance.binding.recurrent.fitting import BATCH, LENGTH, SIZE, WIDTH, Misfit
from transformer_conformance.checks.alignment import read_attention
from transformer_conformance.discovery.kinds import NAMED_ALIGNING, words
from transformer_conformance.harness.interface import with_signature
from transformer_conformance.harness.parameter_shapes import shape_fault
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Raised, Unverifiable
from transformer_spec import Block, Config

_SPELLINGS = {
    "general": ("general", "bilinear"),
    "concat": ("concat", "mlp", "additive", "bahdanau"),
    "dot": ("dot",),
}
_RECIPES, _QUERIES, _STEP = 4, 2, 1


@dataclass(frozen=True)
class _Fit:
    """How one score of the module is called, and where its weights are."""

    spelling: str
    call: AttentionCall
    ratio: int
    """The memory's width over the query's."""
    used: frozenset[str] = frozenset()
    pieces: Arrangement = ()
    config: Config = SIZE
    misfit: Misfit = fitting.EXACT


def bind_alignment(subject: Subject) -> Binding:
    failures = Failures(subject)
    try:
        for recipe in itertools.islice(recipes(subject), _RECIPES):
            if fits := _fits(failures, recipe):
                return _binding(recipe, fits)
    except Unlike:
        if subject.pin.component or re.search(NAMED_ALIGNING, words(subject.definition.name)):
            raise
        raise NoComponent("not in the spec") from None
    raise failures.verdict()


def _fits(failures: Failures, recipe: Recipe) -> dict[str, _Fit]:
    """For each score that the constructor can be asked for, or for its only one."""
    definition = recipe.subject.definition
    code = " ".join(part.code for part in (definition, *definition.uses))
    spelled = [word for words in _SPELLINGS.values() for word in words if repr(word) in code]
    fits: dict[str, _Fit] = {}
    for spelling in spelled if "score" in recipe.arguments.values() else ["general"]:
        try:
            built = recipe.build(SIZE, score=spelling)
        except Raised as error:
            failures.note(recipe, error, recipe.guessed)
            return {}
        best = _best(failures, built, spelling)
        if not best:
            return {}
        if spelled and "score" in recipe.taken and spelling not in _SPELLINGS[best.config.score]:
            raise Unlike(f"its parameters are not those of a {spelling} score")
        fits.setdefault(best.config.score, _with_mask(failures, built, best))
    return fits


def _best(failures: Failures, built: Built, spelling: str) -> _Fit | None:
    for one_by_one in (False, True):
        found, ran = [], False
        for fit, got in _running(failures, built, spelling, one_by_one):
            ran = True
            for option in _arranged(built, fit, got):
                if option.misfit == fitting.EXACT:
                    return option
                found.append(option)
        if ran and not found:
            raise Unlike("its parameters are not those of Bahdanau's or Luong's attention")
        if found:
            return min(found, key=lambda fit: fit.misfit)
    return None


def _inputs(ratio: int, width: int = WIDTH) -> tuple[Array, Array]:
    normal = np.random.default_rng(0).standard_normal
    return normal((BATCH, _QUERIES, width)), normal((BATCH, LENGTH, ratio * width))


def _run(built: Built, fit: _Fit, real: Array | None = None) -> Any:
    inputs = _inputs(fit.ratio, built.sizes.config.d_model)
    query, memory = (fitting.native(built, x) for x in inputs)
    return fit.call.run(built, query, memory, real, _STEP)


def _running(
    failures: Failures, built: Built, spelling: str, one_by_one: bool
) -> Iterator[tuple[_Fit, Array]]:
    """Each call that gives a context or, failing that, weights; and its output."""
    rows, ran = 1 if one_by_one else BATCH, list[AttentionCall]()
    for call in attention_calls(built.recipe.subject, built, one_by_one):
        for ratio in (1, 2) if replace(call, mask=None, mask_optional=True) not in ran else ():
            query, memory = (fitting.native(built, x[:rows]) for x in _inputs(ratio))
            try:
                with target_code():
                    results = call.results(built, query[:, 0], memory, None, 0)
            except Raised as error:
                failures.note(f"{built.recipe}{call}".partition(";")[0], error)
                continue
            fitting.randomise(built)
            shapes = [tuple(n for n in x.shape if n > 1) for x in results]
            lead = (rows,)[: rows > 1]
            contexts = dict.fromkeys([(*lead, ratio * WIDTH), (*lead, WIDTH)], "the context")
            weights = {(LENGTH, *lead): "the weights transposed", (*lead, LENGTH): "the weights"}
            kinds = contexts if contexts.keys() & shapes else weights
            for index, shape in enumerate(shapes):
                if shape in kinds:
                    fit = _Fit(spelling, replace(call, output=index, gives=kinds[shape]), ratio)
                    if (
                        got := fitting.tried(failures, built, partial(_run, built, fit))
                    ) is not None:
                        ran.append(replace(call, mask=None, mask_optional=True))
                        yield fit, got


def _case(built: Built, fit: _Fit, real: Array | None = None) -> Case:
    own = fitting.own_weights(built)
    weights = arranged(fit.pieces, {name: own[name] for name in fit.used}, WIDTH)
    query, memory = _inputs(fit.ratio)
    told = {"step", "window_radius"} & {*built.recipe.taken, *fit.call.roles.values()}
    config = read_attention(SIZE, {name: x.shape for name, x in weights.items()}, told)
    return Case(
        {"query": query, "memory": memory},
        {"query": ("batch", "queries", "d_model"), "memory": ("batch", "keys", "d_k")},
        keywords={"step": _STEP, **({} if real is None else {"key_mask": real})},
        config=config,
        weights=weights,
    )


def _misfit(case: Case, got: Array) -> Misfit:
    return fitting.misfit("luong_attention", case, got, attention_bias="present")


def _arranged(built: Built, fit: _Fit, got: Array) -> Iterator[_Fit]:
    used = frozenset(built.library.uses(built.module, partial(_run, built, fit)))
    for pieces in arrangements({n: x for n, x in fitting.own_weights(built).items() if n in used}):
        option = replace(fit, used=used, pieces=pieces)
        with suppress(ValueError, Unverifiable):
            case = _case(built, option)
            shapes = {name: x.shape for name, x in case.weights.items()}
            fault = shape_fault("luong_attention", case.config, shapes, {})
            if not fault and case.config.d_k == fit.ratio * WIDTH:
                yield replace(option, config=case.config, misfit=_misfit(case, got))


def _with_mask(failures: Failures, built: Built, fit: _Fit) -> _Fit:
    if not takes_mask(built, fit.call.roles):
        return fit
    case, options = _case(built, fit, fitting.REAL), []
    unmasked = built.library.numpy(_run(built, fit))
    for form in [*built.recipe.subject.pin.masks.values()] or PER_KEY:
        option = replace(fit, call=replace(fit.call, mask=form))
        blank, got = (
            fitting.tried(failures, built, partial(_run, built, option, real))
            for real in (fitting.REAL | True, fitting.REAL)
        )
        # A mask of another shape can move the scores' axes, and so mend a wrong softmax.
        if got is not None and blank is not None and np.allclose(blank, unmasked, atol=1e-4):
            options.append(replace(option, misfit=_misfit(case, got)))
    if not options:
        name = next((n for n, role in fit.call.roles.items() if role == "mask"), "mask")
        advice = mask_advice(built.recipe.subject.definition.name, name)
        raise Unverifiable(f"no form of mask goes through; {advice}")
    return min(options, key=lambda option: option.misfit)


def _binding(recipe: Recipe, fits: dict[str, _Fit]) -> Binding:
    first, subject = next(iter(fits.values())), recipe.subject
    is_plain = list(fits) == ["concat"] and not any("c" in p.role for p in first.pieces)
    additive = is_plain and first.config.window == "global"
    additive &= "luong" not in words(subject.definition.name)

    def build(config: Config) -> Block[Any]:
        fit = fits.get(config.score, first)
        built = recipe.build(config, score=fit.spelling)
        if fit.used - built.library.parameters(built.module).keys():
            with target_code():
                _run(built, fit)  # Lazy parameters take their shapes.

        def call(query: Any, memory: Any, key_mask: Any = None, step: int = 0) -> Any:
            real = None if key_mask is None else built.library.numpy(key_mask) > 0
            return fit.call.run(built, query, memory, real, step)

        def named() -> dict[str, Array]:
            own = fitting.own_weights(built)
            return arranged(fit.pieces, {name: own[name] for name in fit.used}, config.d_model)

        keywords = ["key_mask"] * bool(fit.call.mask) + ["step"] * (
            "step" in fit.call.roles.values()
        )
        return fitting.block(
            built, with_signature(call, ["query", "memory"], keywords), fit.used, named
        )

    roles = "; ".join(
        f"{score}: " + ", ".join(f"{p.name.removesuffix('.weight')}={p.role}" for p in fit.pieces)
        for score, fit in fits.items()
        if fit.pieces
    )
    component = subject.pin.component or ("additive_attention" if additive else "luong_attention")
    return fitting.binding(
        recipe, component, build, str(first.call), conventions={"weights": roles}
    )
