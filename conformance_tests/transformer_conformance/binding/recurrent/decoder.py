"""Which state a decoder that is named after Bahdanau or Luong gives to its attention."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.attempts import Binding, Failures, NoComponent
from transformer_conformance.binding.call import returned_arrays
from transformer_conformance.binding.recipe import Built, Subject, recipes
from transformer_conformance.binding.recurrent import fitting
from transformer_conformance.binding.recurrent.attention_call import member
from transformer_conformance.binding.recurrent.encoder import build_with_embedding
from transformer_conformance.binding.recurrent.fitting import BATCH, LENGTH, SIZE, WIDTH
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Raised, Unverifiable, Violation

_WANTED = {"bahdanau": "previous", "luong": "current"}
_MEMORY = r".*\b(enc\w*|memory|annotations|keys|values)\b.*"
_STATE = r".*\b(hidden|state|h|s)\b.*"


def bind_decoder(subject: Subject) -> Binding:
    """It never gives a binding: what is built around the step differs from code to code."""
    failures, wanted = Failures(subject), _WANTED[subject.kind]
    for recipe in itertools.islice(recipes(subject), 4):
        try:
            built = build_with_embedding(recipe, SIZE)
        except Raised as error:
            failures.note(recipe, error, recipe.guessed)
            continue
        fitting.randomise(built)
        built.function = member(built, r"(forward |decode )?step") or built.function
        for found in _queries(failures, built):
            if found == wanted:
                raise NoComponent(f"a decoder that attends with its {found} state, as it should")
            message = f"its attention is queried by the {found} state, and not the {wanted} one"
            raise Violation(message, fault=f"query-not-{wanted}")
    raise failures.verdict()


def _queries(failures: Failures, built: Built) -> Iterator[str]:
    """previous or current, for each call that goes through."""
    parts = list(built.module.modules())[1:]
    cells = [p for p in parts if hints.matches(r"(lstm|gru)( cell)?", type(p).__name__)]
    attentions = [p for p in parts if hints.matches(r".*\batt(n|ention)\b.*", type(p).__name__)]
    if len(cells) != 1 or not attentions:
        raise Unverifiable("it is not one cell and one attention module; write an adapter")
    before = np.random.default_rng(0).standard_normal((BATCH, WIDTH))
    seen: dict[str, list[Any]] = {}

    def note(key: str, value: Any) -> None:
        seen.setdefault(key, list(returned_arrays(built.library, value)))

    with ExitStack() as hooks:
        hooks.enter_context(cells[0].register_forward_hook(lambda _, __, out: note("new", out)))
        hooks.enter_context(
            attentions[0].register_forward_pre_hook(
                lambda _, *given: note("given", given), with_kwargs=True
            )
        )
        for arguments in _arguments(built, before, "LSTM" in type(cells[0]).__name__):
            seen.clear()
            run = partial(built.call, {name: name for name in arguments}, arguments)
            ran = fitting.tried(failures, built, lambda: (run(), 0)[1]) is not None  # noqa: B023
            if ran and len(seen) == 2:
                given = [built.library.numpy(x).ravel() for x in seen["given"]]
                states = {"previous": before, "current": built.library.numpy(seen["new"][0])}
                for name, state in states.items():
                    if any(x.size == state.size and np.allclose(x, state.ravel()) for x in given):
                        yield name


def _arguments(built: Built, before: Array, has_cell: bool) -> Iterator[dict[str, Any]]:
    first, *others = built.parameters()
    ids = [np.ones(shape, int) for shape in ((1, BATCH), (BATCH, 1), BATCH)]
    widths = [(BATCH, LENGTH, n * WIDTH) for n in (1, 2)]
    memories = [np.ones(shape) for b, n, w in widths for shape in ((b, n, w), (n, b, w))]
    for arrays in itertools.product(ids, (before[None], before), memories):
        tokens, hidden, memory = (fitting.native(built, x) for x in arrays)
        apart = [p.name for p in others if hints.matches(r"(\w+ )?(cell|c)( state)?", p.name)]
        given = {first.name: tokens}
        for p in others:
            if p.name in apart:
                given[p.name] = 0 * hidden
            elif hints.matches(_MEMORY, p.name):
                given[p.name] = memory
            elif hints.matches(_STATE, p.name):
                given[p.name] = (hidden, 0 * hidden) if has_cell and not apart else hidden
            elif p.default is p.empty:
                given[p.name] = None
        yield given
