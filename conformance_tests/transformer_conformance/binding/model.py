"""Whole models that cannot be observed, in Flax, Keras or NumPy, and those that `diff` opens."""

import inspect
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.attempts import (
    Attempt,
    Binding,
    Failures,
    NoComponent,
    attempts,
    best,
)
from transformer_conformance.binding.bench import FIRST_WORD, LENGTH, Bench
from transformer_conformance.binding.call import Call, returned_arrays
from transformer_conformance.binding.entries import as_block
from transformer_conformance.binding.first_call import OUTPUTS
from transformer_conformance.binding.grouping import Mismatch
from transformer_conformance.binding.mask_search import find_form
from transformer_conformance.binding.modern import bind_modern
from transformer_conformance.binding.pins import mask_advice
from transformer_conformance.binding.recipe import Built, Subject, parameters_of
from transformer_conformance.binding.slots import pattern
from transformer_conformance.binding.weights import groups_of
from transformer_conformance.harness.interface import with_signature
from transformer_conformance.records.dtypes import DTYPES, Array
from transformer_conformance.records.exceptions import Uninformative, Unverifiable
from transformer_spec import PAD, Config
from transformer_spec.variants import Choice

_HEAD = r".*(generator|proj\w*|head|out\w*|linear|fc\d?|classifier|logits|final\w*|unembed\w*).*"
_HANDLES_PADDING = r"(?i)([!=]=|>) *[0-3]\b|pad(?!ding_idx)|\.(eq|ne)\("


def bind_model(subject: Subject) -> Binding:
    failures = Failures(subject)
    found = attempts(failures, lambda built: "ids", sequences=2, adapt=join_stages)
    return best(failures, (_bind(attempt, bench) for attempt, bench in found))


def join_stages(built: Built) -> None:
    """A model that has the two stacks, or `encode` and `decode`, and no `forward`."""
    module, forward = built.module, getattr(built.module, "forward", built.function)
    encode, decode = (
        getattr(module, n, None) or getattr(module, f"{n}r", None) for n in ("encode", "decode")
    )
    if (forward and "unimplemented" not in getattr(forward, "__name__", "")) or not (
        encode and decode
    ):
        return
    first, second = (parameters_of(getattr(stage, "forward", stage)) for stage in (encode, decode))
    if first[0].name == second[0].name:
        raise Unverifiable("it has no forward; add one that takes the source and the target")
    memory = [p for p in second if hints.matches(hints.MEMORY, p.name) and "mask" not in p.name][:1]
    own = {p.name: p for p in (*first, *second) if p not in memory}

    def both(**given: Any) -> Any:
        encoded = encode(**{p.name: given[p.name] for p in first if p.name in given})
        given |= {p.name: encoded for p in memory}
        return decode(**{p.name: given[p.name] for p in second if p.name in given})

    built.function = _taking(both, list(own.values()))


def _add_head(name: str, built: Built) -> None:
    """A model that leaves the projection to logits to its caller."""
    join_stages(built)
    body, head = built.function, getattr(built.module, name)

    def whole(**given: Any) -> Any:
        return head(next(returned_arrays(built.library, body(**given))))

    built.function = _taking(whole, built.parameters())


def _taking(function: Any, parameters: list[inspect.Parameter]) -> Any:
    by_name = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters]
    function.__signature__ = inspect.Signature(by_name)
    return function


def _with_logits(attempt: Attempt, bench: Bench) -> tuple[Attempt, Bench, str]:
    module, config = bench.built.module, bench.config
    calls = [replace(attempt.call, output=index) for index in range(attempt.call.output, OUTPUTS)]
    if call := next((call for call in calls if _width(bench, call) == config.vocab_size), None):
        return replace(attempt, call=call), bench, ""
    parts = {**getattr(module, "__dict__", {}), **getattr(module, "_modules", {})}
    for name in [n for n, part in parts.items() if callable(part) and hints.matches(_HEAD, n)]:
        if _width(bench, attempt.call) == config.d_model:
            other = replace(attempt, adapt=partial(_add_head, name))
            if _width(longer := other.bench(config), attempt.call) == config.vocab_size:
                return other, longer, f"; then {name}"
    return attempt, bench, ""


