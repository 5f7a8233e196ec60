"""Trying the ways to build and call a definition, and handing the best to the suite."""

import inspect
import itertools
import opcode
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.bench import Bench
from transformer_conformance.binding.call import Call
from transformer_conformance.binding.first_call import call_roles, first_call
from transformer_conformance.binding.grouping import Mismatch
from transformer_conformance.binding.pins import advice
from transformer_conformance.binding.recipe import PROBE, Built, Recipe, Subject, recipes
from transformer_conformance.binding.weights import Arrangements, Weights, probe_config
from transformer_conformance.discovery.kinds import BEYOND_THE_PAPER, says
from transformer_conformance.dtypes import Array
from transformer_conformance.entry import Entry
from transformer_conformance.findings import Raised, Uninformative, Unverifiable
from transformer_conformance.interface import CONFIG_FIELDS
from transformer_spec import Block, Config
from transformer_spec.parameters import parameters
from transformer_spec.variants import Choice

_MOST_TRIED, _MOST_RUNNING = 40, 6
_MODERN = (
    r"\b(rms|rmsnorm|rotary|rotate|rope|alibi|slopes|freqs cis|rel(ative)? pos\w*|softcap\w*|"
    r"window size)\b"
)
_PROJECTS = r"\b(linear|dense|proj\w*|self output)\b"
_OWN_HEADS = (1, 8, 4, 2)
_UNTAKEN = Config(layers=1, heads=1, dropout=0.0, vocab_size=PROBE.vocab_size, max_length=32)


class NoComponent(Exception):
    """The definition is something else than its name suggested. The message says what."""


@dataclass(frozen=True)
class Binding:
    entry: Entry
    recipe: Recipe
    blemishes: int = 0
    """Signs that another attempt may do better."""
    mask_encodings: frozenset[str] = frozenset()
    """Those that it takes or, for a builder of masks, gives."""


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


@dataclass
class Failures:
    """Why attempts did not go through."""

    subject: Subject
    first: tuple[str, Exception] | None = None
    unknown: list[str] = field(default_factory=list)
    stuck: list[tuple[Attempt, Bench]] = field(default_factory=list)
    """Those that were built, and could not be called."""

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
            if not call:
                tried = f"{attempt.recipe}{attempt.call}".partition(";")[0]
                failures.note(tried, bench.error, attempt.guessed)
                failures.stuck.append((attempt, bench))
            elif told == _takes_heads(attempt):
                yield replace(attempt, call=call), bench


def _takes_heads(attempt: Attempt) -> bool:
    return "heads" in attempt.recipe.taken or attempt.call.takes("heads")


def _configs(attempt: Attempt, sequences: int) -> Iterator[Config]:
    if attempt.inputs == "heads":
        yield replace(PROBE, heads=1, d_model=PROBE.d_k)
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


def with_signature(function: Any, positional: Sequence[str], keywords: Iterable[str] = ()) -> Any:
    """The suite reads what a component can take from its signature."""
    own = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in positional]
    own += [inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None) for n in keywords]
    function.__signature__ = inspect.Signature(own)
    return function


def entry_for(recipe: Recipe, component: str, make: Any, called: str, **more: Any) -> Entry:
    definition = recipe.subject.definition
    conventions = {"built": str(recipe)} if recipe.arguments else {}
    return Entry(
        component=component,
        target=definition.label,
        name=definition.name,
        library=recipe.subject.library.name,
        make=make,
        conventions=conventions | {"called": called} | more.pop("conventions", {}),
        **more,
    )


