"""A model's code paths compute one function, and its gradient reaches every matrix."""

from collections.abc import Iterator

import torch
from torch import Tensor

from transformer_conformance.observing.example import Example
from transformer_conformance.observing.laws.outputs import Outputs, on_the_cpu
from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.anatomy import Anatomy
from transformer_conformance.observing.tracing.graph import ancestors

_MOST_SUSPECTS, _GROUPS = 8, 4


def is_repeatable(outputs: Outputs, example: Example, ledger: Ledger) -> bool:
    """The other laws say nothing about a model that is not."""
    first = outputs(example.call)
    if first.isnan().any() or first.isposinf().any():
        ledger.breaks("GEN-1", "the output is not finite", None)
        return False
    ledger.holds("GEN-1")
    if gap := outputs.gap(outputs(example.call), first):
        if not ledger.is_broken("DRP-1"):
            ledger.breaks("GEN-5", f"two calls in evaluation mode differ, {gap}", None)
        return False
    ledger.holds("DRP-1")
    return True


def paths_agree(outputs: Outputs, example: Example, recorded: Tensor, ledger: Ledger) -> None:
    """The parts were judged on the recorded path, which has no fused attention."""
    if gap := outputs.gap(outputs(example.call), recorded):
        message = f"its fast path differs from the one in plain operations, {gap}"
        ledger.breaks("GEN-5", message, None, "paths-disagree")
    else:
        ledger.holds("GEN-5")


def gradients_arrive(outputs: Outputs, example: Example, anatomy: Anatomy) -> None:
    ledger, model, cut = anatomy.ledger, outputs.subject.model, anatomy.cut
    output = outputs(example.call, gradients=True)
    if not output.requires_grad:
        ledger.not_run["GEN-8"] = "the output has no gradient"
        return
    if gap := outputs.gap(on_the_cpu(output.detach()), outputs.recorded):
        message = f"its output with gradients differs from that without, {gap}"
        ledger.breaks("GEN-5", message, None, "paths-disagree")
    if _is_checkpointed(output):
        ledger.not_run["GEN-8"] = "a reentrant checkpoint hides its layers from autograd.grad"
        return
    feeding = ancestors([outputs.view.node], lambda node: node.live_operands)
    # The last product has a gradient if the output has, and is often half of the model.
    feeding -= set(list(cut.taps)[-1:]) if cut.lookups else set()
    taps = {
        name: tap
        for node, tap in cut.taps.items()
        if node in feeding and (name := tap.weight.node.parameter)
        if model.get_parameter(name).requires_grad and tap.input.rows > 1
    }
    scoring = {v.node for x in anatomy.attentions.values() for v in x.core.stretch.inputs}
    suspects = []
    try:
        for name, gradient in _gradients(output, {n: model.get_parameter(n) for n in taps}):
            tap = taps[name]
            if tap.output.node in scoring and _has_dead_columns(gradient):
                message = "the queries, the keys or the values get no gradient"
            elif gradient is None or not gradient.any():
                message = "a matrix that the output depends on gets no gradient"
            else:
                ledger.holds("GEN-8")
                continue
            suspects.append((name, message))
    except RuntimeError as error:
        ledger.not_run["GEN-8"] = f"its backward pass raises: {str(error)[:80]}"
    for name, message in suspects[:_MOST_SUSPECTS]:
        # A router with one clear winner, for example, rightly has no gradient.
        if changes_the_output(name, 1.25, outputs, example):
            ledger.breaks("GEN-8", message, taps[name].step.place)


def _gradients(
    output: Tensor, parameters: dict[str, Tensor]
) -> Iterator[tuple[str, Tensor | None]]:
    """In a few groups, so that they take little memory beside the model's."""
    upstream, names = torch.randn_like(output), list(parameters)
    for group in filter(None, (names[start::_GROUPS] for start in range(_GROUPS))):
        wanted = [parameters[name] for name in group]
        found = torch.autograd.grad(output, wanted, upstream, retain_graph=True, allow_unused=True)
        yield from zip(group, found, strict=True)
        del found


def _is_checkpointed(output: Tensor) -> bool:
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (step := waiting.pop()) and step not in seen:
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return any("Checkpoint" in step.name() for step in seen)


def _has_dead_columns(gradient: Tensor | None) -> bool:
    if gradient is None:
        return True
    matrix = gradient.flatten(1) != 0
    return bool(max((~matrix.any(axis)).float().mean() for axis in (0, 1)) > 0.3)


def changes_the_output(name: str, factor: float, outputs: Outputs, example: Example) -> bool:
    """Whether multiplying this parameter by `factor` does."""
    parameter = outputs.subject.model.get_parameter(name)
    before, stored = outputs(example.call), parameter.data
    parameter.data = factor * stored
    try:
        return not torch.equal(outputs(example.call), before)
    finally:
        parameter.data = stored
