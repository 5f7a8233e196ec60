"""Finding any call that goes through, and the layout that it shows."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from inspect import Parameter

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.bench import LENGTH, Bench
from transformer_conformance.binding.call import Call, MaskUse
from transformer_conformance.binding.layouts import tiers
from transformer_conformance.binding.mask_forms import BLANKS, ENCODINGS, QUERY_FACTOR
from transformer_conformance.binding.recipe import Subject, Value, assignments
from transformer_conformance.records.exceptions import Raised

OUTPUTS, _ALIKE = 6, 4


def call_roles(
    subject: Subject, parameters: Sequence[Parameter], sequences: int
) -> Iterator[tuple[dict[str, Value], tuple[str, ...]]]:
    """Roles for a call that takes up to this many sequences, and which settings were guessed."""
    known: dict[str, Value] = {}
    arrays, settings = list[Parameter](), list[Parameter]()
    for parameter in parameters:
        if role := _evident_role(subject, parameter, first=not (known or arrays)):
            known[parameter.name] = role
        elif _is_array(subject, parameter, first=not (known or arrays)):
            arrays.append(parameter)
        else:
            settings.append(parameter)
    if subject.kind.endswith("_norm") and not subject.definition.is_class:
        # A function's further arrays are its gain and its bias, in their usual order.
        unnamed = [p for p in parameters[1:] if p.name not in known and p.default is p.empty]
        missing = [r for r in ("weight gain", "weight bias") if r not in known.values()]
        known |= {
            p.name: r for p, r in zip([p for p in unnamed if p in arrays], missing, strict=False)
        }
        arrays = [p for p in arrays if p.name not in known]
    free = [role for role in ("query", "key", "value")[:sequences] if role not in known.values()]
    required = [p for p in arrays if p.default is Parameter.empty] or arrays[: "query" in free]
    optional = [p for p in arrays if p not in required and _may_be_sequence(p)]
    settings += required[len(free) :]
    required = required[: len(free)]
    for chosen in ([*required, *optional][: len(free)], required)[: 1 + bool(optional)]:
        for order in _orders(chosen, free):
            for values, guessed in assignments(subject, settings):
                roles = {**known, **order, **values}
                yield {p.name: roles[p.name] for p in parameters if p.name in roles}, guessed


def _evident_role(subject: Subject, parameter: Parameter, first: bool) -> Value | None:
    name = parameter.name
    if name in subject.pinned:
        return subject.pinned[name]
    if name in subject.pin.masks:
        return "mask"
    if hints.matches(hints.SEGMENTS, name) and parameter.default is Parameter.empty:
        return "segments"
    if hints.matches(hints.SINKS, name) and parameter.default is Parameter.empty:
        return "sinks"
    if name == "deterministic":
        return hints.Fixed(True)
    if hints.matches(hints.TRAINING, name):
        return "training"
    if hints.matches(hints.NEED_WEIGHTS, name):
        return "need_weights"
    if hints.is_flag(parameter) or hints.matches(r"(is )?causal", name):
        return "causal" if hints.matches(hints.CAUSAL, name) else None
    if hints.matches(hints.MASK, name) and not first:
        return "mask"
    if not subject.definition.is_class and not first and (weight := hints.weight_role(name)):
        in_attention = weight in ("gain", "bias") and not subject.kind.endswith("_norm")
        return None if in_attention else f"weight {weight}"
    return None


def _is_array(subject: Subject, parameter: Parameter, first: bool) -> bool:
    if hints.is_flag(parameter) or parameter.annotation in (int, float, "int", "float"):
        return False
    if parameter.default is not Parameter.empty:
        return parameter.default is None and (first or _may_be_sequence(parameter))
    looks_like_one = hints.matches(
        r"[a-gi-mq-z]\d?|.*(put|puts|emb\w*|state\w*|ids|tokens|seq|batch)", parameter.name
    )
    sized = hints.matches(r".*\b(dim|size|len|d)\b.*", parameter.name)
    return (
        first
        or (not sized and (looks_like_one or _may_be_sequence(parameter)))
        or not subject.options(parameter)
    )


def _may_be_sequence(parameter: Parameter) -> bool:
    name = parameter.name
    other = r".*\b(cache|past|pos|position\w*|type|embeds|bias|len|size|dim|idx|index|dropout)\b.*"
    named = hints.matches(f"{hints.SOURCE}|{hints.TARGET}|labels|xa|x ?2", name)
    return not hints.matches(other, name) and (named or bool(hints.projection_role(name)))


def _orders(arrays: Sequence[Parameter], free: Sequence[str]) -> Iterator[dict[str, Value]]:
    """By what the names say. Sequences whose names leave it open come in every order."""
    names = [parameter.name for parameter in arrays]
    spoken = {"q": "query", "k": "key", "v": "value"}
    named = {n: spoken[r] for n in names if (r := hints.projection_role(n)) and spoken[r] in free}
    if len(set(named.values())) < len(named) or len(names) == 1:
        named = {}
    rest = [name for name in names if name not in named]
    rest.sort(key=lambda n: hints.matches(hints.SOURCE, n) - hints.matches(hints.TARGET, n))
    roles = [role for role in free if role not in named.values()]
    for order in itertools.permutations(rest):
        yield {**named, **dict(zip(order, roles, strict=False))}


def first_call(subject: Subject, bench: Bench, roles: dict[str, Value], mixes: bool) -> Call | None:
    """`mixes` says whether positions may see each other. The bench keeps the first error."""
    error = None
    for tier in tiers(subject.library.name, subject.pin.layout, bench.inputs == "heads"):
        running = []
        for layout in tier:
            if not (call := _running(subject, bench, Call(roles, layout))):
                error = error or bench.error
            elif _is_sound(bench, call, mixes):
                return call
            else:
                running.append(call)
        if running:
            return running[0]
    bench.error = error
    return None


def _running(subject: Subject, bench: Bench, start: Call) -> Call | None:
    """One whose output is finite and follows the input, if there is any."""
    errors: list[Exception] = []
    fallback = None
    for masks in _blank_masks(subject, bench, start):
        if len(errors) == _ALIKE and len({repr(vars(error)) for error in errors}) == 1:
            break  # What goes wrong has nothing to do with the masks.
        calls = [replace(start, masks=masks)]
        for call in calls:
            if (output := bench.run(call)) is not None:
                if np.isfinite(output).all() and np.ptp(output, axis=0).any():
                    return call
                if not any(use.form for use in masks.values()):  # Else a mask may be to blame.
                    fallback = call
                errors.append(
                    Raised(f"gives a constant or no finite output, at try {len(errors) + 1}")
                )
                break
            errors += [bench.error] if bench.error and len(calls) == 1 else []
            if len(calls) == 1 and bench.error and not bench.error.__cause__:
                # It ran, and gave another shape.
                others = [(True, False), (False, True), (True, True)] * (bench.inputs == "ids")
                calls += [replace(call, flattened=flat, drops_last=drops) for flat, drops in others]
                calls += [replace(call, output=index) for index in range(1, OUTPUTS)]
    bench.error = next(iter(errors), None)
    return fallback


def _blank_masks(subject: Subject, bench: Bench, call: Call) -> Iterator[dict[str, MaskUse]]:
    """Masks that hide nothing: first None, then arrays in more and more places."""
    names = [name for name, role in call.roles.items() if role == "mask"]
    settled = {n: QUERY_FACTOR for n in names if hints.matches(hints.QUERY_MASK, n)}
    settled |= {name: form for name, form in subject.pin.masks.items() if name in names}
    fixed = {name: MaskUse(form, optional=False) for name, form in settled.items()}
    blank = dict.fromkeys(names, MaskUse())
    yield blank
    names = [name for name in names if name not in fixed]
    uses = [MaskUse(form, optional=False) for form in BLANKS]
    required = [
        p.name for p in bench.built.parameters() if p.default is p.empty and p.name in names
    ]
    yield from [blank | fixed] * bool(fixed)
    for group in dict.fromkeys(filter(None, (tuple(required), tuple(names)))):
        yield from (blank | dict.fromkeys(group, use) | fixed for use in uses)
    for encoding in ENCODINGS[:2] if len(names) == 2 else ():
        alike = [use for use in uses if use.form and use.form.encoding == encoding]
        for pair in itertools.permutations([MaskUse(), *alike], 2):
            yield dict(zip(names, pair, strict=True)) | fixed


def _is_sound(bench: Bench, call: Call, mixes: bool) -> bool:
    """Whether the samples, and if need be the positions, stay apart in this layout."""
    before = bench.run(call)
    assert before is not None
    moved = bench.moved(before, bench.run(call, bench.altered("query", (0, 1))))
    if moved[1:].any() or (not mixes and moved.sum() > 1):
        return False
    if bench.inputs != "heads":
        return True
    # The weights are normalised over this layout's keys, and those are no heads.
    ones = bench.run(call, {"value": np.ones_like(bench.arrays["key"])})
    return (
        moved.sum() >= LENGTH - 1
        and ones is not None
        and bool(np.allclose(ones, 1, atol=bench.slack))
    )
