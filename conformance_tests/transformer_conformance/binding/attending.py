"""Attention, multi-head attention and the two layers."""

import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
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
from transformer_conformance.binding.bench import BATCH, LENGTH, Bench
from transformer_conformance.binding.call import SEQUENCES, Call, MaskUse
from transformer_conformance.binding.entries import (
    as_block,
    entry_for,
    refusals,
    tentative,
    unused_matrices,
)
from transformer_conformance.binding.grouping import Mismatch
from transformer_conformance.binding.kernel_features import kernel_features, with_features
from transformer_conformance.binding.mask_forms import ADDED, MaskForm
from transformer_conformance.binding.mask_search import (
    HAS_AN_EFFECT,
    WORKS,
    WORKS_IF_SHARED,
    Found,
    find_form,
    sample_mask,
)
from transformer_conformance.binding.pins import mask_advice
from transformer_conformance.binding.recipe import PROBE, Built, Subject
from transformer_conformance.binding.slots import pattern
from transformer_conformance.binding.weights import groups_of
from transformer_conformance.binding.wrapping import wrapping
from transformer_conformance.discovery.kinds import says, words
from transformer_conformance.harness.interface import with_signature
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Unverifiable
from transformer_reference.attention import attention
from transformer_spec.variants import Choice

_BY_PATTERN = {"A": "multi_head_attention", "AF": "encoder_layer", "AAF": "decoder_layer"}
_LAZY = r"^lazy\b", r"dense|^param$|^add weight$|^(multi head|self) .*attention$"
"""What makes parameters in a first call: in PyTorch, and in Flax or Keras."""


@dataclass
class Masks:
    """The features of the spec's protocol that a call has, and the arguments that carry them."""

    call: Call
    carriers: dict[str, str] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    doubt: str = ""


def bind_attending(subject: Subject) -> Binding:
    def inputs(built: Built) -> str:
        lazy = says(_LAZY[subject.library.name == "jax"], subject.definition.all_mentions)
        weighted = bool(lazy or subject.library.parameters(built.module))
        weighted = weighted and subject.pin.component != "attention"
        return "states" if weighted else "heads"

    failures = Failures(subject)
    found = attempts(failures, inputs, sequences=3)
    return best(
        failures,
        (_weighted(a, b) if a.inputs == "states" else _plain(a, b) for a, b in found),
    )


def _plain(attempt: Attempt, bench: Bench) -> Binding:
    if not all(map(attempt.call.takes, SEQUENCES)):
        raise NoComponent("has no weights, and takes no separate queries, keys and values")
    masks = _masks(attempt.subject, bench, attempt.call)

    def call(query: Any, *arrays: Any, **features: Any) -> Any:
        config = replace(
            PROBE, heads=1, d_model=query.shape[-1], max_length=arrays[0].shape[-2] + 1
        )
        own = replace(masks, call=with_features(masks.call, extensions, features))
        return _calling(own, SEQUENCES)(attempt.build(config))(query, *arrays, **features)

    extensions = kernel_features(bench, masks.call, "causal" in masks.flags)
    make = with_signature(call, SEQUENCES, [*masks.carriers, *masks.flags, *extensions])
    entry = entry_for(
        attempt.recipe,
        "attention",
        make,
        str(masks.call) + f"; takes {', '.join(extensions)}" * bool(extensions),
        settled=_causality(attempt.subject, masks),
        tentative=tentative(replace(attempt, call=masks.call), bench),
        doubt=masks.doubt,
    )
    # A scale that the caller supplies is ours to get right.
    roles = map(str, (*attempt.recipe.arguments.values(), *attempt.call.roles.values()))
    output, x = bench.run(masks.call), bench.arrays["query"]
    supplied = any(re.search(r"root_d_k|value=\d", role) for role in roles)
    wrong = supplied and (output is None or not np.allclose(output, attention(x, x, x), atol=1e-3))
    return Binding(entry, attempt.recipe, wrong, _encodings(masks))


def _weighted(attempt: Attempt, bench: Bench) -> Binding:
    subject, component = attempt.subject, _component(attempt, bench)
    bench.cross = component == "decoder_layer"
    masks = _masks(subject, bench, attempt.call)
    attempt = replace(attempt, call=masks.call)
    taken = tuple(role for role in SEQUENCES if attempt.call.takes(role))
    arrays = {"encoder_layer": taken[:1], "decoder_layer": SEQUENCES[:2]}.get(component, taken)
    settled = _causality(subject, masks)
    if component == "multi_head_attention":
        settled |= wrapping(bench, attempt.call)
    calling = _calling(masks, arrays)
    binding = as_block(attempt, bench, component, calling, settled=settled, doubt=masks.doubt)
    entry = replace(binding.entry, flaw=binding.entry.flaw or _idle(attempt, bench, component))
    if (entry.unmatched or entry.flaw) and bench.is_causal(attempt.call):
        entry = replace(entry, settled={**entry.settled, "causality": "built_in"})
    # With its two sequences the wrong way round, the output has the length of the other.
    crosses = (
        len(arrays) == 1 or bench.run(attempt.call, {"key": bench.draw(LENGTH + 1)}) is not None
    )
    return Binding(entry, binding.recipe, binding.blemishes + 2 * (not crosses), _encodings(masks))


