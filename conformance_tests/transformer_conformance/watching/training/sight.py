"""What each position sees, read from the gradient of its state with respect to the input vectors.

This uses the graph of the script's own pass, so it judges the masks that the script really built.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.recording.passes import Entry, Product
from transformer_conformance.watching.recording.tracer import Tracer
from transformer_conformance.watching.training.batches import NONE, Batch, Tokens, shifted
from transformer_conformance.watching.training.second_pass import gradients_at

REQUIREMENTS = ("BATCH-2", "BATCH-3", "BATCH-4", "BATCH-7")
_NOISE = 1e-4
"""Of the gradient from the context. A mask gives exactly 0, but a subtracted maximum may not."""


@dataclass(frozen=True)
class Sight:
    """What one position in each of some samples sees."""

    samples: Tensor
    positions: Tensor
    reach: dict[Entry, Tensor]
    """The size of the gradient at each token, (batch, length)."""
    context: float
    """Its sum over all tokens but the positions' own."""

    def sees(self, part: Tensor) -> bool:
        return float(part.sum()) > _NOISE * self.context


def judge_sight(ledger: Ledger, batch: Batch, head: Product, tracer: Tracer, at: str) -> None:
    main = batch.tokens
    others = [Tokens(e, main.is_time_first) for e in head.lookups if _are_tokens(e, main.entry)]
    inputs = [main, *(tokens for tokens in others if len(tokens.ids) == len(main.ids))]
    if not (main.entry.edge and batch.states.requires_grad):
        ledger.skip("no gradient leads from the head to the tokens", *REQUIREMENTS)
        return
    starts = _document_starts(batch)
    for half in (0, 1)[: len(main.ids)]:
        try:
            sight = _look(batch, inputs, starts, half, tracer.weights.all)
        except RuntimeError as error:
            reason = f"the pass cannot be differentiated twice ({str(error).split('.')[0]})"
            ledger.skip(reason, *REQUIREMENTS)
            return
        if not sight:
            continue
        if batch.shift == 0 and sight.reach[main.entry][sight.samples, sight.positions].any():
            message = "each label is the token that its position reads"
            ledger.fails("BATCH-1", "input-not-shifted", message, at)
        if not sight.context:
            ledger.skip("no position saw another, as when outputs start at zero", *REQUIREMENTS)
            continue
        for requirement in REQUIREMENTS:
            ledger.skips.pop(requirement, None)  # An earlier pass may have shown nothing.
        if len(main.ids) > 1 and not tracer.batch_norms:
            if _mixes_samples(sight) and not batch.is_axis_certain:
                ledger.skip("the axis of the positions is not certain", *REQUIREMENTS)
                return
            if _mixes_samples(sight):
                message = "a sample's result depends on the other samples of its batch"
                ledger.fails("BATCH-3", "attends-across-batch", message, at)
                continue
            ledger.holds("BATCH-3")
        if batch.shift == 1:
            _judge_future(ledger, sight, main, at)
        for tokens in inputs:
            is_causal = tokens is main and batch.shift == 1
            _judge_padding(ledger, sight, tokens, is_causal, head.mixers, at)
        if starts is not None:
            _judge_documents(ledger, sight, main, starts, at)


def _are_tokens(entry: Entry, main: Entry) -> bool:
    assert entry.ids is not None
    assert main.ids is not None
    is_like = entry.ids.ndim == main.ids.ndim and entry is not main
    return is_like and not entry.holds_positions and entry.edge is not None


def _look(
    batch: Batch, inputs: list[Tokens], starts: Tensor | None, half: int, weights: list[Tensor]
) -> Sight | None:
    """From a real position in every other sample: the rest of the batch shows any mixing."""
    generator = torch.Generator().manual_seed(half)
    usable = batch.is_real & (batch.rows != NONE)
    if (batch.labels != NONE).any():
        usable &= batch.labels != NONE
    usable[1 - half :: 2] = False
    merit = torch.rand(usable.shape, generator=generator)
    if batch.shift == 1:
        merit += 2 * (batch.labels == shifted(batch.tokens.ids, 1))
        merit[:, 0] -= 1
    if starts is not None:
        merit += starts > 0
    samples = usable.any(1).nonzero()[:, 0]
    if not len(samples):
        return None
    positions = torch.where(usable, merit, -9).argmax(1)[samples]
    states = batch.states
    seed = torch.zeros(states.shape[:-1].numel(), states.shape[-1])
    seed[batch.rows[samples, positions]] = torch.randn(
        len(samples), len(seed.T), generator=generator
    )
    edges = [tokens.entry.edge for tokens in inputs if tokens.entry.edge]
    gradients = gradients_at(edges, states, seed.view(states.shape).to(states), weights)
    reach = {
        tokens.entry: tokens.arranged(gradient.double().abs().sum(-1))
        for tokens, gradient in zip(inputs, gradients, strict=True)
        if gradient is not None and gradient.isfinite().all()
    }
    if batch.tokens.entry not in reach:
        return None
    around = {entry: sizes.clone() for entry, sizes in reach.items()}
    around[batch.tokens.entry][samples, positions] = 0
    return Sight(samples, positions, reach, sum(float(sizes.sum()) for sizes in around.values()))


