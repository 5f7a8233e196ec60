"""The script's model, and one real call of it to verify its layers on."""

from torch import nn

from transformer_conformance.records.settings import Settings
from transformer_conformance.reporting.results import Unjudged
from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.recording.passes import Entry, Product


class Models:
    def __init__(self) -> None:
        self.trained: list[nn.Module] = []

    def note(self, entries: list[Entry], head: Product, is_trained: bool) -> None:
        for entry in entries if is_trained else ():
            if entry.calls and entry.calls[0].module not in self.trained:
                self.trained.append(entry.calls[0].module)

    def verify(self, ledger: Ledger, settings: Settings) -> None:
        reason = "their formulas are judged by tspec verify"
        ledger.unjudged.append(Unjudged(name="the model's layers", kind="module", reason=reason))