def as_block(
    attempt: Attempt,
    bench: Bench,
    component: str,
    calling: Callable[[Built], Callable[..., Any]],
    known: Arrangements,
    *,
    settled: Mapping[str, Choice] = {},
    ids: Callable[[Config], Array] | None = None,
    called: str = "",
    doubt: str = "",
) -> Binding:
    """For a component that has parameters. `calling` gives the call of the spec's protocol."""
    subject, weights, unmatched = attempt.subject, None, _beyond_the_paper(bench, attempt.call)
    try:
        weights = (
            None if unmatched else Weights(component, bench, attempt.call, attempt.bench, known)
        )
    except Mismatch as mismatch:
        unmatched = str(mismatch)
    weights, flaw = (None, weights.flaw) if weights and weights.flaw else (weights, "")
    used = set(bench.uses(attempt.call))
    fields = (attempt.recipe.taken & CONFIG_FIELDS) | {"d_model"}
    fields -= {"vocab_size"} if component == "positional_encoding" else set()
    if weights:
        fields -= _not_heeded(weights.named(bench.built), bench.config)
    lazy = used - bench.fresh or says(r"^lazy\b", subject.definition.all_mentions)

    own_heads = bench.config.heads if attempt.inputs != "heads" and "heads" not in fields else 1

    def make(**values: Any) -> Block[Any]:
        with refusals():
            built = attempt.build(replace(_UNTAKEN, **{"heads": own_heads, **values}))
        if lazy:
            Bench(built, attempt.inputs).run(attempt.call)
        own = built.library.parameters(built.module)
        if weights:
            wanted = weights.used(built.sizes.config)
        else:
            wanted = {n for n, p in own.items() if n in used or built.library.is_trainable(p)}
            wanted -= bench.initial.keys() - used
        for name in own.keys() - wanted:
            built.library.freeze(own[name])

        def named() -> Mapping[str, Any]:
            if weights:
                return weights.named(built, ids and ids(built.sizes.config))
            return {n: p for n, p in built.library.parameters(built.module).items() if n in wanted}

        return Block(built.module, calling(built), named)

    if weights and not all(part.has_output for part in weights.slots.values()):
        callers = [
            user.mentions for user in subject.users if subject.definition in user.direct_uses
        ]
        handed_on = component == "multi_head_attention" and any(says(_PROJECTS, m) for m in callers)
        if handed_on or ("heads" not in fields and own_heads == 1):
            settled = {**settled, "output_projection": "elsewhere"}
    entry = entry_for(
        attempt.recipe,
        component,
        with_signature(make, sorted(fields)),
        called or str(attempt.call),
        conventions={"weights": str(weights or "")},
        settled=settled,
        unmatched=unmatched and f"only the laws that need no weights ran: {unmatched}",
        flaw=flaw,
        heads=own_heads,
        tentative=tentative(attempt, bench, weights.unsure if weights else ""),
        doubt=doubt,
    )
    return Binding(
        entry,
        attempt.recipe,
        4 * bool(unmatched)
        + bool(unused_matrices(bench, attempt.call))
        + bool(weights and weights.unsure),
    )


def unused_matrices(bench: Bench, call: Call) -> list[str]:
    used, own = bench.uses(call), bench.library.parameters(bench.built.module)
    return [
        n for n, p in own.items() if n not in used and p.ndim > 1 and bench.library.is_trainable(p)
    ]


def tentative(attempt: Attempt, bench: Bench, unsure: str = "") -> str:
    """Why the binding itself may be to blame for a wrong output."""
    definition, start = attempt.subject.definition, "its output differs from the reference, but"
    codes = bench.executed(attempt.call)
    if name := says(_MODERN, {n for code in codes for n in (*code.co_varnames, *code.co_names)}):
        return f"{start} its code has {name}, which the spec does not cover"
    if attempt.guessed:
        name = attempt.guessed[0]
        return f"{start} {name} was a guess; {advice(definition.name, f'arguments.{name}', 'ROLE')}"
    if unsure:
        name = next(p for p in reversed(unsure.split(".")) if not hints.matches(r"weight|\d+", p))
        line = advice(definition.name, f"weights.{name}", "q")
        return f"{start} the role of {unsure} is a guess; {line}, or write an adapter"
    return ""


def _beyond_the_paper(bench: Bench, call: Call) -> str:
    module = bench.built.module
    parts = module.modules() if bench.library.name == "torch" and module is not None else ()
    name = says(BEYOND_THE_PAPER, {type(part).__name__ for part in parts})
    name = name or says(_MODERN, {code.co_qualname for code in bench.executed(call)})
    return name and f"the spec does not cover its {name}"


def _not_heeded(weights: Mapping[str, Array], config: Config) -> set[str]:
    """The sizes that an argument seemed to set, and did not."""
    fields = set()
    for name, x in weights.items():
        if name.endswith("w_1") and x.shape[1] != config.d_ff:
            fields.add("d_ff")
        if name.endswith("table") and len(x) not in (config.vocab_size, config.max_length):
            fields.add("max_length")
    return fields


@contextmanager
def refusals() -> Iterator[None]:
    """Code may refuse some cases, with an error of its own."""
    try:
        yield
    except Raised as error:
        trace = error.__cause__.__traceback__ if error.__cause__ else None
        while trace and trace.tb_next:
            trace = trace.tb_next
        raising = (
            trace and trace.tb_frame.f_code.co_code[trace.tb_lasti] == opcode.opmap["RAISE_VARARGS"]
        )
        if raising and isinstance(error.__cause__, AssertionError | ValueError):
            raise Uninformative(f"it refuses such cases: {error.__cause__}") from error
        raise
