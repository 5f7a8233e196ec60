"""`compare_with_original`: from two live models to the first stage at which they differ."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from transformer_conformance.harness.target_code import quiet
from transformer_conformance.observing.calls import Call
from transformer_conformance.observing.declarations import is_from_transformers
from transformer_conformance.observing.parts.wiring import Sublayer
from transformer_conformance.observing.subject import seeded
from transformer_conformance.observing.tracing.stretch import NotReplayable
from transformer_conformance.porting.original.alignment import Alignment, Pair
from transformer_conformance.porting.original.result import Comparison
from transformer_conformance.porting.original.settings import differing_settings
from transformer_conformance.porting.original.side import Side
from transformer_conformance.porting.original.weights import differing_weights, unmatched_parameters
from transformer_conformance.records.exceptions import Raised
from transformer_spec import InputError


def compare_with_original(port: Any, original: Any, example: object, name: str = "") -> Comparison:
    """Both get `example`, or made-up ids without one. Both come back as they were."""
    for role, model in (("port", port), ("original", original)):
        if not isinstance(model, nn.Module):
            raise InputError(f"the {role} is an instance of nn.Module, not {type(model).__name__}")
    with quiet(), seeded(0):
        ours, theirs = _sides(port, original, example)
        try:
            return _compare(ours, theirs, name or type(original).__name__)
        except NotReplayable as error:
            raise InputError(
                f"a stage cannot be run on the other model's input: {error}"
            ) from error


def made_up_examples(model: nn.Module) -> Iterator[tuple[Tensor, ...]]:
    """One or two sequences of ids, from the middle of its vocabulary, the longer ones first."""
    tables = [x.num_embeddings for x in model.modules() if isinstance(x, nn.Embedding)]
    if not tables:
        raise InputError(
            "the original has no nn.Embedding, so ids cannot be made up; give an example"
        )
    is_hf = is_from_transformers(model)
    words = model.get_input_embeddings().num_embeddings if is_hf else tables[0]  # type: ignore[operator]
    counts = [1 + model.config.is_encoder_decoder] if is_hf else [1, 2]  # type: ignore[union-attr,operator]
    for length in (32, 8):
        ids = torch.randint(
            words // 4, 3 * words // 4, (1, length), generator=torch.Generator().manual_seed(0)
        )
        yield from ((ids, ids.flip(1)[:, 2:])[:count] for count in counts)


def call_of(model: nn.Module, example: object) -> Call:
    """A port need not know the original's keywords, nor the original the port's order."""
    takes = inspect.signature(model.forward).parameters
    if isinstance(example, Mapping) and not example.keys() <= takes.keys():
        example = tuple(example.values())
    is_pair = isinstance(example, tuple) and len(example) == 2
    if is_pair and is_from_transformers(model) and "decoder_input_ids" in takes:
        example = dict(zip((model.main_input_name, "decoder_input_ids"), example, strict=True))  # type: ignore[call-overload]
    call, device = Call.of(model, example), next(model.parameters()).device
    return call.changed({name: x.to(device) for name, x in call.tensors.items()})


def _sides(port: nn.Module, original: nn.Module, example: object) -> tuple[Side, Side]:
    failures = []
    for given in made_up_examples(original) if example is None else [example]:
        role = "original"
        try:
            theirs = Side(original, call_of(original, given))
            role = "port"
            return Side(port, call_of(port, given)), theirs
        except Raised as raised:
            failures.append(f"the {role} {raised.message}")
    source = "the example" if example is not None else "made-up ids"
    hint = (
        ""
        if example is not None
        else "; give a call that works: diff(port, original=model, example=...)"
    )
    raise InputError(
        f"called with {source}, {min(failures, key=lambda x: 'port' not in x[:8])}{hint}"
    )


def _compare(port: Side, original: Side, name: str) -> Comparison:
    alignment, budgets = Alignment(port, original), dict[str, float]()
    dtype = str(port.dtype).removeprefix("torch.")
    result = Comparison(original=name, dtype=dtype, budgets=budgets)
    results_used = alignment.used_by(port.result, original.result)
    for pair in alignment.pairs():
        if not budgets and pair.used > 1 and results_used <= 1:
            # Its whole stream is scaled or permuted, and its result is the same.
            return replace(result, budgets={"the result": results_used})
        sides = port, pair.port, original, pair.original
        settings = [] if result.first else list(differing_settings(*sides))
        differs = pair.used > 1 or any(is_decisive for _, is_decisive in settings)
        sublayer = _culprit(pair, alignment) if differs else None
        stage = original.name_of(pair.original, sublayer)
        budgets[stage] = max(budgets.get(stage, 0.0), pair.used)
        if differs and not result.first:
            result = _explained(replace(result, first=stage), pair, port, original, settings)
    left = (side for side, states in alignment.left_over.items() if states)
    return replace(result, unjudged=tuple(f"what the {side} computes after that" for side in left))


def _culprit(pair: Pair, alignment: Alignment) -> Sublayer | None:
    """Of the sub-layers of a parallel block, the first whose own output differs."""
    ours, theirs = pair.port.sublayers, pair.original.sublayers
    if len(theirs) > 1 and len(ours) == len(theirs):
        for sublayer in theirs:
            twins = [x.written.view for x in ours if x.role == sublayer.role]
            if twins and alignment.used_by(twins[0], sublayer.written.view) > 1:
                return sublayer
    return None


def _explained(
    result: Comparison, pair: Pair, port: Side, original: Side, settings: list[tuple[str, bool]]
) -> Comparison:
    places = {node.place for node in pair.port.nodes}
    theirs = {fault for x in original.ledger.departures for fault in x.faults}
    own = (fault for x in port.ledger.departures if x.place in places for fault in x.faults)
    faults = tuple(dict.fromkeys(fault for fault in own if fault not in theirs))
    causes = [text for text, _ in settings]
    has_other_heads = any(text.startswith("the number of heads") for text in causes)
    if has_other_heads:  # Then the width of a head differs, and all that follows from it.
        causes = [text for text, is_decisive in settings if is_decisive]
    elif pair.used > 1:
        causes += differing_weights(port, pair.port, original, pair.original)
    if not causes and not faults:
        causes += unmatched_parameters(port, pair.port, original, pair.original)
    if not causes and not faults:
        causes = ["no measured setting and no matrix explains it"]
    place = pair.port.sublayers[-1].place if pair.port.sublayers else pair.port.state.node.place
    return replace(result, location=str(place), causes=tuple(causes), faults=faults)
