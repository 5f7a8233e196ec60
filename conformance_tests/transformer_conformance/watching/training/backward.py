"""One backward pass of the script: it runs as it would, and is read on the way and afterwards."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.recording.passes import Product, token_entry
from transformer_conformance.watching.recording.tracer import Tracer
from transformer_conformance.watching.training import batches, loss, sight
from transformer_conformance.watching.training.batches import NONE, Batch
from transformer_conformance.watching.training.end_token import EndTokens
from transformer_conformance.watching.training.fused_loss import over_all_states, read_fused


class Backward:
    def __init__(self, ledger: Ledger, products: list[Product], tracer: Tracer, at: str) -> None:
        self.ledger, self.tracer, self.at = ledger, tracer, at
        self.products = [product for product in products if product.output.requires_grad]
        # A teacher's logits have no gradient either, but nothing before them learns.
        hidden = [
            p for p in products if p not in self.products and any(e.learns for e in p.entries)
        ]
        whole = filter(None, map(over_all_states, hidden))
        self._fused = list({(id(p.operand), p.output.shape): p for p in whole}.values())
        self._gradients: dict[int, Tensor] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Keeps the gradient that reaches each tensor after a head, or a fused head's input."""
        tensors = [tensor for product in self.products for tensor in product.trail]
        hooks = [
            tensor.register_hook(partial(self._keep, id(tensor)))  # type: ignore[no-untyped-call]
            for tensor in (*tensors, *(head.operand for head in self._fused))
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        reached = self._gradients.keys()
        self.products = [p for p in self.products if reached & set(map(id, p.trail))]
        self.products += [head for head in self._fused if id(head.operand) in reached]

    def judge(self, may_look: bool, ends: EndTokens) -> list[loss.Weighing]:
        """`may_look` says that the graph was kept. Gives the weights of the main head's passes."""
        ledger, at = self.ledger, self.at
        readings = {head: self._read(head) for head in self._heads()}
        best = {head: loss.best_reading(own) for head, own in readings.items()}
        heads = [head for head in readings if best[head]] or list(readings)
        if not heads:
            ledger.skip("the loss was not traced to a product with a weight", "OBJ-1", "BATCH-1")
        arranged: dict[Product, Batch] = {}
        for head in heads:
            if head.output.isnan().any():
                ledger.fails("OBJ-1", "not-finite", "the logits hold NaN", at)
            elif readings[head]:
                loss.judge_loss(ledger, readings[head], head.tape is not None, at)
            elif head in self._fused:
                reason = "the loss is fused, and no label could be read from it"
                ledger.skip(reason, "OBJ-1", "OBJ-2", "BATCH-1", "BATCH-2", "BATCH-5", "BATCH-6")
            else:
                ledger.skip("no label could be read from the gradient", "OBJ-1", "OBJ-2")
            if batch := self._arrange(head, best[head], readings[head]):
                arranged[head] = batch
        predicts_next = any(batch.shift == 1 for batch in arranged.values())
        for head, batch in arranged.items():
            batches.judge_labels(ledger, batch, predicts_next, at)
            ends.judge(batch, at)
            if may_look and not (predicts_next and batch.shift != 1):
                sight.judge_sight(ledger, batch, head, self.tracer, at)
        return [
            loss.Weighing.of(reading, _slots(arranged.get(head)))
            for head in heads
            if (reading := best[head])
            and not (predicts_next and head in arranged and arranged[head].shift != 1)
        ]

    def checksum(self) -> int:
        """Of the tokens that were trained on; 0 if there were none."""
        lookups = [entry for product in self.products for entry in product.lookups]
        ids = token_entry(lookups, self._heads()[0].output.shape[-1]).ids if lookups else None
        return 0 if ids is None else zlib.crc32(ids.cpu().numpy().tobytes())

    def _heads(self) -> list[Product]:
        """The widest products: a router's or a pooler's only adds an auxiliary loss."""
        widest = max((product.output.shape[-1] for product in self.products), default=0)
        return [product for product in self.products if product.output.shape[-1] == widest]

    def _keep(self, key: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._gradients[key] = gradient.detach()

    def _read(self, head: Product) -> list[loss.Reading]:
        if head in self._fused:
            weights = self.tracer.weights.among(head.own_bits)
            fused = read_fused(head, self._gradients[id(head.operand)], weights)
            return [fused] if fused else []
        reached = [tensor for tensor in head.trail if id(tensor) in self._gradients]
        readings = (
            loss.read(tensor, self._gradients.pop(id(tensor)), tensor.element_size() >= 4)
            for tensor in reached
        )
        return [reading for reading in readings if reading]

    def _arrange(
        self, head: Product, best: loss.Reading | None, readings: list[loss.Reading]
    ) -> Batch | None:
        labels = torch.full((head.output.shape[:-1].numel(),), NONE)
        if best and len(readings[0].values) == len(labels):
            rows = loss.head_rows(best, readings[0])
            labels[rows[rows != NONE]] = best.labels[rows != NONE]
        batch = batches.arrange(head, labels)
        if (not batch or batch.shift is None) and batches.transposed_labels(head, labels):
            message = "the labels are the next tokens, but in the order of the other axis"
            self.ledger.fails("BATCH-1", "labels-transposed", message, self.at)
            return None
        if not batch:
            reason = "neither labels nor padding show the axis of the positions"
            self.ledger.skip(
                reason if head.lookups else "the input is not tokens",
                *("BATCH-1", "BATCH-5", "BATCH-6", *sight.REQUIREMENTS),
            )
        return batch


def _slots(batch: Batch | None) -> tuple[int, ...]:
    """The size of a padded batch, with and without the position that a shift drops."""
    if not batch or batch.is_pooled or not batch.tokens.padding:
        return ()
    samples, length = batch.tokens.ids.shape
    return samples * length, samples * (length - 1)
