"""One definition, built and called."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn

from transformer_conformance.assembling import stages
from transformer_conformance.assembling.arguments import Arguments, Counting, Mask, Sequence
from transformer_conformance.assembling.building import Change, Model, builds, preparations, spelled
from transformer_conformance.assembling.calling import LENGTHS, Caller
from transformer_conformance.assembling.masks import Masks
from transformer_conformance.assembling.probe import Probe, Sight
from transformer_conformance.binding import hints
from transformer_conformance.binding.hints import Fixed
from transformer_conformance.binding.layouts import ONE_SAMPLE
from transformer_conformance.binding.recipe import Built, Subject
from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.discovery.execution import Event, recording
from transformer_conformance.records.exceptions import Raised, Unverifiable, Violation
from transformer_conformance.records.target_component import TargetModel
from transformer_spec.adapter import WholeModel

_MOST_BUILDS = 4
_NARROWEST_HEAD, _MOST_PRODUCTS = 4, 100
"""Past these, a guess has taken a width for a number of heads or of layers."""
_UNKNOWN = "takes {}, and the suite cannot tell what to pass for it"
_OPTIONAL = r".*\b(cache|past|labels?|targets?)\b.*"

Scope = Callable[[], AbstractContextManager[Any]]


class NoModel(Exception):
    """It is built and called, and is no Transformer. The message says why."""


@dataclass
class Assembly:
    model: nn.Module
    example: dict[str, Any]
    built: str
    called: str
    scope: Scope
    """Its code reads the right globals only within this."""
    is_deep: bool
    """Whether it is more than one layer: it reads ids or an image, or attends three times."""
    guesses: list[str] = field(default_factory=list)
    """The constructor's arguments whose values came from nowhere in the code."""
    call_guesses: list[str] = field(default_factory=list)
    takes_dropout: bool = False
    executed: frozenset[Event] = frozenset()
    """The calls into the target's files that building and calling it make."""

    def entry(self, definition: Definition, component: str) -> TargetModel:
        return TargetModel(
            model=WholeModel(self.model, self.example),
            target=definition.label,
            component=component,
            name=definition.name,
            conventions={"built": self.built, "called": self.called},
        )


def assemble(subject: Subject, files: Collection[str], change: Change = "") -> Assembly:
    """Raises `NoModel`, `Unverifiable`, or a `Violation` that no way of calling it explains."""
    errors: list[str] = []
    refusals: list[str] = []
    instances = _instances(subject, errors, change)
    for _ in range(_MOST_BUILDS):
        executed: set[Event] = set()
        with recording(files, executed):
            instance = next(instances, None)
        if instance is None:
            break
        if found := _called(subject, *instance, refusals, partial(recording, files, executed)):
            return replace(found, executed=frozenset(executed))
    raise Unverifiable(next(iter(refusals + errors), "it cannot be built"))


def _instances(
    subject: Subject, errors: list[str], change: Change
) -> Iterator[tuple[nn.Module, Built | None]]:
    if isinstance(live := subject.definition.instance, nn.Module):
        shallow = copy.copy(live)  # It shares the weights, and can be given another `forward`.
        shallow.__dict__ = dict(vars(live))
        yield shallow, None
    else:
        yield from ((built.module, built) for built in builds(subject, errors, change))


def _called(
    subject: Subject, model: nn.Module, built: Built | None, refusals: list[str], recorded: Scope
) -> Assembly | None:
    """Only what the call that is found runs is `recorded`, and none of the trials before it."""
    if any(isinstance(part, nn.RNNBase | nn.RNNCellBase) for part in model.modules()):
        raise NoModel("it is recurrent")
    how = [spelled(built.recipe)] if built else ["the instance that was given"]
    steps = [stages.join_stages(model)]
    probe, plan = Probe(model), getattr(built and built.recipe.subject, "plan", None)
    heads = built.sizes.config.heads if built else 1
    scope = partial(subject.definition.project.using, built.sizes) if built else nullcontext
    with scope():
        caller = Caller(probe, subject.pin, heads, _numbers_in(model, built))
        arguments = _find(probe, caller)
        steps_left = preparations(built) if built else iter(())
        while not arguments:
            with recorded():
                preparation = next(steps_left, "")
            if not preparation:
                break
            how.append(preparation)
            arguments = _find(probe, caller)
        if not arguments:
            if not (plan and plan.guesses):
                _require_any_length(probe, caller, model)
            refusals.append(_refusal(probe, how[0]))
            return None
        with probe.on_loan():
            sight = probe.sight(arguments)
            if problem := _implausible(sight, arguments, bool(plan and plan.guesses)):
                refusals.append(f"{how[0]} {problem}")
                return None
            arguments = caller.reaching_more(arguments)
            masks = Masks(probe, subject.pin, arguments, caller.left_at_none(arguments))
            arguments = masks.arguments
            if odd := [n for n in masks.unused if n not in masks.named and _is_mask(arguments, n)]:
                refusals.append(f"{how[0]} {_UNKNOWN.format(odd[0])}")
                return None
            states, used = probe.output(arguments), probe.sight(arguments).parameters
        if len(how) == 1 and not subject.pin.layout:
            _require_any_batch(arguments, built)
        for head in stages.heads_for(model, used, states)[:1] if states is not None else ():
            stages.add_head(model, head)
            steps.append(f"then {head}")
        with probe.on_loan(), recorded():
            probe.output(arguments)
    kinds = {sequence.kind for sequence in arguments.sequences.values()}
    supplied = ", ".join(f"{name}={x}" for name, x in plan.supplied.items()) if plan else ""
    return Assembly(
        model,
        probe.example(arguments),
        ", then ".join(how) + (f", with {supplied}" if supplied else ""),
        "; ".join(filter(None, [str(arguments), *steps])),
        scope,
        bool(sight.flow.lookups or kinds & {"channels", "image"}) or len(sight.products) > 4,
        plan.guesses if plan else [],
        _guessed_in(arguments, masks, subject),
        bool(plan and plan.takes_dropout),
    )