def _component(attempt: Attempt, bench: Bench) -> str:
    subject, found = attempt.subject, ""
    if subject.pin.component:
        return subject.pin.component
    with suppress(Mismatch):
        found = pattern(groups_of(bench, attempt.call))
    stack, name = _is_stack(attempt), words(subject.definition.name)
    required = {
        attempt.call.roles.get(p.name) for p in bench.built.parameters() if p.default is p.empty
    }
    if found in ("A", "AF") and not stack and unused_matrices(bench, attempt.call):
        # What it was meant to be shows in its name and its arguments.
        if "decoder" in name and "key" in required:
            return "decoder_layer"
        if re.search("(layer|block)$", name) and not re.search("att|head", name):
            return "encoder_layer"
    if found in _BY_PATTERN and (found != "AAF" or attempt.call.takes("key")) and not stack:
        return _BY_PATTERN[found]
    if stack or not re.search(r"att|mh|msa|head|layer|block", name):
        raise NoComponent("a stack, checked through its layers and its model")
    if re.search(r"att|mh|msa|head", name) and "F" not in found:
        return "multi_head_attention"
    return "decoder_layer" if "decoder" in name and attempt.call.takes("key") else "encoder_layer"


def _idle(attempt: Attempt, bench: Bench, component: str) -> str:
    """A layer that lacks a sub-layer, and holds the parameters of one that it never calls."""
    try:
        found = pattern(groups_of(bench, attempt.call))
    except Mismatch:
        return ""
    short = {"encoder_layer": ("A", "F"), "decoder_layer": ("AA", "AF")}.get(component, ())
    unused = unused_matrices(bench, attempt.call) if found in short else []
    return f"{unused[0]} is never used" if unused else ""


def _is_stack(attempt: Attempt) -> bool:
    """Whether it has more parameters when asked for more layers."""
    if "layers" not in attempt.recipe.taken:
        return False
    modules = (attempt.build(replace(PROBE, layers=layers)).module for layers in (1, 2))
    one, two = (len(attempt.subject.library.parameters(module)) for module in modules)
    return one != two or not re.search(r"layer|block|att", words(attempt.subject.definition.name))


def _causality(subject: Subject, masks: Masks) -> dict[str, Choice]:
    """A name that promises causality, with no way to ask for it, has to keep its promise."""
    promised = re.search(r"causal|masked self", words(subject.definition.name))
    askable = "mask" in masks.carriers or "causal" in masks.flags
    return {"causality": "built_in"} if promised and not askable else {}


def _masks(subject: Subject, bench: Bench, call: Call) -> Masks:
    masks, faulty = Masks(call), []
    names = [name for name in call.masks if not hints.matches(hints.QUERY_MASK, name)]
    for name in sorted(names, key=lambda name: not hints.matches(hints.PADDING, name)):
        found = _forms(subject, bench, masks.call, name)
        if found and found[-1].grade >= WORKS_IF_SHARED:
            _adopt(masks, bench, name, found[-1].call.masks[name])
        else:
            faulty.append((name, found))
    for name, found in faulty:
        served = {masks.call.masks[carrier].hides for carrier in masks.carriers.values()}
        # Beside a mask that works, another may still be the only one for the padding.
        padding = (
            [] if "key_mask" in masks.carriers else [f for f in found if f.grade == HAS_AN_EFFECT]
        )
        uses = [f.call.masks[name] for f in found if f.call.masks[name].hides not in served]
        uses += [
            u
            for f in padding
            if (u := f.call.masks[name]).form and not u.form.per_query and u.hides == "query"
        ]
        if use := next(iter(uses), None):
            _adopt(masks, bench, name, use)
        elif len(served) < 1 + bench.cross:
            masks.doubt = (
                f"no form of {name} goes through; {mask_advice(subject.definition.name, name)}"
            )
            if masks.call.masks[name].form:
                raise Unverifiable(masks.doubt)
    if (name := masks.carriers.get("mask", "")) and _takes_biases(bench, masks.call, name):
        masks.carriers["float_mask"] = name
    given = {
        n: sample_mask(use.form)
        for n, use in masks.call.masks.items()
        if use.form and n == masks.carriers.get("key_mask")
    }
    for flag in ("causal", "need_weights"):
        if masks.call.takes(flag) and bench.run(masks.call, {}, given, {flag: True}) is not None:
            masks.flags.append(flag)
    if not bench.cross:  # The probes gave one array for both, but the checks may not.
        keyed = {name: replace(use, hides="key") for name, use in masks.call.masks.items()}
        masks.call = masks.call.with_masks(keyed)
    return masks


