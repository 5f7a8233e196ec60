"""A mixture of experts, judged at the core that weighs the experts' outputs for each token.

The choice of experts stays as it was recorded, so it is checked on the recorded logits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.comparing import PAPER, Sample, dtype_of, rounded, tidy
from transformer_conformance.observing.tracing.cutting import Cut
from transformer_conformance.observing.tracing.graph import Place, ancestors
from transformer_conformance.observing.tracing.stretch import Stretch
from transformer_conformance.observing.tracing.taps import Tap
from transformer_conformance.records.dtypes import Array
from transformer_reference import experts as reference
from transformer_reference.attention import softmax
from transformer_reference.cells import sigmoid
from transformer_reference.substitution import Reference


@dataclass(frozen=True, eq=False)
class Experts:
    router: Tap
    writers: list[Tap]
    """The last product of each expert that ran."""
    tokens: Tensor
    """For each row of those products, one after another."""
    choices: Tensor
    """The expert of each such row."""
    is_used: Tensor
    """Whether each such row has a weight. Some code runs every expert on every token."""
    weighting: str
    place: Place

    @property
    def active(self) -> int:
        return int(self.is_used.sum()) // self.router.output.rows

    def __str__(self) -> str:
        return f"{self.active} of {self.router.output.width} experts ({self.weighting})"


def judge_experts(stretch: Stretch, cut: Cut, ledger: Ledger) -> Experts | None:
    """None unless a router's logits choose and weigh the rows of the other inputs."""
    chosen_by = ancestors(
        (node for node in stretch.constants if node.is_routed),
        lambda node: [] if node in cut.sources else node.operands,
    )
    # Where every expert counts for every token, nothing is chosen.
    chosen_by = chosen_by or {v.node for v in stretch.inputs if 1 < v.width < stretch.output.width}
    routers = [tap for node, tap in cut.taps.items() if node in chosen_by]
    writers = [cut.taps.get(view.node) for view in stretch.inputs if view.node not in chosen_by]
    widths = {tap and tap.output.width for tap in writers}
    if len(routers) != 1 or widths != {stretch.output.width}:
        return None
    mixer = _Mixer(stretch, routers[0], [tap for tap in writers if tap])
    if not stretch.is_routed and sum(mixer.sizes) != mixer.logits.numel():
        return None
    if not mixer.find_rows():
        return None
    stored = (node.value for node in chosen_by if not node.step and node.is_real)
    biases = [x.double().cpu().numpy() for x in stored if len(x) == mixer.logits.shape[1]]
    weighting = _judge_weights(mixer, biases, ledger)
    if not ledger.has_finding_at(stretch.place):
        _judge_choice(mixer, biases, ledger)
    ledger.covers(p for node in (*chosen_by, *stretch.constants) for p in node.parameters)
    rows = mixer.tokens, mixer.choices, mixer.is_used
    return Experts(mixer.router, mixer.writers, *rows, weighting, stretch.place)


def judge_dispatch(experts: Experts, readers: Sequence[Sequence[Tap]], ledger: Ledger) -> None:
    """`readers` holds each writer's first products. Each row is its token's, in its expert."""
    sizes = [tap.output.rows for tap in experts.writers]
    matrices: dict[int, set[tuple[float, ...]]] = {}
    states = experts.router.input.matrix.float().cpu()
    rows = (torch.split(x, sizes) for x in (experts.tokens, experts.choices, experts.is_used))
    for writer, firsts, tokens, choices, used in zip(experts.writers, readers, *rows, strict=True):
        for tap in firsts:
            got, expected = tap.input.matrix.float().cpu(), states[tokens]
            if got.shape == expected.shape and not torch.allclose(got[used], expected[used], 1e-2):
                message = "the experts do not read the rows that the router read"
                ledger.differs("MOE-1", message, tap.step.place, choice=("routing", "other"))
                return
        taps = [tap for tap in (*firsts, writer) if tap.output.rows == len(tokens)]
        marks = list(zip(*map(_matrix_of_each_row, taps), strict=True))
        for row in used.nonzero().flatten().tolist():
            matrices.setdefault(int(choices[row]), set()).add(marks[row])
    if any(len(marks) > 1 for marks in matrices.values()):
        message = "an expert's output is weighted by another expert's score"
        ledger.breaks("MOE-1", message, experts.place)