def _width(bench: Bench, call: Call) -> int:
    output = bench.run(call)
    return 0 if output is None else int(output.shape[-1])


def _stacks(attempt: Attempt, bench: Bench) -> str:
    call = attempt.call
    width, crosses = _width(bench, call), False
    if call.takes("key"):
        before = bench.run(call, {"key": bench.arrays["key"]})
        crosses = before is not None and not bench.same(before, bench.run(call))
    with suppress(Mismatch):
        crosses = crosses or "AAF" in pattern(groups_of(bench, call))
    if width == bench.config.vocab_size and crosses:
        return "both"
    if width == bench.config.vocab_size and (bench.is_causal(call) or call.takes("causal")):
        return "decoder_only"
    if width == bench.config.d_model and not (crosses or bench.is_causal(call)):
        return "encoder_only"
    if crosses and width == bench.config.d_model:
        raise Unverifiable(
            "it returns the decoder's states; verify a class that projects them to logits"
        )
    if width == bench.config.vocab_size:
        raise NoComponent("it gives logits and sees later positions, as only a masked model may")
    raise NoComponent("it returns neither a decoder's logits nor an encoder's states")


def _bind(attempt: Attempt, bench: Bench) -> Binding:
    attempt, bench, head = _with_logits(attempt, bench)
    stacks = _stacks(attempt, bench)
    bench.cross = stacks == "both"
    source = {"both": "key", "encoder_only": "query"}.get(stacks)
    call, padding, causal = _masks(attempt, bench, stacks)
    attempt = replace(attempt, call=call)
    pad = PAD if padding or not source else _own_pad(attempt, bench, source)
    output = bench.run(call)
    assert output is not None
    in_probabilities = stacks != "encoder_only" and np.allclose(output.sum(-1), 1, atol=1e-4)
    settled: dict[str, Choice] = {"stacks": stacks}
    if in_probabilities or np.allclose(np.exp(output).sum(-1), 1, atol=1e-4):
        settled["output_form"] = "log_probabilities"

    def ids(config: Config) -> Array:
        own = np.arange(config.vocab_size)
        own[[PAD, pad or PAD]] = own[[pad or PAD, PAD]]
        return own

    def calling(built: Built) -> Any:
        library, own = built.library, ids(built.sizes.config)

        def run(*natives: Any) -> Any:
            tokens = {"query": natives[-1], "key": natives[0]}
            values = {role: library.numpy(x).astype(int) for role, x in tokens.items()}
            if source and pad is None and (values[source] == PAD).any():
                raise Uninformative("it has no way to be told of padding")
            if pad:
                tokens = {r: library.array(own[x], DTYPES["float32"]) for r, x in values.items()}
            batch, length = values["query"].shape
            masks = dict.fromkeys(causal, np.tile(np.tri(length, dtype=bool), (batch, 1, 1)))
            for name in padding:
                rows = values[call.masks[name].rows].shape[1]
                masks[name] = np.repeat(values[source or ""][:, None] != PAD, rows, axis=1)
            result = call.run(built, tokens, masks, {"causal": stacks != "encoder_only"})
            result = library.namespace.log(result) if in_probabilities else result
            return result[..., own] if pad and stacks != "encoder_only" else result

        return with_signature(run, ["source", "decoder_input"][: 1 + bench.cross])

    notes = (
        head
        + f"; pads with id {pad}" * bool(pad)
        + "; returns probabilities" * bool(in_probabilities)
    )
    notes += "; takes no padding" * (pad is None)
    spoken = {
        "key": "source" if bench.cross else "labels",
        "query": "target" if bench.cross else "tokens",
    }
    called = re.sub(r"=(key|query)\b", lambda found: f"={spoken[found[1]]}", str(call))
    called = re.sub(r"\b(\w+)=\1\b", r"\1", called) + notes
    if stacks == "decoder_only":
        with suppress(Mismatch):
            return bind_modern(attempt, bench, "rotary_decoder", calling, called)
    binding = as_block(
        attempt, bench, "transformer", calling, settled=settled, ids=ids, called=called
    )
    reach = bench.influence(call, "query")
    if reach is not None and not reach[:, 0, 0].any():
        unsure = (
            "it shifts its target itself, from a first input that is not known; write an adapter"
        )
        binding = replace(binding, entry=replace(binding.entry, tentative=unsure))
    crosses = not bench.cross or bench.run(call, {"key": bench.draw(LENGTH + 1)}) is not None
    return replace(binding, blemishes=binding.blemishes + 2 * (not crosses))