def _forms(subject: Subject, bench: Bench, call: Call, name: str) -> list[Found]:
    """For each sequence that it may hide, the likelier first, until one works."""
    of_source = hints.matches(hints.CROSS, name) or (
        hints.matches(hints.SOURCE, name) and not hints.matches(hints.TARGET, name)
    )
    sequences = ["query", "key"][:: -1 if of_source else 1] if bench.cross else ["query"]
    longer = {"key": bench.draw(LENGTH + 1)}
    uneven = bench.cross and not call.masks[name].form and bench.run(call, longer) is not None
    forms = []
    for hides in sequences:
        keys_first = hides == "key" or hints.matches(r".*pad.*", name)
        found = find_form(bench, call, [name], hides, keys_first, subject.pin.masks.get(name))
        if found and found.grade >= WORKS_IF_SHARED:
            return [found]
        # A mask that does not work still has to fit the sequence that it is meant for.
        blank = np.ones((BATCH, LENGTH, LENGTH + (hides == "key")), bool)
        if found and not (uneven and bench.run(found.call, longer, {name: blank}) is None):
            forms.append(found)
    return forms


def _adopt(masks: Masks, bench: Bench, name: str, use: MaskUse) -> None:
    assert use.form
    optional = masks.call.with_masks({name: replace(use, optional=True)})
    masks.call = optional if bench.run(optional) is not None else masks.call.with_masks({name: use})
    own = "mask" if use.form.per_query else "key_mask"
    masks.carriers.setdefault("memory_mask" if use.hides == "key" else own, name)


def _takes_biases(bench: Bench, call: Call, name: str) -> bool:
    """Code that takes only an additive mask may mean it for 0 and −∞ alone."""
    form = call.masks[name].form
    assert form
    if form.encoding == ADDED and "bias" not in name:
        return False
    added = MaskForm(ADDED, form.shape)
    found = find_form(bench, call, [name], "query", False, added)
    if not found or found.grade < WORKS:
        return False
    hidden = sample_mask(added)
    outputs = [
        bench.run(found.call, masks={name: m}) for m in (hidden, np.where(hidden, 0.0, -1.0))
    ]
    return (
        outputs[0] is not None and outputs[1] is not None and not bench.same(outputs[0], outputs[1])
    )


def _encodings(masks: Masks) -> frozenset[str]:
    form = masks.call.masks[name].form if (name := masks.carriers.get("mask")) else None
    added = [ADDED] * ("float_mask" in masks.carriers)
    return frozenset([form.encoding, *added] if form else [])


def _calling(masks: Masks, roles: tuple[str, ...]) -> Callable[[Built], Callable[..., Any]]:
    def calling(built: Built) -> Any:
        def call(*arrays: Any, **features: Any) -> Any:
            given = dict(zip(SEQUENCES, (*arrays, arrays[-1], arrays[-1]), strict=False))
            own, values = masks.call, {}
            for feature, name in masks.carriers.items():
                if features.get(feature) is not None:
                    values[name] = _full(built, features[feature], feature, given)
            if features.get("float_mask") is not None:
                use = own.masks[name := masks.carriers["float_mask"]]
                assert use.form
                own = own.with_masks({name: replace(use, form=MaskForm(ADDED, use.form.shape))})
            flags = {flag: bool(features.get(flag)) for flag in masks.flags}
            # Code may mean its mask for self-attention alone, and say so.
            # It may be built for values as wide as its keys, too.
            uneven = given["value"].shape[-1] != given["key"].shape[-1]
            with refusals() if values or uneven else nullcontext():
                return own.run(built, given, values, flags)

        return with_signature(call, roles, [*masks.carriers, *masks.flags])

    return calling


def _full(built: Built, mask: Any, feature: str, arrays: Mapping[str, Any]) -> Array:
    """As (batch, queries, keys)."""
    values, queries = built.library.numpy(mask), arrays["query"].shape[-2]
    values = values.reshape(len(values), -1, values.shape[-1])
    values = np.repeat(values, queries // values.shape[1], axis=1)
    return values if feature == "float_mask" else values != 0