def _mixes_samples(sight: Sight) -> bool:
    return any(sight.sees(sizes.index_fill(0, sight.samples, 0)) for sizes in sight.reach.values())


def _judge_future(ledger: Ledger, sight: Sight, tokens: Tokens, at: str) -> None:
    reach = sight.reach[tokens.entry][sight.samples]
    ahead = torch.arange(reach.shape[1]) - sight.positions[:, None]
    if not sight.sees(reach[ahead > 0]):
        ledger.holds("BATCH-2")
        return
    # Each layer can add one step to a leak, and each step is much fainter than the last.
    farthest = int(ahead[reach > 0].max())
    room = int(ahead[~tokens.padding.runs[sight.samples]].max() if tokens.padding else ahead.max())
    if (ahead < 0).any() and not sight.sees(reach[ahead < 0]):
        fault = "causal-reversed"
    else:
        fault = "causal-off-by-one" if farthest < room else "causality-missing"
    message = f"a position sees the later tokens that it is to predict, up to {farthest} ahead"
    ledger.fails("BATCH-2", fault, message, at)


def _judge_padding(
    ledger: Ledger, sight: Sight, tokens: Tokens, is_causal: bool, mixers: frozenset[str], at: str
) -> None:
    if not tokens.padding or tokens.entry not in sight.reach:
        return
    reach, padding = sight.reach[tokens.entry][sight.samples], tokens.padding
    certain, real = padding.certain[sight.samples], ~padding.runs[sight.samples]
    if is_causal:
        real &= torch.arange(reach.shape[1]) <= sight.positions[:, None]
    if not mixers:
        ledger.skip("with no attention or recurrence, the model has no mask", "BATCH-4")
    elif sight.sees(reach[certain]):
        is_inverted = (reach[real] == 0).float().mean() > 0.75 and (reach[certain] > 0).all()
        message = f"a real position depends on the padding (id {padding.token}) of its sample"
        find = ledger.differs if "recurrence" in mixers else ledger.fails
        find("BATCH-4", "mask-inverted" if is_inverted else "padding-seen", message, at)
    elif certain.any():
        ledger.holds("BATCH-4")


def _document_starts(batch: Batch) -> Tensor | None:
    """For each position, where its document starts, if the model gets positions that restart."""
    real = batch.is_real[:, 1:] & batch.is_real[:, :-1]
    for positions in batch.tokens.companions:
        if positions.dtype == torch.bool or batch.is_pooled or not real.any():
            continue
        if torch.equal(positions, batch.tokens.ids) or torch.equal(positions, batch.labels):
            continue
        counts = positions.diff() == 1
        restarts = (positions[:, 1:] == positions.min()) & (positions.diff() < 0) & real
        if restarts.any() and (counts | restarts)[real].all() and counts.sum() > 2 * restarts.sum():
            marks = torch.where(restarts, torch.arange(1, positions.shape[1]), 0)
            return torch.nn.functional.pad(marks, (1, 0)).cummax(1).values
    return None


def _judge_documents(ledger: Ledger, sight: Sight, tokens: Tokens, starts: Tensor, at: str) -> None:
    reach = sight.reach[tokens.entry][sight.samples]
    elsewhere = starts[sight.samples] != starts[sight.samples, sight.positions, None]
    earlier = elsewhere & (torch.arange(reach.shape[1]) < sight.positions[:, None])
    if sight.sees(reach[earlier]):
        message = "positions restart at each document, but a document sees the one before it"
        ledger.fails("BATCH-7", "packing-leaks", message, at)
    elif earlier.any():
        ledger.holds("BATCH-7")
