"""The loss, read from the gradient that reaches the logits, whatever code computed it.

For cross-entropy each row of that gradient is w · (softmax(z) − q). That gives the token's weight
w, and from q its label and the smoothing.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.recording.passes import matching_rows

ELEMENTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Reading:
    """One tensor after the head, taken for logits. The tensors have one item per trained row."""

    values: Tensor
    rows: Tensor
    labels: Tensor
    weights: Tensor
    smoothing: float
    misfit: float
    """The share of a row's gradient that cross-entropy leaves unexplained, in all but a tenth."""
    is_precise: bool
    holds_probabilities: bool
    is_picked: bool
    """Whether the loss is just minus the mean of the values at the labels."""

    @property
    def fits(self) -> bool:
        return self.misfit < (0.02 if self.is_precise else 0.12)

    @property
    def tolerance(self) -> float:
        """Within which two weights are the same."""
        return 0.005 if self.is_precise else 0.04


def read(values: Tensor, gradient: Tensor, is_precise: bool) -> Reading | None:
    """None if no finite gradient arrived, as when a loss scale overflows."""
    width = values.shape[-1]
    z, g = values.detach().reshape(-1, width), gradient.reshape(-1, width)
    rows = g.any(-1).nonzero()[:, 0]
    if width < 2 or not len(rows) or not g.isfinite().all():
        return None
    parts = [
        _fit(z[chunk].float(), g[chunk].float(), is_precise)
        for chunk in torch.split(rows, max(1, ELEMENTS_AT_ONCE // width))
    ]
    labels, weights, smoothing, misfit = (
        torch.cat(part).cpu() for part in zip(*parts, strict=True)
    )
    labelled = weights != 0
    if not labelled.any():
        return None
    some_z, some_g = z[rows[:64]].float(), g[rows[:64]].float()
    are_probabilities = bool((some_z >= 0).all() and ((some_z.sum(-1) - 1).abs() < 0.02).all())
    return Reading(
        values=z,
        rows=rows.cpu()[labelled],
        labels=labels[labelled],
        weights=weights[labelled],
        smoothing=float(smoothing[labelled].median()),
        misfit=float(misfit[labelled].nan_to_num(9).quantile(0.9)),
        is_precise=is_precise,
        holds_probabilities=are_probabilities,
        is_picked=_is_picked(some_z, some_g),
    )


def _fit(z: Tensor, g: Tensor, is_precise: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Fits g = slope · p − floor − peak · onehot(label) to each row.

    The slope is a median over pairs of a likely and an unlikely token, so the label cannot move it.
    Where p is flat or short there is no slope to read, and smoothing looks like a smaller weight.
    """
    p, width = z.softmax(-1), z.shape[-1]
    high, low = (p.topk(min(7, width // 2), largest=top).indices for top in (True, False))
    p_high, p_low, g_high, g_low = (x.gather(1, i) for x in (p, g) for i in (high, low))
    slope = ((g_high - g_low) / (p_high - p_low)).median(1, True).values
    floor = (slope * p_low - g_low).median(1, True).values
    is_flat = p_high[:, -1:] <= p_low[:, -1:] * (1.01 if is_precise else 1.4)
    is_flat |= width < 10
    strongest = g.abs().argmax(1, True) if width > 2 else g.argmin(1, True)
    others = p.scatter(1, strongest, 0).sum(1, True)
    slope = torch.where(is_flat, -g.gather(1, strongest) / others, slope)
    floor = torch.where(is_flat, 0, floor)
    residue = g - slope * p + floor
    largest, labels = residue.abs().topk(2)
    peak = -residue.gather(1, labels[:, :1])
    weight = peak + floor * width
    # One more column may be apart: smoothing often leaves out the padding id.
    apart = largest.sum(1, True) if width >= 10 else largest[:, :1]
    misfit = (residue.abs().sum(1, True) - apart) / weight.abs()
    misfit += ((slope / weight - 1).abs() - 0.05).clamp(min=0)  # A z-loss adds a little slope.
    has_label = peak.abs() > 0.01 * slope.abs()
    smoothing = floor * width / weight
    return labels[:, 0], torch.where(has_label, weight, 0)[:, 0], smoothing[:, 0], misfit[:, 0]


def _is_picked(z: Tensor, g: Tensor) -> bool:
    if len(g) < 2 or ((g != 0).sum(1) != 1).any():
        return False
    slopes, picked = g[g != 0], z[g != 0]
    is_even = slopes.max() < 0 and slopes.min() / slopes.max() < 1.001
    return bool(is_even and picked.std() > 0.01 * picked.abs().mean())


def best_reading(readings: list[Reading]) -> Reading | None:
    """The earliest that fits well: after a cap or a scale on the logits, if there is one."""
    fitting = [reading for reading in readings if reading.fits]
    least = min((reading.misfit for reading in fitting), default=0)
    return next((reading for reading in fitting if reading.misfit <= 2 * least + 1e-4), None)


def head_rows(reading: Reading, at_head: Reading) -> Tensor:
    """For each row that `reading` trains, which row of the head's result it is, or −1."""
    if len(reading.rows) == len(at_head.rows):
        return at_head.rows
    return matching_rows(reading.values[reading.rows], at_head.values)


def judge_loss(ledger: Ledger, readings: list[Reading], is_vocabulary: bool, at: str) -> None:
    """`readings` follow the logits from the head on."""
    best = best_reading(readings)
    if any(reading.holds_probabilities and reading.fits for reading in readings):
        message = "cross-entropy is taken of values that are already probabilities"
        ledger.fails("OBJ-1", "softmax-before-loss", message, at)
    elif readings[0].is_picked or any(r.holds_probabilities and r.is_picked for r in readings):
        kind = "logit" if readings[0].is_picked else "probability"
        message = f"the loss is minus the label's {kind}, not its log-probability"
        ledger.fails("OBJ-1", "log-softmax-missing", message, at)
    elif best:
        ledger.holds("OBJ-1")
        smoothing = round(best.smoothing, 3 if best.is_precise else 1)
        kind = f"with smoothing {smoothing:g}" if smoothing > 0.002 else "with no smoothing"
        classes = best.values.shape[-1]
        ledger.state("loss", "form", f"cross-entropy over {classes:,} classes, {kind}")
    elif is_vocabulary:
        misfit = min(1, *(reading.misfit for reading in readings))
        message = f"cross-entropy leaves {misfit:.0%} of the gradient at the logits unexplained"
        ledger.differs("OBJ-1", "loss-of-another-form", message, at)
    else:
        ledger.skip("the loss is not over a vocabulary, and is no cross-entropy", "OBJ-1", "OBJ-2")


@dataclass(frozen=True)
class Weighing:
    """How much the tokens of one pass weigh."""

    weight: float
    tokens: int
    is_even: bool
    tolerance: float
    slots: tuple[int, ...]
    """What a count that includes padding would be. It is empty if there is no padding."""

    @classmethod
    def of(cls, reading: Reading, slots: tuple[int, ...]) -> "Weighing":
        low, weight, high = reading.weights.quantile(torch.tensor([0.1, 0.5, 0.9])).tolist()
        is_even = high - low < 5 * reading.tolerance * abs(weight)
        return cls(weight, len(reading.rows), is_even, reading.tolerance, slots)


def judge_weights(ledger: Ledger, passes: list[Weighing], at: str) -> None:
    """The passes of one update."""
    # Preferences and rewards give weights of both signs.
    if not all(one.is_even and one.weight * passes[0].weight > 0 for one in passes):
        ledger.skip("the tokens have weights of their own", "OBJ-2")
        return
    tokens, total = sum(p.tokens for p in passes), sum(p.tokens * p.weight for p in passes)
    shares = [one.weight * tokens / total for one in passes]
    tolerance = max(one.tolerance for one in passes)
    ledger.state("loss", "weights", f"{tokens:,} labels in an update weigh {total:.3g} in all")
    if total < 0:
        ledger.differs("OBJ-1", "loss-negated", "the gradient makes every label less likely", at)
    elif max(shares) - min(shares) > tolerance:
        sums = [one.tokens * one.weight for one in passes]
        are_means = max(sums) / min(sums) < 1 + tolerance
        message = f"a token weighs from {min(shares):.3f} to {max(shares):.3f} of an equal share"
        ledger.differs("OBJ-2", "mean-of-means" if are_means else "passes-unequal", message, at)
    elif total < 1 - 2 * tolerance and all(
        any(abs(one.weight * slots * len(passes) - 1) < tolerance for slots in one.slots)
        for one in passes
    ):
        message = f"the labels weigh {total:.3f} in all, which is their share of the padded batch"
        ledger.differs("OBJ-2", "padding-counted", message, at)
    else:
        ledger.holds("OBJ-2")
