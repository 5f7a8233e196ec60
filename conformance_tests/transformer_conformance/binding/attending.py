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
from transformer_conformance.binding.hints import Fixed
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
from transformer_conformance.binding.unbound import likeliest_component
from transformer_conformance.binding.weights import groups_of
from transformer_conformance.binding.wrapping import wrapping
from transformer_conformance.discovery.kinds import ATTENDING, says
from transformer_conformance.harness.interface import with_signature
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Raised, Unverifiable
from transformer_reference.attention import attention

_BY_PATTERN = {"A": "multi_head_attention", "AF": "encoder_layer", "AAF": "decoder_layer"}
_PLACES = "scores that depend on positions"
_LAZY = r"^lazy\b", r"dense|^param$|^add weight$|^(multi head|self) .*attention$"
"""What makes parameters in a first call: in PyTorch, and in Flax or Keras."""


@dataclass
class Masks:
    """The features of the spec's protocol that a call has, and the arguments that carry them."""

    call: Call
    carriers: dict[str, str] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    doubt: str = ""


def attending_inputs(built: Built) -> str:
    """States for code that has weights, or will make some. Otherwise queries, keys and values."""
    subject = built.recipe.subject
    lazy = says(_LAZY[subject.library.name == "jax"], subject.definition.all_mentions)
    weighted = lazy or subject.library.parameters(built.module)
    return "states" if weighted and subject.pin.component != "attention" else "heads"


def bind_attending(subject: Subject) -> Binding:
    failures = Failures(subject)
    found = (
        a for a in attempts(failures, attending_inputs, sequences=3) if _in_order(failures, *a)
    )
    return best(
        failures,
        (_weighted(a, b) if a.inputs == "states" else _plain(a, b) for a, b in found),
    )


def _in_order(failures: Failures, attempt: Attempt, bench: Bench) -> bool:
    """Whether three arrays whose names say nothing behave as the queries, keys and values.

    Where all values are alike, the keys make no difference.
    """
    names = [name for name, role in attempt.call.roles.items() if role in SEQUENCES[1:]]
    told = [n for n in names if n in attempt.subject.pinned or hints.projection_role(n)]
    if len(names) < 2 or len(told) == 2:
        return True
    alike = np.repeat(bench.draw(1), bench.arrays["key"].shape[-2], axis=-2)
    one, other = (
        bench.run(attempt.call, {"key": bench.draw(LENGTH), "value": alike}) for _ in range(2)
    )
    as_written = [role for role in attempt.call.roles.values() if role in SEQUENCES] == [*SEQUENCES]
    crosses = as_written or bench.run(attempt.call, {"key": bench.draw(LENGTH + 1)}) is not None
    if one is not None and bench.same(one, other) and crosses:
        return True
    error = Raised(f"does not treat {' and '.join(names)} as keys and values")
    failures.note(attempt.call, error, [name for name in names if name not in told])
    return False


def _plain(attempt: Attempt, bench: Bench) -> Binding:
    if not all(map(attempt.call.takes, SEQUENCES)):
        raise NoComponent("has no weights, and takes no separate queries, keys and values")
    masks = _masks(attempt.subject, bench, attempt.call)

    def call(query: Any, *arrays: Any, **features: Any) -> Any:
        config = replace(
            PROBE, heads=1, d_model=query.shape[-1], max_length=arrays[0].shape[-2] + 1
        )
        if scaled_by_callers and features.get("scale") is None:
            features["scale"] = query.shape[-1] ** -0.5
        own = replace(masks, call=with_features(masks.call, extensions, features))
        return _calling(own, SEQUENCES)(attempt.build(config))(query, *arrays, **features)

    extensions = kernel_features(bench, masks.call, "causal" in masks.flags)
    scaled_by_callers = "scale" in extensions and _is_scaled_by_callers(attempt, bench, masks.call)
    make = with_signature(call, SEQUENCES, [*masks.carriers, *masks.flags, *extensions])
    beyond = _PLACES if bench.knows_positions(masks.call) else ""
    entry = entry_for(
        attempt.recipe,
        "attention",
        make,
        str(masks.call) + (f"; takes {', '.join(extensions)}" if extensions else ""),
        tentative=tentative(attempt, beyond=beyond),
        doubt=masks.doubt,
    )
    # A scale that the caller supplies is ours to get right.
    roles = map(str, (*attempt.recipe.arguments.values(), *attempt.call.roles.values()))
    output, x = bench.run(masks.call), bench.arrays["query"]
    supplied = any(re.search(r"root_d_k|value=\d", role) for role in roles)
    wrong = supplied and (
        output is None or not np.allclose(output, attention(x, x, x), atol=bench.slack)
    )
    crosses = bench.run(masks.call, {"key": bench.draw(LENGTH + 1)}) is not None
    return Binding(entry, attempt.recipe, wrong + (not crosses), _encodings(masks), beyond)