class _Mixer:
    """The core as a function of the logits, and of one number for each row of the experts."""

    def __init__(self, stretch: Stretch, router: Tap, writers: list[Tap]) -> None:
        self.stretch, self.router, self.writers = stretch, router, writers
        self.logits = router.output.matrix.to("cpu", torch.float64)
        self.sizes = [tap.output.rows for tap in writers]
        self.tokens = self.choices = self.is_used = torch.zeros(0, dtype=torch.long)

    def __call__(self, logits: Tensor, outputs: Tensor, precise: bool = True) -> Tensor:
        blocks = iter(torch.split(outputs.expand(-1, self.stretch.output.width), self.sizes))
        own = self.router.output.node
        inputs = (logits if view.node is own else next(blocks) for view in self.stretch.inputs)
        return self.stretch(*inputs, precise=precise)

    def find_rows(self) -> bool:
        """A row's weight is a gradient, and it rises fastest with the logit of its own expert."""
        count = len(self.logits)
        ones = torch.ones(sum(self.sizes), 1, dtype=torch.float64, requires_grad=True)
        y = self(self.logits, ones)[:, 0]
        if len(y) != count or not y.requires_grad:
            return False
        (weights,) = torch.autograd.grad(y.sum(), ones, retain_graph=True)
        (numbered,) = torch.autograd.grad(y @ torch.arange(count, dtype=y.dtype), ones)
        self.is_used = weights.flatten() != 0
        tokens, used = (numbered / weights).flatten().nan_to_num(0), self.is_used.nonzero()[:, 0]
        if not len(used) or len(used) % count:
            return False
        self.tokens = tokens.round().long()
        slots = used[self.tokens[used].argsort(stable=True)].reshape(count, -1)
        if (tokens[slots] - torch.arange(count)[:, None]).abs().max() > 1e-6:
            return False
        self.choices = torch.zeros_like(self.tokens)
        for rows in slots.T:
            logits, alone = self.logits.clone().requires_grad_(), torch.zeros_like(ones)
            alone[rows] = 1
            y = self(logits, alone)[:, 0]
            slopes = torch.autograd.grad(y.sum(), logits)[0] if y.requires_grad else 0 * logits
            is_flat = slopes.abs().amax(1) < 1e-12
            self.choices[rows] = torch.where(is_flat, logits.argmax(1), slopes.argmax(1))
        return bool((self.chosen.sum(1) == slots.shape[1]).all())

    @property
    def chosen(self) -> Array:
        chosen = np.zeros(self.logits.shape, bool)
        chosen[self.tokens[self.is_used], self.choices[self.is_used]] = True
        return chosen


@dataclass(frozen=True)
class _Weighting:
    scores: str
    weights: str
    chosen: Array
    bias: Array | float = 0.0
    factor: float = 1.0

    @property
    def fault(self) -> str:
        if self.weights == "softmax":
            return "router-softmax-twice"
        return "choice-bias-in-weights" if np.any(self.bias) else ""

    def gates(self, ref: Reference, logits: Any) -> Any:
        scores = getattr(ref, self.scores)(logits) + self.bias
        if self.weights == "softmax":
            return ref.softmax(scores, self.chosen)
        kept = np.where(self.chosen, scores, 0.0)
        return ref.renormalised(kept) if self.weights == "renormalised" else kept

    def formula(self, ref: Reference, logits: Any, outputs: Any) -> Any:
        return ((self.gates(ref, logits) * self.factor)[:, None, :] @ outputs)[:, 0]


