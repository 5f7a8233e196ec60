"""The architecture that was measured, in words and as named variants."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

from transformer_conformance.observing.parts.activations import Activation
from transformer_conformance.observing.parts.architecture import Architecture, Stack
from transformer_conformance.observing.parts.attention import Attention
from transformer_conformance.observing.parts.experts import Experts
from transformer_conformance.observing.parts.wiring import Sublayer
from transformer_spec.variants import VARIANTS, Choice

_ACTIVATIONS = {
    "relu": "ReLU",
    "gelu": "GELU",
    "gelu_tanh": "GELU (tanh)",
    "silu": "SiLU",
    "squared_relu": "squared ReLU",
    "quick_gelu": "quick GELU",
    "gated silu": "SwiGLU",
    "gated gelu": "GEGLU",
    "gated gelu_tanh": "GEGLU (tanh)",
    "gated relu": "ReGLU",
}


def describe(architecture: Architecture) -> Iterator[str]:
    """One line for each stack."""
    stacks = [stack for stack in architecture.stacks.values() if stack.sublayers]
    for stack in stacks:
        is_last = stack is stacks[-1]
        words = [*_stack(stack, architecture), *(architecture.ending if is_last else ())]
        crosses = any(sublayer.role == "cross-attention" for sublayer in stack.sublayers)
        label = (
            ""
            if len(stacks) == 1
            else "decoder: "
            if crosses or (is_last and stack.is_causal)
            else "encoder: "
        )
        yield label + ", ".join(filter(None, words))
    if not stacks:
        parts = [*architecture.anatomy.norms.values(), *architecture.anatomy.activations.values()]
        yield f"no attention or feed-forward sub-layer; {_each(map(str, parts)) or 'no other part'}"


def _stack(stack: Stack, architecture: Architecture) -> Iterator[str]:
    sublayers, anatomy = stack.sublayers, architecture.anatomy
    layers = len(stack.sights)
    if not layers or architecture.ledger.unknown_parts:  # Some layers may have no attention.
        totals = {frozenset(x.total) for x in sublayers if not isinstance(x.part, Attention)}
        layers = max(layers, len(totals))
    yield "1 layer" if layers == 1 else f"{layers} layers"
    if any(sublayer.has_residual for sublayer in sublayers):
        norms = _each(map(str, stack.norms))
        yield _each(x.placement for x in sublayers) + (f" ({norms})" if norms else "")
    yield "parallel blocks" if _is_parallel(sublayers) else ""
    multipliers = _each(f"{x.multiplier:.4g}" for x in sublayers)
    yield "" if multipliers == "1" else f"sub-layers times {multipliers}"
    yield _each(map(str, stack.sights.values()))
    yield _each(map(str, stack.sights))
    yield "cross-attention" if any(x.role == "cross-attention" for x in sublayers) else ""
    yield stack.positions
    experts = [x.part for x in sublayers if isinstance(x.part, Experts)]
    yield _each(map(str, experts))
    inner = (anatomy.activations.get(tap.input.node) for x in experts for tap in x.writers)
    activations = (
        str(x) for x in (*(x.part for x in sublayers), *inner) if isinstance(x, Activation)
    )
    yield _each(_ACTIVATIONS.get(name, name) for name in activations)


def _each(descriptions: Iterable[str]) -> str:
    return " or ".join(text for text, _ in Counter(descriptions).most_common())


def _is_parallel(sublayers: list[Sublayer]) -> bool:
    """A shared expert is parallel to the routed ones, which says nothing of the block."""
    pairs = pairwise(sublayers)
    return any(b.is_parallel and isinstance(a.part, Attention) for a, b in pairs)


def structural_variants(architecture: Architecture) -> Iterator[tuple[str, Choice]]:
    """Those that follow from where a part stands. Each part has entered its own constants."""
    stacks = [stack for stack in architecture.stacks.values() if stack.sublayers]
    if len(stacks) == 1 and stacks[0].sights and architecture.cut.lookups:
        yield "stacks", "decoder_only" if stacks[0].is_causal else "encoder_only"
    for stack in stacks:
        for norm in stack.norms:
            yield "norm_eps", norm.eps
            yield "norm_gain", "absent" if norm.gain is None else "present"
            if norm.kind == "layer":
                yield "norm_bias", "absent" if norm.bias is None else "present"
            else:
                yield "rms_gain", "one_plus" if norm.adds_one else "direct"
        if _is_parallel(stack.sublayers):
            yield "block_layout", "parallel"
        for sublayer in stack.sublayers:
            yield from _of_sublayer(sublayer, architecture)


def _of_sublayer(sublayer: Sublayer, architecture: Architecture) -> Iterator[tuple[str, Choice]]:
    part, norms, taps = sublayer.part, sublayer.norms, architecture.cut.taps
    if norms:
        yield "norm_placement", "post" if "sum" in norms else "pre"
    if "output" in norms:
        yield "block_norms", "sandwich" if "input" in norms else "after"
    own = [sublayer.written]
    if isinstance(part, Attention):
        own += [view.node for view in part.core.stretch.inputs]
    has_bias = "present" if any(taps[node].biases for node in own if node in taps) else "absent"
    if isinstance(part, Attention):
        yield "attention_bias", has_bias
        widths = [
            architecture.cut.norms[node].inputs[0].width for node in part.core.stretch.bypassed
        ]
        if len(widths) > 1:
            yield "head_norm", "present" if widths[0] <= part.form.columns.d_k else "across"
    elif isinstance(part, Activation):
        name, function = "gate_activation" if part.is_gated else "activation", part.function
        yield "gate_bias" if part.is_gated else "feed_forward_bias", has_bias
        if function in VARIANTS[name].values:
            yield name, function