def _is_scaled_by_callers(attempt: Attempt, bench: Bench, call: Call) -> bool:
    """Left alone it does not scale, which its callers may make up for. They are judged too."""
    output, x = bench.run(call), bench.arrays["query"]
    unscaled = attention(x * x.shape[-1] ** 0.5, x, x)
    return (
        bool(attempt.subject.users)
        and output is not None
        and np.allclose(output, unscaled, atol=bench.slack)
    )


def _weighted(attempt: Attempt, bench: Bench) -> Binding:
    subject, component = attempt.subject, _component(attempt, bench)
    bench.cross = component == "decoder_layer"
    masks = _masks(subject, bench, attempt.call)
    attempt = replace(attempt, call=masks.call)
    taken = tuple(role for role in SEQUENCES if attempt.call.takes(role))
    arrays = {"encoder_layer": taken[:1], "decoder_layer": SEQUENCES[:2]}.get(component, taken)
    binding = as_block(
        attempt,
        bench,
        component,
        _calling(masks, arrays),
        settled=wrapping(bench, attempt.call) if component == "multi_head_attention" else {},
        doubt=masks.doubt,
        beyond=_PLACES if bench.knows_positions(attempt.call) else "",
    )
    entry = replace(binding.entry, flaw=binding.entry.flaw or _idle(attempt, bench, component))
    if (entry.unmatched or entry.flaw) and bench.is_causal(attempt.call):
        entry = replace(entry, settled={**entry.settled, "causality": "built_in"})
    # With its two sequences the wrong way round, the output has the length of the other.
    crosses = (
        len(arrays) == 1 or bench.run(attempt.call, {"key": bench.draw(LENGTH + 1)}) is not None
    )
    blemishes = binding.blemishes + 2 * (not crosses)
    return replace(binding, entry=entry, blemishes=blemishes, mask_encodings=_encodings(masks))


def _component(attempt: Attempt, bench: Bench) -> str:
    subject, found = attempt.subject, ""
    if subject.pin.component:
        return subject.pin.component
    with suppress(Mismatch):
        found = pattern(groups_of(bench, attempt.call))
    if _is_stack(attempt) or re.fullmatch("(AA?F){2,}", found):
        raise NoComponent("a stack of layers, which is compared only inside a model")
    required = {
        attempt.call.roles.get(p.name) for p in bench.built.parameters() if p.default is p.empty
    }
    own = bench.library.parameters(bench.built.module)
    idle = [tuple(own[name].shape) for name in unused_matrices(bench, attempt.call)]
    # The parameters that it never uses show what it was meant to be.
    if idle and "key" in required and found in ("AF", "AA"):
        return "decoder_layer"
    if found == "A" and any(max(shape) > bench.config.d_model for shape in idle):
        return "encoder_layer"
    if found in _BY_PATTERN and (found != "AAF" or attempt.call.takes("key")):
        return _BY_PATTERN[found]
    # Only the laws will run, and they are the same under each of these headings.
    likeliest = likeliest_component(subject.definition, ATTENDING)
    if likeliest == "decoder_layer" and not attempt.call.takes("key"):
        return "encoder_layer"
    return "multi_head_attention" if likeliest == "attention" else likeliest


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
    """Whether it does more with its parameters when asked for more layers."""
    if "layers" not in attempt.recipe.taken:
        return False
    benches = [attempt.bench(replace(PROBE, layers=layers)) for layers in (1, 2)]
    one, two = (
        bench.run(attempt.call) is not None and bench.uses(attempt.call) for bench in benches
    )
    return one != two


def _masks(subject: Subject, bench: Bench, call: Call) -> Masks:
    masks, faulty = Masks(call), []
    for name in [] if call.masks else _left_at_none(bench, call):
        tried = replace(call, roles={**call.roles, name: "mask"}, masks={name: MaskUse()})
        found = _forms(subject, bench, tried, name)
        if found and found[-1].grade >= WORKS_IF_SHARED:
            masks.call = call = tried
            break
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


def _left_at_none(bench: Bench, call: Call) -> list[str]:
    """The arguments that may be a mask, although their names do not say so."""
    optional = [p.name for p in bench.built.parameters() if p.default is None]
    unknown = [name for name in optional if call.roles.get(name, Fixed(None)) == Fixed(None)]
    return [name for name in unknown if name not in bench.built.recipe.subject.pinned][:2]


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