def _is_mask(arguments: Arguments, name: str) -> bool:
    return isinstance(arguments.given.get(name), Mask)


def _find(probe: Probe, caller: Caller) -> Arguments | None:
    with probe.on_loan():
        return caller.find()


def _numbers_in(model: nn.Module, built: Built | None) -> list[int]:
    """Those that may be a width or a length of its input."""
    values: list[object] = []
    if built:
        own = built.recipe.arguments.values()
        values += [value.value for value in own if isinstance(value, Fixed)]
        values += [built.sizes.config.d_model, built.sizes.config.max_length]
        subject = built.recipe.subject
        values += [p.default for p in subject.parameters()] if isinstance(subject, Model) else []
    for holder in (model, *model.children(), *vars(model).values()):
        values += getattr(holder, "__dict__", {}).values()
    return list(dict.fromkeys(x for x in values if type(x) is int and 0 < x <= 1024))[:12]


def _implausible(sight: Sight, arguments: Arguments, has_guesses: bool) -> str:
    if len(sight.products) < 2:
        raise NoModel("no attention ran in it")
    read = {node.argument for node in sight.flow.vectors}
    vectors = {name for name, x in arguments.sequences.items() if x.kind != "ids"}
    if unknown := sorted(vectors - read) or list(arguments.sequences)[2:]:
        return _UNKNOWN.format(unknown[0])
    is_odd = min(sight.products[0][0].shape[-2:]) < _NARROWEST_HEAD
    if has_guesses and (is_odd or len(sight.products) > _MOST_PRODUCTS):
        return "has sizes whose names do not say what they are"
    return ""


def _guessed_in(arguments: Arguments, masks: Masks, subject: Subject) -> list[str]:
    """The required arguments that got a value for no better reason than that it goes through."""
    harmless = f"{_OPTIONAL}|{hints.POSITIONS}|{hints.TRAINING}|{hints.NEED_WEIGHTS}|{hints.CAUSAL}"
    has_causal = any(
        isinstance(x, Mask) and x.purpose == "causal" for x in arguments.given.values()
    )
    return [
        name
        for name, x in arguments.given.items()
        if name in masks.unused or isinstance(x, Fixed) or (isinstance(x, Counting) and x.step)
        if name not in subject.pinned and not (name in masks.named and has_causal)
        if name in masks.named or not hints.matches(harmless, name)
    ]


def _refusal(probe: Probe, built: str) -> str:
    if not probe.error:
        return f"{built} takes no input that the suite can supply"
    tried = str(probe.tried).rpartition("; ")[0]
    return f"{built}, called with ({tried}), {probe.error.message} ({probe.error.detail})"


def _require_any_length(probe: Probe, caller: Caller, model: nn.Module) -> None:
    """In a model that takes only ids, no convention explains running at one length alone."""
    required = [p.name for p in caller.parameters if p.default is p.empty]
    if not probe.tried or len(required) > 2 or any(hints.matches(hints.MASK, n) for n in required):
        return
    tables = (*model.buffers(), *(x for x in model.parameters() if not nn.parameter.is_lazy(x)))
    with probe.on_loan(), suppress(Raised):
        for length in sorted({n for x in tables for n in x.shape if 1 < n <= 512}):
            found = caller.find_at(length)
            if found and all(isinstance(x, Sequence) for x in found.given.values()):
                message = f"runs on sentences of length {length}, and not of length {LENGTHS[1]}"
                raise Violation(message, fault="table-not-cut")


def _require_any_batch(arguments: Arguments, built: Built | None) -> None:
    """Unless it is told the batch's size, running on one sample alone is a fault."""
    is_plain = all(isinstance(x, Sequence) for x in arguments.given.values())
    if arguments.layout is ONE_SAMPLE and is_plain and built and "one" not in built.recipe.taken:
        raise Violation("runs on a batch of 1, and not on a batch of 3")
