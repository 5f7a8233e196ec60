"""The laws that need another instance or a known rate, as only a model that the suite built has."""

import copy

import torch

from transformer_conformance.assembling.assembly import Assembly
from transformer_conformance.assembling.probe import Sight, same
from transformer_conformance.observing.calls import Call
from transformer_conformance.observing.subject import Subject
from transformer_conformance.observing.tracing.graph import ancestors
from transformer_conformance.records.exceptions import Raised, Violation


def cast_breaks(assembly: Assembly, dtype: str) -> Violation | None:
    """A model that runs as it was built also runs when it is cast."""
    wanted = getattr(torch, dtype)
    try:
        model = copy.deepcopy(assembly.model).to(wanted)
    except (RuntimeError, TypeError):
        return None
    call = Call.of(model, assembly.example)
    real = {name: x.to(wanted) for name, x in call.tensors.items() if x.is_floating_point()}
    try:
        with (subject := Subject(model)).on_loan(0):
            subject.run(call.changed(real))
    except Raised as error:
        kept = (x for part in model.modules() for x in vars(part).values() if torch.is_tensor(x))
        is_stale = any(x.is_floating_point() and x.dtype != wanted for x in kept)
        message = f"cast to {dtype}, it {error.message} ({error.detail})"
        return Violation(message, fault="table-not-cast" if is_stale else "")
    return None


def keeps_its_embeddings(assembly: Assembly) -> Violation | None:
    """The paper's model, of two stacks, drops its embedded inputs as it does its sub-layers."""
    with (subject := Subject(assembly.model)).on_loan(0):
        sight = Sight(subject.record(Call.of(assembly.model, assembly.example), training=True))
    drawn = {node for node in sight.graph.nodes if node.step and node.step.is_random}
    tokens = {lookup.ids.node.argument for lookup in sight.flow.lookups.values()} - {""}
    before = ancestors(view.node for view in sight.products[0])
    if len(tokens) < 2 or not drawn or not drawn.isdisjoint(before):
        return None
    return Violation("the embedded input is not dropped in training", fault="dropout-missing")


def still_drops(without_dropout: Assembly) -> Violation | None:
    """With every rate that it takes at 0, training mode is repeatable."""
    call = Call.of(without_dropout.model, without_dropout.example)
    with (subject := Subject(without_dropout.model)).on_loan(0):
        first, second = (subject.run(call, training=True) for _ in range(2))
    if all(same(x, y) for x, y in zip(first, second, strict=True) if x.is_floating_point()):
        return None
    message = "output is random in training mode, with a dropout rate of 0"
    return Violation(message, fault="rate-not-passed")
