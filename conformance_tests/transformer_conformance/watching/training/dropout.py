"""Dropout is on in training, off in validation, and on again afterwards."""

from torch import Tensor, nn

from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.recording.passes import Entry, Product, is_random


class Modes:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._with_dropout: set[int] = set()
        """The models, by their first table, that have been trained with dropout at work."""
        self._is_after_evaluation = False
        self._last = b""
        self._suspects: dict[bytes, str] = {}
        """The batches that were scored with dropout and no gradient, and where."""
        self._rates: list[tuple[nn.Module, str]] | None = None
        """The attributes that could be a dropout's rate, as the first evaluation began."""

    def entered(self, entry: Entry) -> None:
        if self._rates is None and entry.calls and not entry.in_training_mode:
            self._rates = [
                (module, name)
                for module in entry.calls[0].module.modules()
                for name, value in vars(module).items()
                if isinstance(value, float) and 0 < value < 1
            ]

    def trained(self, entry: Entry, head: Product, at: str) -> None:
        self._suspects.pop(_key(entry.ids), None)  # That was a teacher's pass, and no validation.
        self._last = b""
        for module, name in self._rates or ():
            if module.training and isinstance(rate := vars(module).get(name), float) and not rate:
                message = f"{type(module).__name__}.{name} has been 0 since the model was evaluated"
                self.ledger.differs("MODE-1", "dropout-switched-off", message, at)
        if is_random(entry, head):
            self._with_dropout.add(id(entry.table))
            self.ledger.holds("MODE-1")
        elif id(entry.table) in self._with_dropout and self._is_after_evaluation:
            message = "dropout was on before the model was evaluated, and training goes on without"
            fault = "dropout-switched-off" if entry.in_training_mode else "training-mode-not-set"
            self.ledger.fails("MODE-1", fault, message, at)
        elif id(entry.table) in self._with_dropout:
            return
        elif head.chance.idle_dropouts > entry.chance.idle_dropouts and not entry.in_training_mode:
            message = "the model has dropout, and is trained in evaluation mode"
            self.ledger.differs("MODE-1", "training-mode-not-set", message, at)
        else:
            self.ledger.skip("the model has no dropout", "MODE-1")

    def evaluated(self, entry: Entry, head: Product) -> None:
        """A pass with no gradient."""
        self._is_after_evaluation, key = True, _key(entry.ids)
        if not is_random(entry, head):
            self.ledger.holds("MODE-2")
        elif head.is_scored or (head.tape and head.tape.has_choices):
            self._suspects[key] = entry.line
        if key and key == self._last:
            self._suspects.pop(key, None)  # The same batch again: it samples dropout on purpose.
        self._last = key

    def finish(self) -> None:
        if self._suspects:
            message = "a batch is scored with no gradient, and with dropout at work"
            at = next(iter(self._suspects.values()))
            self.ledger.fails("MODE-2", "evaluation-mode-not-set", message, at)


def _key(ids: Tensor | None) -> bytes:
    return b"" if ids is None else ids.cpu().numpy().tobytes()
