"""Handing an attempt to the suite, with all that is still in doubt about it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from transformer_conformance.binding import hints
from transformer_conformance.binding.attempts import Attempt, Binding
from transformer_conformance.binding.bench import Bench
from transformer_conformance.binding.call import Call
from transformer_conformance.binding.grouping import Mismatch
from transformer_conformance.binding.pins import advice
from transformer_conformance.binding.recipe import PROBE, Built, Recipe
from transformer_conformance.binding.weights import Weights, probe_config
from transformer_conformance.discovery.kinds import says
from transformer_conformance.harness.interface import CONFIG_FIELDS, with_signature
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Raised, Uninformative, was_raised_on_purpose
from transformer_conformance.records.target_component import TargetComponent
from transformer_spec import Block, Config
from transformer_spec.variants import Choice

_PROJECTS = r"\b(linear|dense|proj\w*|self output)\b"
_UNTAKEN = Config(layers=1, heads=1, dropout=0.0, vocab_size=PROBE.vocab_size, max_length=32)


def entry_for(
    recipe: Recipe, component: str, make: Any, called: str, **more: Any
) -> TargetComponent:
    definition = recipe.subject.definition
    conventions = {"built": str(recipe)} if recipe.arguments else {}
    if recipe.subject.presumed and not more.get("tentative"):
        line = advice(definition.name, "component", component)
        more["tentative"] = f"it does not behave as one; if it is meant to, {line}"
    return TargetComponent(
        component=component,
        target=definition.label,
        name=definition.name,
        location=definition.location,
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
    *,
    settled: Mapping[str, Choice] = {},
    ids: Callable[[Config], Array] | None = None,
    called: str = "",
    doubt: str = "",
    beyond: str = "",
) -> Binding:
    """For a component that has parameters. `calling` gives the call of the spec's protocol.

    `beyond` is a feature that it has shown, and that the component lacks.
    """
    subject, weights = attempt.subject, None
    foreign = "" if component == "rms_norm" else _foreign_part(attempt, bench)
    unmatched = foreign and f"it has {foreign}, which this component does not cover"
    try:
        weights = None if unmatched else Weights(component, bench, attempt.call, attempt.bench)
    except Mismatch as mismatch:
        unmatched = str(mismatch)
    weights, flaw = (None, weights.flaw) if weights and weights.flaw else (weights, "")
    used = set(bench.uses(attempt.call))
    if weights and component.endswith("_norm") and (idle := sorted(bench.initial.keys() - used)):
        weights, flaw = None, f"{idle[0]} is never used"
    fields = (attempt.recipe.taken & CONFIG_FIELDS) | {"d_model"}
    fields -= {"vocab_size"} if component == "positional_encoding" else set()
    if weights:
        fields -= _not_heeded(weights.named(bench.built), bench.config)
    lazy = used - bench.fresh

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

    def adopt(module: Any, heads: int) -> tuple[Block[Any], Mapping[str, str]]:
        assert weights
        own, config = weights.adopting(module, heads)
        built = attempt.recipe.build(probe_config(1, heads))
        built.module = built.function = module
        built.sizes.config = config
        attempt.adapt(built)
        named = partial(own.named, built, ids and ids(config))
        return Block(module, calling(built), named), own.places(config)

    if weights and not all(part.has_output for part in weights.slots.values()):
        callers = [
            user.mentions for user in subject.users if subject.definition in user.direct_uses
        ]
        bare = component == "multi_head_attention" and "wrapping" not in settled
        handed_on = bare and any(says(_PROJECTS, m) for m in callers)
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
        tentative=tentative(attempt, weights.unsure if weights else "", beyond),
        doubt=doubt,
        adopt=adopt if weights and component == "transformer" else None,
    )
    return Binding(
        entry,
        attempt.recipe,
        4 * bool(unmatched)
        + bool(unused_matrices(bench, attempt.call))
        + bool(weights and weights.unsure),
        beyond=foreign or beyond,
    )


def unused_matrices(bench: Bench, call: Call) -> list[str]:
    used, own = bench.uses(call), bench.library.parameters(bench.built.module)
    return [
        n for n, p in own.items() if n not in used and p.ndim > 1 and bench.library.is_trainable(p)
    ]


def tentative(attempt: Attempt, unsure: str = "", beyond: str = "") -> str:
    """Why the binding itself may be to blame for a wrong output."""
    definition, start = attempt.subject.definition, "its output differs from the reference, but"
    if beyond:
        return f"{start} it has {beyond}, which this component does not cover"
    if attempt.guessed:
        name = attempt.guessed[0]
        return f"{start} {name} was a guess; {advice(definition.name, f'arguments.{name}', 'ROLE')}"
    if unsure:
        name = next(p for p in reversed(unsure.split(".")) if not hints.matches(r"weight|\d+", p))
        line = advice(definition.name, f"weights.{name}", "q")
        return f"{start} the role of {unsure} is a guess; {line}, or write an adapter"
    return ""


def _foreign_part(attempt: Attempt, bench: Bench) -> str:
    """One with which the paper's layer or model cannot be compared."""
    module = bench.built.module
    if bench.library.name == "torch" and module is not None:
        own = bench.library.namespace.nn.RMSNorm
        if any(isinstance(part, own) for part in module.modules()):
            return "an RMS norm"
    return attempt.subject.beyond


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
        cause = error.__cause__
        if isinstance(cause, AssertionError | ValueError) and was_raised_on_purpose(cause):
            raise Uninformative(f"it refuses such cases: {error.__cause__}") from error
        raise
