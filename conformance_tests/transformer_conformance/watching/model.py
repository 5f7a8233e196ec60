"""The script's models, and one real call of each to verify its layers on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

import torch
from torch import nn

from transformer_conformance.observing.judging import observe
from transformer_conformance.records.exceptions import Unverifiable
from transformer_conformance.records.settings import Settings
from transformer_conformance.records.target_component import TargetModel
from transformer_conformance.reporting.results import ComponentReport, Unjudged
from transformer_conformance.watching.examples import Recorded, examples
from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.recording.chain import links_of
from transformer_conformance.watching.recording.passes import Entry, Product, token_entry
from transformer_conformance.watching.recording.tracer import Tracer
from transformer_spec import InputError
from transformer_spec.adapter import WholeModel

_MOST_MODELS, _LONG_ENOUGH = 3, 40


class Models:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.trained = tracer, list[nn.Module]()
        self._recorded: list[Recorded] = []
        self._methods: set[str] = set()
        """Those that were under way in a pass."""

    def note(self, head: Product, is_trained: bool) -> None:
        entries = sorted((e for e in head.entries if not e.is_spent), key=lambda e: e.number)
        if not entries:
            return
        for calls in (head.calls, *(entry.calls for entry in entries)):
            self._methods |= {getattr(call.function, "__name__", "") for call in calls}
            if is_trained and calls and calls[0].module not in self.trained:
                self.trained.append(calls[0].module)
        entry = token_entry(entries, head.output.shape[-1])
        # Of the passes that use most of the model: a trained one, or else one with a long input.
        shape = () if is_trained or entry.ids is None else entry.ids.shape
        size = sum(min(length, _LONG_ENOUGH) for length in shape)
        merit = is_trained, head.weight_bits.bit_count(), size
        rivals = [old for old in self._recorded if old.weight_bits & head.weight_bits]
        if all(old.merit < merit for old in rivals):
            # An encoder's tokens were looked up on another line than the decoder's.
            others = [e for e in entries if e.ids is not None and not e.holds_positions]
            others = [e for e in others if e.number < entry.number and e.site != entry.site]
            new = Recorded(
                is_trained=is_trained,
                merit=merit,
                weight_bits=head.weight_bits,
                mixers=head.mixers,
                entry=entry,
                source=others[0] if others else None,
                links=links_of(entries, head, self.tracer.site_of, is_trained),
            )
            self._recorded = [*(old for old in self._recorded if old not in rivals), new]

    def note_cached_loop(self, first: Entry) -> None:
        for model in self._recorded:
            model.begins_cached_loop |= model.entry is first

    def verify(self, ledger: Ledger, settings: Settings) -> None:
        """Those that were trained, if any was: a teacher or a metric is someone else's model."""
        chosen = [model for model in self._recorded if model.is_trained] or self._recorded
        is_accepted = settings.expected("transformer").get("other_parts") == "present"
        for number, model in enumerate(sorted(chosen, key=lambda m: m.merit, reverse=True)):
            name = type(model.links[0].call.module).__name__ if model.links else "the model"
            item = Unjudged(name=name, kind="module", reason="")
            if model.mixers != {"attention"}:
                why = "it is recurrent" if model.mixers else "no attention ran"
                reason = f"{why}, so its layers are not a Transformer's"
                ledger.unjudged.append(replace(item, reason=reason))
                continue
            try:
                _require_within_reach(model, number)
                report, unjudged = _observe(model, name, settings)
            except Unverifiable as obstacle:
                reason = f"its layers are not verified: {obstacle}"
                reason += "" if is_accepted else ". To accept that: --expect other_parts=present"
                ledger.unjudged.append(replace(item, reason=reason, blocks=not is_accepted))
            else:
                ledger.model.append(report)
                ledger.unjudged += filter(None, map(self._for_a_script, unjudged))

    def _for_a_script(self, item: Unjudged) -> Unjudged | None:
        """A script is not asked for another example. What it leaves unused is only listed."""
        if item.kind == "function" and item.name.rpartition(".")[2] in self._methods:
            return None
        if item.kind in ("function", "argument") or item.blocks:
            return replace(item, reason="the recorded call does not use it", blocks=False)
        return item


def _require_within_reach(model: Recorded, number: int) -> None:
    if number >= _MOST_MODELS:
        raise Unverifiable(f"the script has more than {_MOST_MODELS} models")
    if not model.links:
        raise Unverifiable("no call of a module holds them")
    if model.entry.is_sharded:
        raise Unverifiable("no process holds all of their parameters")


def _observe(
    model: Recorded, name: str, settings: Settings
) -> tuple[ComponentReport, list[Unjudged]]:
    """On the first example that gives any check something to judge."""
    snapshot, reason = model.entry.snapshot, "it was seen only in steps of decoding"
    with snapshot.restored() if snapshot and not model.is_trained else nullcontext():
        for module, example in examples(model):
            is_published = type(module).__module__.startswith("transformers.")
            whole = WholeModel(module, example, is_published)
            try:
                with _in_full_precision(module, model.entry):
                    entry = TargetModel(model=whole, target=name, name=name)
                    report, unjudged = observe(entry, settings)
            except InputError as error:
                reason = str(error)
                continue
            if report.measured:
                return report, unjudged
            reason = report.reason
    raise Unverifiable(reason)


@contextmanager
def _in_full_precision(module: nn.Module, entry: Entry) -> Iterator[None]:
    """Constants read best in float32, but parameters of two dtypes only run under autocast."""
    is_mixed = len({parameter.dtype for parameter in module.parameters()}) > 1
    is_needed = is_mixed and entry.autocast is not None
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(entry.table.device.type, entry.autocast, is_needed))
        if entry.autocast and not is_needed:  # The model's own forward may switch it on again.
            stack.enter_context(patch.object(torch, "set_autocast_enabled"))
        yield
