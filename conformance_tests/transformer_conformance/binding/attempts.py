"""Trying the ways to build and call a definition."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.bench import BATCH, Bench
from transformer_conformance.binding.call import Call
from transformer_conformance.binding.first_call import call_roles, first_call
from transformer_conformance.binding.layouts import ONE_SAMPLE
from transformer_conformance.binding.pins import advice
from transformer_conformance.binding.recipe import PROBE, Built, Recipe, Subject, recipes
from transformer_conformance.binding.weights import probe_config
from transformer_conformance.discovery.kinds import ATTENDING
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Raised, Unverifiable, Violation
from transformer_conformance.records.target_component import TargetComponent
from transformer_spec import Config
from transformer_spec.parameters import parameters

_MOST_TRIED, _MOST_RUNNING = 40, 6
_OWN_HEADS = (1, 8, 4, 2)


class NoComponent(Exception):
    """The definition is no component on its own. The message says what."""


@dataclass(frozen=True)
class Binding:
    entry: TargetComponent
    recipe: Recipe
    blemishes: int = 0
    """Signs that another attempt may do better."""
    mask_encodings: frozenset[str] = frozenset()
    """Those that it takes or, for a builder of masks, gives."""
    beyond: str = ""
    """A feature of it that its component lacks."""


@dataclass(frozen=True)
class Attempt:
    """A way to build and call that has gone through once."""

    recipe: Recipe
    call: Call
    inputs: str
    guessed: tuple[str, ...] = ()
    adapt: Callable[[Built], None] = lambda built: None
    """Changes what is called, as from a model to its encoder and then its decoder."""
    transposed: bool = False
    """Of the weights that a function takes as arguments."""

    @property
    def subject(self) -> Subject:
        return self.recipe.subject

    def build(self, config: Config) -> Built:
        built = self.recipe.build(config)
        self.adapt(built)
        for name, parameter in built.library.parameters(built.module).items():
            tokens = (
                self.subject.kind == "positional_encoding" and config.vocab_size in parameter.shape
            )
            if tokens or hints.matches(hints.SEGMENTS, name):
                built.silenced.add(name)
                built.library.overwrite(parameter, 0 * parameter)
                built.library.freeze(parameter)
        _stand_in_for_a_checkpoint(built)
        roles = {name: str(role) for name, role in self.call.roles.items()}
        if weights := {n: r.removeprefix("weight ") for n, r in roles.items() if "weight " in r}:
            built.module = built.library.holder(self._own_weights(weights, built))
        elif self.call.takes("training") and hasattr(built.module, "__dict__"):
            vars(built.module).setdefault("training", False)
        return built

    def bench(self, config: Config) -> Bench:
        return Bench(self.build(config), self.inputs)

    def _own_weights(self, names: Mapping[str, str], built: Built) -> dict[str, Array]:
        config = replace(built.sizes.config, d_model=built.sizes["d_model"])
        config = replace(config, d_k=built.sizes["d_k"], d_v=built.sizes["d_k"])
        if "w_1" in names.values():
            self.recipe.taken.add("d_ff")
        parts = ("multi_head_attention", "feed_forward", "layer_norm")
        known = {name: p.shape for part in parts for name, p in parameters(part, config).items()}
        shapes = {own: known[name][:: -1 if self.transposed else 1] for own, name in names.items()}
        return {own: np.full(shape, float(names[own] == "gain")) for own, shape in shapes.items()}


def _stand_in_for_a_checkpoint(built: Built) -> None:
    """Code for inference alone leaves its parameters both frozen and empty, to be loaded later."""
    if built.library.name == "torch":
        for parameter in built.library.parameters(built.module).values():
            if not parameter.requires_grad and parameter.isnan().all():
                parameter.normal_(float(parameter.ndim == 1), 0.02).requires_grad_()


@dataclass
class Failures:
    """Why attempts did not go through."""

    subject: Subject
    first: tuple[str, Exception] | None = None
    unknown: list[str] = field(default_factory=list)

    def note(self, tried: object, error: Exception | None, guessed: Sequence[str] = ()) -> None:
        if isinstance(error, Raised) and error.is_fatal:
            raise error
        if error and not self.first:
            self.first = str(tried), error
        self.unknown += [*re.findall(r"the configuration has no (\w+)", str(error)), *guessed]

    def verdict(self) -> Unverifiable:
        name = self.subject.definition.name
        tried, error = self.first or (name, Exception("takes nothing that the suite can supply"))
        where = f" ({error.detail})" if isinstance(error, Raised) and error.detail else ""
        if self.unknown:
            remedy = advice(name, f"arguments.{self.unknown[0]}", "ROLE")
        else:
            remedy = f"if that call is wrong, {advice(name, 'arguments.NAME', 'ROLE')}"
        if self.subject.kind == ATTENDING and isinstance(
            error.__cause__, AssertionError | ValueError
        ):
            remedy += "; if it takes only some sizes, give --shape"
        return Unverifiable(f"no call goes through; {tried} {error}{where}; {remedy}")


def builds(failures: Failures, config: Config = PROBE) -> Iterator[Built]:
    for recipe in recipes(failures.subject):
        # The second size is for code that has 8 heads whatever it is told.
        for size in (config, probe_config(1, 8)):
            try:
                built = recipe.build(size)
            except Raised as error:
                failures.note(recipe, error, recipe.guessed)
            else:
                yield built
                break


def attempts(
    failures: Failures,
    inputs: Callable[[Built], str],
    sequences: int = 1,
    adapt: Callable[[Built], None] = Attempt.adapt,
) -> Iterator[tuple[Attempt, Bench]]:
    subject = failures.subject

    def proposals() -> Iterator[Attempt]:
        for built in builds(failures):
            adapt(built)
            for roles, guessed in call_roles(subject, built.parameters(), sequences):
                unknown = built.recipe.guessed + guessed
                attempt = Attempt(built.recipe, Call(roles), inputs(built), unknown, adapt)
                if any("weight " in str(role) for role in roles.values()):
                    yield from (
                        replace(attempt, inputs="states", transposed=t) for t in (False, True)
                    )
                elif "query" in roles.values():
                    yield attempt

    for attempt in itertools.islice(proposals(), _MOST_TRIED):
        for config in _configs(attempt, sequences):
            try:
                bench = attempt.bench(config)
            except Raised as error:
                failures.note(attempt.recipe, error, attempt.guessed)
                continue
            told = _takes_heads(attempt)
            call = first_call(subject, bench, dict(attempt.call.roles), mixes=sequences > 1)
            if call and call.layout is ONE_SAMPLE and not _may_take_one(attempt):
                if not any(use.form for use in call.masks.values()):
                    raise Violation(f"runs on a batch of 1, and not on a batch of {BATCH}")
                call = None
            if not call:
                tried = f"{attempt.recipe}{attempt.call}".partition(";")[0]
                failures.note(tried, bench.error, attempt.guessed)
            elif told == _takes_heads(attempt):
                yield replace(attempt, call=call), bench


def _may_take_one(attempt: Attempt) -> bool:
    """Unless it is told the batch's size, running on one sample alone is a fault."""
    return bool(attempt.subject.pin.layout) or "one" in attempt.recipe.taken


def _takes_heads(attempt: Attempt) -> bool:
    return "heads" in attempt.recipe.taken or attempt.call.takes("heads")


def _configs(attempt: Attempt, sequences: int) -> Iterator[Config]:
    if attempt.inputs == "heads":
        d_k = attempt.subject.held.get("d_k", [PROBE.d_k])[0]
        yield replace(PROBE, heads=1, d_model=d_k, d_k=d_k)
        return
    # Code that is not told a number of heads has one of its own. It may also ask for the number
    # only once it is called, as a global.
    for heads in _OWN_HEADS if sequences > 1 else _OWN_HEADS[:1]:
        if not _takes_heads(attempt):
            yield probe_config(1, heads)
    if _takes_heads(attempt):
        yield PROBE


def best(failures: Failures, bindings: Iterable[Binding]) -> Binding:
    found = []
    for binding in itertools.islice(bindings, _MOST_RUNNING):
        if not binding.blemishes:
            return binding
        found.append(binding)
    if not found:
        raise failures.verdict()
    return min(found, key=lambda binding: binding.blemishes)
