"""A model that is never trained on the end token never learns to stop."""

import torch

from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.padding import Padding
from transformer_conformance.watching.training.batches import NONE, Batch

_FEWEST_BATCHES = 3


class EndTokens:
    """Where the end token is also the padding and no mask parts them, one batch shows nothing.

    Several do: if batches are as wide as their longest sample, and that sample always ends in
    one such token, then the token is part of the text.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self._at = ledger, ""
        self._widths: list[int] = []
        self._is_suspect = True

    def judge(self, batch: Batch, at: str) -> None:
        if (padding := batch.tokens.padding) and batch.shift == 1:
            _judge_one_batch(self.ledger, batch, padding, at)
            self._widths.append(padding.runs.shape[1])
            self._is_suspect &= not padding.is_left and int(padding.runs.sum(1).min()) == 1
            self._is_suspect &= not (batch.labels == padding.token).any()
            self._at = at

    def finish(self) -> None:
        is_clear = len(self._widths) >= _FEWEST_BATCHES and len(set(self._widths)) > 1
        is_known = ("BATCH-6", "end-token-untrained") in self.ledger.findings
        if is_clear and self._is_suspect and not is_known:
            message = "even the longest samples end in the padding id, and it is never a label"
            self.ledger.differs("BATCH-6", "end-token-untrained", message, self._at)


def _judge_one_batch(ledger: Ledger, batch: Batch, padding: Padding, at: str) -> None:
    ids = batch.tokens.ids
    hidden = padding.runs if padding.masked is None else padding.masked
    samples = ((hidden.any(1) | padding.is_left) & ((~hidden).sum(1) > 2)).nonzero()[:, 0]
    last = torch.where(hidden, NONE, torch.arange(ids.shape[1]))[samples].amax(1)
    ends = torch.unique(ids[samples, last])
    after_last = torch.unique(batch.labels[samples, last])
    if len(samples) > 2 and len(ends) > 1 and len(after_last) == 1 and int(after_last) != NONE:
        ledger.holds("BATCH-6")  # The labels have the end token, and the inputs do not.
    elif len(ends) != 1 or (len(samples) < 2 and int(ends) != padding.token):
        ledger.skip("the inputs have no end token", "BATCH-6")
    elif (batch.labels[samples, last - 1] != NONE).any():
        ledger.holds("BATCH-6")
    elif (batch.labels[samples, last - 2] != NONE).all():
        message = f"every sample ends in id {int(ends)}, and no position is trained to predict it"
        ledger.fails("BATCH-6", "end-token-untrained", message, at)
