"""A Transformer as a row of stages, each a function of the one before."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array
from transformer_reference.substitution import Reference
from transformer_reference.weights import scope


@dataclass(frozen=True)
class Stage:
    """`run` takes the reference, a case of ids, `memory` and `weights`, and the stage's input."""

    name: str
    stack: str
    prefixes: tuple[str, ...]
    """Those of the parameters that it may use."""
    run: Callable[[Reference, Case, Any], Any]


def stages(weights: Mapping[str, Array]) -> Iterator[Stage]:
    for stack in ("encoder", "decoder"):
        layers = len({name.split(".")[1] for name in weights if name.startswith(f"{stack}.")})
        if not layers:
            continue
        tables = "embedding.", "positions.", "source_", f"{stack}_input_norm."
        yield Stage(f"{stack}.input", stack, tables, partial(_embed, stack))
        for layer in (f"{stack}.{index}" for index in range(layers)):
            for part in ("self_attention", "cross_attention", "feed_forward"):
                if scope(weights, f"{layer}.{part}"):
                    run = partial(_sublayer, stack, layer, part)
                    yield Stage(f"{layer}.{part}", stack, (f"{layer}.{part}",), run)
        if scope(weights, f"{stack}_norm"):
            name = f"{stack}_norm"
            yield Stage(name, stack, (f"{name}.",), partial(_norm, name))
        if stack == "decoder":
            yield Stage("logits", stack, ("embedding.", "output."), _predict)


def _embed(stack: str, ref: Reference, case: Case, x: None) -> Any:
    weights = dict(case.weights)
    if stack == "encoder":
        weights |= {n.removeprefix("source_"): w for n, w in weights.items() if "source_" in n}
    x = ref.stack_input(weights, case["tokens"], ref.no_dropout)
    return _norm(f"{stack}_input_norm", ref, case, x)


def _norm(name: str, ref: Reference, case: Case, x: Any) -> Any:
    norm = scope(case.weights, name)
    return ref.layer_norm({"bias": 0.0, **norm}, x) if norm else x


def _sublayer(stack: str, layer: str, part: str, ref: Reference, case: Case, x: Any) -> Any:
    weights, rest = scope(case.weights, layer), (case.config.heads, ref.no_dropout)
    if part == "feed_forward":
        return ref.feed_forward_sublayer(weights, x, ref.no_dropout)
    if part == "cross_attention":
        mask = ref.padding_mask(case["source"])
        return ref.cross_attention_sublayer(weights, x, case["memory"], mask, *rest)
    length = case["tokens"].shape[1]
    mask = (
        ref.causal_mask(length, length) if stack == "decoder" else ref.padding_mask(case["tokens"])
    )
    return ref.self_attention_sublayer(weights, x, mask, *rest)


def _predict(ref: Reference, case: Case, x: Any) -> Any:
    return ref.predict(case.weights, x)
