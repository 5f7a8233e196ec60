"""The parameters of a gated feed-forward network and of a rotary decoder, by order of use."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from transformer_conformance.binding import hints
from transformer_conformance.binding.attempts import Attempt, Binding
from transformer_conformance.binding.bench import Bench
from transformer_conformance.binding.call import Call
from transformer_conformance.binding.entries import entry_for, refusals, tentative
from transformer_conformance.binding.grouping import Mismatch
from transformer_conformance.binding.recipe import PROBE, Built
from transformer_conformance.harness.interface import CONFIG_FIELDS, with_signature
from transformer_conformance.records.dtypes import Array
from transformer_spec import Block, Config

Names = dict[str, str]
"""The code's name for each of the spec's. `w_qkv` and `w_gu` are fused; `w_ug` the other way."""

_BIAS = r"(\b|_)(bias|b)$"
_UNEXPLAINED = (
    "its output differs from the reference, and no catalogued fault or variant explains how; "
    "today's models vary, so write an adapter to have it judged"
)


def is_gated(bench: Bench, call: Call) -> bool:
    try:
        return bool(_gated(_order(bench, call), bench, False))
    except Mismatch:
        return False


def _order(bench: Bench, call: Call) -> list[str]:
    """Its parameters but for the biases, as a call first uses them."""
    if bench.run(call) is None:
        raise Mismatch("it does not run")
    return [name for name in dict.fromkeys(bench.uses(call)) if not re.search(_BIAS, name)]


def bind_modern(
    attempt: Attempt, bench: Bench, component: str, calling: Callable[[Built], Any], called: str
) -> Binding:
    """Raises `Mismatch` if the parameters are not that component's."""
    read = _decoder if component == "rotary_decoder" else _gated

    first = read(_order(bench, attempt.call), bench, False)

    def fits(swapped: bool) -> bool:
        own = read(_order(bench, attempt.call), bench, swapped)
        return up_is_linear(attempt, bench, lambda arrays: _arranged(own, arrays, bench.config))

    swapped = next(filter(fits, (False, True)), False)

    @cache
    def names(layers: int) -> Names:
        probe = attempt.bench(replace(PROBE, layers=layers))
        return read(_order(probe, attempt.call), probe, swapped)

    def make(**values: Any) -> Block[Any]:
        with refusals():
            built = attempt.build(replace(PROBE, **values))
        if not bench.fresh:
            Bench(built, attempt.inputs).run(attempt.call)
        config, library = built.sizes.config, built.library

        def named() -> dict[str, Array]:
            own = {n: library.numpy(p) for n, p in library.parameters(built.module).items()}
            return _arranged(names(config.layers), own, config)

        return Block(built.module, calling(built), named)

    fields = (attempt.recipe.taken & CONFIG_FIELDS) | {"d_model"}
    if first.keys() & {"w_g", "decoder.0.feed_forward.w_g"}:
        gate = bench.weights[next(own for ours, own in first.items() if ours.endswith("w_g"))]
        fields -= set() if bench.config.d_ff in gate.shape else {"d_ff"}
    shown = {
        ours.rpartition("w_")[2]: own for ours, own in reversed(names(1).items()) if "w_" in ours
    }
    weights = ", ".join(f"{r}={own.split('.')[-2:][0]}" for r, own in reversed(shown.items()))
    entry = entry_for(
        attempt.recipe,
        component,
        with_signature(make, sorted(fields)),
        called,
        conventions={"weights": weights},
        tentative=_UNEXPLAINED if component == "rotary_decoder" else tentative(attempt),
    )
    return Binding(entry, attempt.recipe)


def _gated(order: Sequence[str], bench: Bench, swapped: bool) -> Names:
    sizes = [bench.weights[name].size for name in order if bench.weights[name].ndim == 2]
    inputs = "ug" if swapped else "gu"
    if len(order) == len(sizes) == 3 and sizes == sizes[:1] * 3:
        return dict(zip((f"w_{role}" for role in f"{inputs}d"), order, strict=True))
    if len(order) == len(sizes) == 2 and sizes[0] == 2 * sizes[1]:
        return {f"w_{inputs}": order[0], "w_d": order[1]}
    raise Mismatch("it has no gate")


