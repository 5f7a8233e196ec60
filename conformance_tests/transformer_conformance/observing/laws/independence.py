"""What a result must not depend on: later positions, padding, and the other samples."""

from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor

from transformer_conformance.observing.calls import Call
from transformer_conformance.observing.example import Example, Padded
from transformer_conformance.observing.laws.outputs import Outputs
from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.subject import seeded
from transformer_conformance.observing.tracing.graph import Place


def later_positions_leak(
    outputs: Outputs, example: Example, name: str, training: bool = False
) -> tuple[str, Place | None] | None:
    """What shows a leak in the sequence `name`, and where. None if its positions are not seen."""
    length = example.axes.length(example.call, name)

    def run(call: Call) -> Tensor:
        with seeded(0):  # Every run drops the same elements.
            return outputs(call, training)

    before = run(example.call)
    if length < 2 or outputs.at_positions(before, torch.ones(length, dtype=torch.bool)) is None:
        return None
    for first in dict.fromkeys((1, length // 2, length - 1)):
        later = np.arange(length) >= first
        other = example.refilled(example.call, {name: later})
        got, expected = (
            outputs.at_positions(x, torch.tensor(~later)) for x in (run(other), before)
        )
        if got is not None and expected is not None and (gap := outputs.gap(got, expected)):
            place = outputs.first_to_spread(example.call, other, later.mean(), training)
            return f"changing the positions from {first} on changes earlier outputs, {gap}", place
    return "", None


def padding_is_not_read(
    outputs: Outputs,
    example: Example,
    padded: Padded,
    hidden: Collection[str],
    name: str,
    enter: Callable[[str, str, Place | None], None],
    ledger: Ledger,
) -> None:
    """`hidden` are the sequences whose padding is meant to be hidden.

    `name` is the sequence that the output's positions stand for, and `enter` records a breach.
    """
    lengths = {other: example.axes.length(padded.call, other) for other in hidden}
    pads = {other: padded.marks[n] for other, n in lengths.items() if n in padded.marks}
    real = example.real_positions(padded, name)

    def real_part(output: Tensor) -> Tensor:
        part = None if real is None else outputs.at_positions(output, real)
        return output if part is None else part

    result = outputs(padded.call)
    expected = real_part(result)
    if not expected.isfinite().all() and outputs.recorded.isfinite().all():
        ledger.breaks("MSK-3", "with padding, the output at real positions is not finite", None)
        return
    if padded.is_by_mask and not ledger.is_broken("MSK-2"):
        other = example.refilled(padded.call, pads)
        if gap := outputs.gap(real_part(outputs(other)), expected):
            share = max(x.mean() for x in pads.values())
            place = outputs.first_to_spread(padded.call, other, share)
            enter("MSK-2", f"what the padding holds changes the output, {gap}", place)
        else:
            ledger.holds("MSK-2")
    real_lengths = {len(x): int((~x).sum()) for x in pads.values()}
    is_on_the_right = all(x[real_lengths[len(x)] :].all() for x in pads.values())
    others = (example.axes.length(padded.call, x) for x in example.contents if x not in pads)
    is_on_the_right &= real_lengths.keys().isdisjoint(others)  # Or those would be cut too.
    if is_on_the_right and not ledger.is_broken("MSK-2"):
        short = outputs(example.axes.resized(padded.call, real_lengths))
        is_cut = name in pads and expected is not result
        got = outputs.at_positions(short, real[real]) if is_cut and real is not None else None
        got = real_part(short) if got is None else got
        if got.shape == expected.shape and (gap := outputs.gap(expected, got)):
            enter("MSK-3", f"padding on the right changes the output, {gap}", None)
        elif got.shape == expected.shape:
            ledger.holds("MSK-3")


def samples_are_apart(
    outputs: Outputs, example: Example, padded: Padded | None, has_experts: bool, ledger: Ledger
) -> None:
    """A sample gives in a batch what it gives alone, also beside one that is padded otherwise."""
    plain = [example.call, example.refilled(example.call)]
    for pair in (plain, *([[padded.call, plain[1]]] if padded else [])):
        gap = _gap_in_a_batch(outputs, example, pair)
        # Rounding can tip a choice of experts, but hardly twice.
        if gap and _gap_in_a_batch(outputs, example, [example.refilled(call) for call in pair]):
            other = example.refilled(pair[1]) if pair is plain else pair[0]
            both = example.axes.joined(*pair)
            place = outputs.first_to_spread(both, example.axes.joined(pair[0], other), 0.5)
            message = f"a sample's output changes beside another sample, {gap}"
            if pair is not plain:
                ledger.breaks(
                    "GEN-6",
                    f"{message}, if only one is padded",
                    place,
                    *_misaligned(outputs, example, pair),
                )
            elif has_experts:
                ledger.differs("MOE-2", message, place, choice=("expert_capacity", "limited"))
            else:
                ledger.breaks("GEN-6", message, place)
            return
        ledger.holds("GEN-6")


def _misaligned(outputs: Outputs, example: Example, pair: list[Call]) -> list[str]:
    """The evidence for mixed-up masks is that all is well when both samples have the same one."""
    alike = [pair[0], example.refilled(pair[0])]
    return [] if _gap_in_a_batch(outputs, example, alike) else ["masks-misaligned"]


def _gap_in_a_batch(outputs: Outputs, example: Example, pair: list[Call]) -> str:
    alone, both = [outputs(call) for call in pair], outputs(example.axes.joined(*pair))
    if both.numel() != 2 * alone[0].numel():
        return ""
    if both.ndim > alone[0].ndim:
        alone = [x[None] for x in alone]
    axis = next(a for a, size in enumerate(both.shape) if size != alone[0].shape[a])
    # If samples and positions share an axis, either may be the inner one.
    joined = (torch.stack(alone, axis + inner).reshape(both.shape) for inner in (0, 1))
    return min((outputs.gap(both, expected) for expected in joined), key=len)
