"""The script's models, and one real call of each to verify its layers on."""

import inspect
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from transformer_conformance.observing.axes import Axes
from transformer_conformance.observing.calls import Call
from transformer_conformance.observing.declarations import is_from_transformers
from transformer_conformance.observing.judging import observe
from transformer_conformance.records.settings import Settings
from transformer_conformance.records.target_component import TargetModel
from transformer_conformance.reporting.results import ComponentReport, Unjudged
from transformer_conformance.watching.ledger import Ledger
from transformer_conformance.watching.recording.chain import Chain, Link, links_of
from transformer_conformance.watching.recording.passes import Entry, Product, token_entry
from transformer_conformance.watching.recording.tracer import Tracer
from transformer_spec import InputError
from transformer_spec.adapter import WholeModel

_MOST_MODELS, _LONG_ENOUGH = 3, 40


@dataclass(eq=False)
class Recorded:
    """The best pass that has been seen of one model."""

    merit: tuple[bool, int, int]
    """Whether it was trained, how many parameters it used, and the size of its input."""
    weight_bits: int
    mixers: frozenset[str]
    entry: Entry
    links: list[Link]
    begins_cached_loop: bool = False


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
        shape = () if is_trained or entry.ids is None else entry.ids.shape
        size = sum(min(length, _LONG_ENOUGH) for length in shape)
        merit = is_trained, head.weight_bits.bit_count(), size
        rivals = [old for old in self._recorded if old.weight_bits & head.weight_bits]
        if all(old.merit < merit for old in rivals):
            links = links_of(entries, head, self.tracer.site_of, is_trained)
            self._recorded = [old for old in self._recorded if old not in rivals]
            self._recorded.append(Recorded(merit, head.weight_bits, head.mixers, entry, links))

    def note_cached_loop(self, first: Entry) -> None:
        for model in self._recorded:
            model.begins_cached_loop |= model.entry is first

    def verify(self, ledger: Ledger, settings: Settings) -> None:
        """Those that were trained, if any was: a teacher or a metric is someone else's model."""
        chosen = [model for model in self._recorded if model.merit[0]] or self._recorded
        is_accepted = settings.expected("transformer").get("other_parts") == "present"
        for number, model in enumerate(sorted(chosen, key=lambda m: m.merit, reverse=True)):
            name = type(model.links[0].call.module).__name__ if model.links else "the model"
            if model.mixers != {"attention"}:
                why = "it is recurrent" if model.mixers else "no attention ran"
                obstacle, blocks = f"{why}, so its layers are not a Transformer's", False
            elif obstacle := _obstacle(model, number):
                obstacle += "; to accept that: --expect other_parts=present"
                blocks = not is_accepted
            else:
                report, unjudged = _observe(model, name, settings)
                ledger.model.append(report)
                ledger.unjudged += filter(None, map(self._for_a_script, unjudged))
                continue
            item = Unjudged(name=name, kind="module", reason=obstacle, blocks=blocks)
            ledger.unjudged.append(item)

    def _for_a_script(self, item: Unjudged) -> Unjudged | None:
        """A script is not asked for another example. What it leaves unused is only listed."""
        if item.kind == "function" and item.name.rpartition(".")[2] in self._methods:
            return None
        if item.kind in ("function", "argument") or item.blocks:
            return replace(item, reason="the recorded call does not use it", blocks=False)
        return item


def _obstacle(model: Recorded, number: int) -> str:
    if number >= _MOST_MODELS:
        return f"only {_MOST_MODELS} models of a script are verified"
    if not model.links:
        return "its layers are not verified, since no call of a module holds them"
    if model.entry.is_sharded:
        return "its layers are not verified, since no process holds all of their parameters"
    return ""


def _observe(
    model: Recorded, name: str, settings: Settings
) -> tuple[ComponentReport, list[Unjudged]]:
    entry = model.entry
    with ExitStack() as stack:
        if entry.snapshot and not model.merit[0]:
            stack.enter_context(entry.snapshot.restored())  # A cache is as empty as it was.
        module, example = _module_and_example(model)
        # Constants read best in float32, but parameters of two dtypes only run under autocast.
        is_mixed = len({parameter.dtype for parameter in module.parameters()}) > 1
        needed = is_mixed and entry.autocast is not None
        stack.enter_context(torch.autocast(entry.table.device.type, entry.autocast, needed))
        if entry.autocast and not needed:  # The model's own forward may switch it on again.
            stack.enter_context(patch.object(torch, "set_autocast_enabled"))
        whole = WholeModel(module, example, is_published=is_from_transformers(module))
        try:
            return observe(TargetModel(model=whole, target=name, name=name), settings)
        except InputError as error:
            report = ComponentReport(component="transformer", target=name, name=name)
            return replace(report, doubt=f"in the recorded call, {error}"), []


def _module_and_example(model: Recorded) -> tuple[nn.Module, object]:
    links = model.links
    call, ids = links[-1].call, model.entry.ids
    if is_from_transformers(call.module) and ids is not None and ids.ndim == 2:
        # The library declares how its models are called, so caches and labels can be left out.
        library_model: Any = call.module
        if ids.shape[1] < 4:  # Only start tokens, which would pass for a mask.
            ids = torch.tensor([[4, 6, 5, 7], [7, 5, 4, 6]]).to(ids) % len(model.entry.table)
        example = {"input_ids": ids}
        if library_model.config.is_encoder_decoder:
            example["decoder_input_ids"] = ids[:, 1:]
        with suppress(TypeError):
            inspect.signature(type(library_model).forward).bind(library_model, **example)
            if library_model.main_input_name == "input_ids":
                return call.module, example
    if len(links) == 1 and call.is_forward:
        given = Call.given(call.module, call.args, call.kwargs)
        if model.begins_cached_loop and ids is not None and ids.shape[1:] == (1,):
            given = Axes.of(given, 0).taken(given, 0, 1)  # Start tokens look like one sequence.
        return call.module, given
    chain = Chain(links)
    return chain, chain.example