def _masks(attempt: Attempt, bench: Bench, stacks: str) -> tuple[Call, list[str], list[str]]:
    """The call, and the arguments that take the source's padding and the causal mask.

    Here the names decide what a mask is for, so that two that were exchanged are a fault.
    """
    call, pin, names = attempt.call, attempt.subject.pin, list(attempt.call.masks)
    of_source = names if stacks == "encoder_only" else []
    if stacks == "both":
        targets = [
            n
            for n in names
            if hints.matches(
                r".*\b(tgt|trg|tar|target|dec\w*|causal|look|future|subsequent|no ?pe[ae]k|y)\b.*",
                n,
            )
        ]
        of_source = [n for n in names if n not in targets or hints.matches(hints.CROSS, n)]
        if not targets and not any(hints.matches(hints.SOURCE, name) for name in names):
            of_source = names[:1] if len(names) > 1 or bench.is_causal(call) else []
        for name in of_source:
            rows = "query" if hints.matches(hints.CROSS, name) else "key"
            call = call.with_masks({name: replace(call.masks[name], hides="key", rows=rows)})
    padded = [name for name in names if hints.matches(hints.PADDING, name)]
    crossing = [name for name in of_source if hints.matches(hints.CROSS, name)]
    padding = [name for name in of_source if name in padded] or of_source
    padding += crossing if not set(crossing) & set(padding) else []
    causal = [name for name in names if name not in of_source and name not in padded][:1]
    if causal and call.masks[causal[0]].optional and bench.is_causal(call):
        causal = []
    for group, hides in ((causal, "query"), (padding, "key" if stacks == "both" else "query")):
        if group:
            found = find_form(bench, call, group, hides, group is padding, pin.masks.get(group[0]))
            if not found:
                line = mask_advice(attempt.subject.definition.name, group[0])
                raise Unverifiable(f"no form of {group[0]} goes through; {line}")
            call = found.call
    per_query = [n for n in causal if (form := call.masks[n].form) and form.per_query]
    return call, padding, per_query


def _own_pad(attempt: Attempt, bench: Bench, source: str) -> int | None:
    """The id that a model which builds its own masks takes for padding. None if it has none."""
    tokens, kept = bench.arrays[source], slice(None if bench.cross else LENGTH - 2)
    short = bench.run(attempt.call, {source: tokens[:, :-2]})
    for candidate in range(FIRST_WORD) if short is not None else ():
        padded = np.where(np.arange(LENGTH) < LENGTH - 2, tokens, candidate)
        output = bench.run(attempt.call, {source: padded})
        if (
            output is not None
            and short is not None
            and np.allclose(output[:, kept], short, atol=1e-4)
        ):
            return candidate
    definition = attempt.subject.definition
    codes = [definition.code, *(d.code for d in definition.uses if "mask" in d.name.lower())]
    return PAD if re.search(_HANDLES_PADDING, " ".join(codes)) else None