def _decoder(order: Sequence[str], bench: Bench, swapped: bool) -> Names:
    letters = {(bench.config.d_model,): "N", (bench.config.d_k,): "H"}
    shapes = (bench.weights[name].shape for name in order)
    kinds = "".join("M" if len(shape) == 2 else letters.get(shape, "?") for shape in shapes)
    layer = r"N([MH]+)N(MMM?)"
    whole = re.fullmatch(rf"M(?:{layer})+N(M?)", kinds)
    if not whole:
        raise Mismatch("its parameters are not those of a rotary decoder")
    names = {"embedding.table": order[0], "decoder_norm.gain": order[whole.start(3) - 1]}
    names |= {"output.table": order[-1]} if whole[3] else {}
    for index, found in enumerate(re.finditer(layer, kinds[: whole.start(3) - 1])):
        inner = order[slice(*found.span(1))]
        *inputs, output = (n for n, kind in zip(inner, found[1], strict=True) if kind == "M")
        norms = [name for name in inner if name not in (*inputs, output)]
        if len(inputs) not in (1, 3) or len(norms) not in (0, 2):
            raise Mismatch(f"{output} ends no attention")
        attention = {f"w_{role}": name for role, name in _roles(inputs, "qkv").items()}
        attention |= {f"{role}_norm.gain": name for role, name in _roles(norms, "qk").items()}
        parts = {
            "self_attention": {**attention, "w_o": output},
            "self_attention_norm": {"gain": order[found.start()]},
            "feed_forward": _gated(order[slice(*found.span(2))], bench, swapped),
            "feed_forward_norm": {"gain": order[found.end(1)]},
        }
        for part, leaves in parts.items():
            names |= {f"decoder.{index}.{part}.{leaf}": name for leaf, name in leaves.items()}
    return names


def _roles(names: Sequence[str], roles: str) -> Names:
    """By what they are called, or else in order."""
    if len(names) == 1:
        return {roles: names[0]}
    said = [hints.projection_role(".".join(name.split(".")[-2:])) or "" for name in names]
    return dict(zip(said if sorted(said) == sorted(roles) else roles, names, strict=False))


def _arranged(names: Names, own: Mapping[str, Array], config: Config) -> dict[str, Array]:
    found = {}
    for ours, theirs in names.items():
        x, (prefix, _, roles) = own[theirs], ours.rpartition("w_")
        bias = own.get(re.sub(r"(weight|kernel)$", "bias", theirs))
        bias = None if bias is x else bias
        if "w_" not in ours:
            found[ours] = x.T if ours == "output.table" and theirs.endswith("kernel") else x
            found |= {"output.bias": bias} if ours == "output.table" and bias is not None else {}
            continue
        x = x.T if theirs.endswith("weight") else x
        kv = config.kv_heads or config.heads
        shares = np.cumsum([config.heads, kv, kv] if roles == "qkv" else [1] * len(roles))
        cuts = shares[:-1] * x.shape[1] // shares[-1]
        for kind, whole in (("w", x), ("b", bias)):
            parts = () if whole is None else np.split(whole, cuts, -1)
            found |= {f"{prefix}{kind}_{r}": part for r, part in zip(roles, parts, strict=False)}
    return found


def up_is_linear(
    attempt: Attempt, bench: Bench, named: Callable[[Mapping[str, Array]], Mapping[str, Array]]
) -> bool:
    """Negating W_u and W_d together changes nothing. With the gate in place of W_u, it does."""
    negated = {name: x.copy() for name, x in bench.weights.items()}
    for name, view in named(negated).items():
        view *= -1 if name.endswith(("w_u", "b_u", "w_d")) else 1
    before = bench.run(attempt.call)
    with bench.loaded(negated):
        return before is not None and bench.same(before, bench.run(attempt.call))