def _judge_weights(mixer: _Mixer, biases: Sequence[Array], ledger: Ledger) -> str:
    """On logits that are stretched, which changes the weights and keeps their order."""
    stretch, chosen, used = mixer.stretch, mixer.chosen, mixer.is_used
    logits = mixer.logits * 2.0 ** (1.5 / mixer.logits.std()).log2().round().clamp(-20, 20)
    logits = logits if len(mixer.tokens) == used.sum() else mixer.logits  # Or a threshold may tip.
    outputs = rounded(torch.randn(len(mixer.tokens), stretch.output.width), stretch.dtype)
    spread = np.zeros((*chosen.shape, min(8, stretch.output.width)))
    spread[mixer.tokens[used], mixer.choices[used]] = outputs[used, :8]
    got = mixer(logits, outputs, precise=False)[:, :8].numpy()
    sample = Sample([logits.numpy(), spread], got, dtype_of(stretch.dtype))
    totals = mixer(logits, torch.ones_like(outputs))[:, 0].numpy()

    offsets: list[Array | float] = [0.0, *biases]
    forms = product(offsets, ("renormalised", "raw", "softmax"), ("softmax", "sigmoid"))
    for found in (_Weighting(scores, weights, chosen, bias) for bias, weights, scores in forms):
        factors = totals / found.gates(PAPER, logits.numpy()).sum(1)
        found = replace(found, factor=tidy(float(np.median(factors)), 1e-5))
        if not (np.allclose(factors, found.factor, 1e-4) and sample.matches(found.formula)):
            continue
        if found.fault:
            message = "the experts' weights are not the router's scores"
            ledger.breaks("MOE-1", message, stretch.place, found.fault)
            return "other weights"
        ledger.holds("MOE-1", sample.difference(found.formula).units)
        ledger.chooses("router_scores", found.scores)
        ledger.chooses("expert_weights", found.weights)
        ledger.chooses("routed_multiplier", found.factor)
        times = "" if found.factor == 1 else f", times {found.factor:g}"
        return f"{found.scores}, {found.weights}{times}"
    rows, tokens = len(mixer.tokens), len(chosen)
    if chosen.sum() == tokens < rows < chosen.size and rows % tokens == 0:
        message = f"{rows // tokens} experts run for each token, and only one reaches the result"
        ledger.breaks("MOE-1", message, stretch.place, "experts-overwritten")
        return "other weights"
    message = "the experts' weights are neither a softmax nor a sigmoid of the router's logits"
    ledger.differs("MOE-1", message, stretch.place, choice=("routing", "other"))
    return "other weights"


def _judge_choice(mixer: _Mixer, biases: Sequence[Array], ledger: Ledger) -> None:
    chosen, logits = mixer.chosen, mixer.logits.numpy()
    active, place = int(chosen[0].sum()), mixer.router.step.place
    tie = 4 * dtype_of(mixer.stretch.dtype).roundoff

    def are_highest(scores: Array, preferred: Array) -> bool:
        lowest = np.where(chosen, preferred, np.inf).min(1)
        highest = np.where(chosen, -np.inf, preferred).max(1)
        return bool((lowest >= highest - tie * np.abs(scores).max()).all())

    for bias, scores in product([0.0, *biases], (softmax(logits), sigmoid(logits), logits)):
        for groups, kept, preferred in _limits(scores + bias, active):
            if are_highest(scores, preferred):
                ledger.chooses("active_experts", str(active))
                ledger.chooses("choice_bias", "present" if np.any(bias) else "absent")
                ledger.chooses("expert_groups", float(groups))
                ledger.chooses("kept_groups", float(kept))
                return
    message = f"the chosen experts are not the {active} with the highest scores"
    if are_highest(logits, -logits):
        ledger.breaks("MOE-1", message, place, "router-picks-lowest")
    else:
        ledger.differs("MOE-1", message, place, choice=("routing", "other"))


def _limits(scores: Array, active: int) -> Iterator[tuple[int, int, Array]]:
    """The scores as they are, and within each number of best groups."""
    yield 1, 1, scores
    count = scores.shape[1]
    for groups in (n for n in range(2, min(count, 17)) if count % n == 0):
        for kept, counted in product(range(1, groups), (1, 2)):
            if kept * count // groups >= active:
                yield groups, kept, reference.within_best_groups(scores, groups, kept, counted)


def _matrix_of_each_row(tap: Tap) -> list[float]:
    """A number that tells apart the matrices that its rows are multiplied by."""
    marks = tap.weight.value[..., :4, :4].double().sum((-2, -1)).flatten().cpu()
    if tap.step.name == "_grouped_mm":
        ends = tap.step.reads[2].value.long().cpu()
        return marks.repeat_interleave(ends.diff(prepend=ends.new_zeros(1))).tolist()
    return marks.repeat_interleave(tap.output.rows // len(marks)).tolist()
