"""Mistakes in QK-norms, output gates, latent attention and the wiring of today's blocks."""

from typing import Any

from transformer_conformance.faults.fault import Fault, each
from transformer_reference.substitution import Function, Reference
from transformer_reference.weights import scope


def _unrotated_key(ref: Reference, paper: Function, weights: Any, x: Any) -> Any:
    return paper(weights, x)[0], ref.split_heads(ref.project(weights, "kr", x), 1)


def _raw_latent(ref: Reference, paper: Function, weights: Any, x: Any) -> Any:
    return ref.project(weights, "dkv", x), paper(weights, x)[1]


def _stream_from_norm(ref: Reference, paper: Function, weights: Any, name: str, *rest: Any) -> Any:
    branch = paper(weights, name, *rest)
    return lambda x: branch(x) + ref.rms_norm(scope(weights, f"{name}_norm"), x) - x


def _norm_after_sum(ref: Reference, paper: Function, sublayer: Any, norm: Any) -> Any:
    return lambda x: norm(x + sublayer(x)) - x


FAULTS = (
    Fault(
        "qk-norm-skipped",
        "rotary_attention",
        "the queries or the keys are not normalised, although they have a norm",
        "apply both norms, and keep the results",
        each(
            "qk_norm",
            lambda ref, paper, w, role, x: x if role == "k" else paper(w, role, x),
            lambda ref, paper, w, role, x: x if role == "q" else paper(w, role, x),
            lambda ref, paper, w, role, x: x,
        ),
    ),
    Fault(
        "qk-norm-confused",
        "rotary_attention",
        "queries and keys go through the same norm",
        "use q_norm on the queries and k_norm on the keys",
        each(
            "qk_norm",
            lambda ref, paper, w, role, x: paper(w, "q", x),
            lambda ref, paper, w, role, x: paper(w, "k", x),
        ),
    ),
    Fault(
        "output-gate-unsquashed",
        "rotary_attention",
        "the output gate has no sigmoid, or is not applied",
        "multiply the heads by sigmoid(x W_gate) before W^O",
        each(
            "gate_output",
            lambda ref, paper, heads, logits: heads * logits,
            lambda ref, paper, heads, logits: heads,
        ),
    ),
    Fault(
        "latent-scale-partial",
        "latent_attention",
        "the scale counts only one of the two parts of a head",
        "divide by the root of the plain and the rotated widths together",
        each(
            "latent_scale",
            lambda ref, paper, d_k, d_r: paper(d_k, 0),
            lambda ref, paper, d_k, d_r: paper(0, d_r),
        ),
    ),
    Fault(
        "latent-unnormalised",
        "latent_attention",
        "keys and values are expanded from the latent before its norm",
        "normalise the latent, and cache the result",
        each("latent_cache", _raw_latent),
    ),
    Fault(
        "latent-key-unrotated",
        "latent_attention",
        "the shared part of the key is not rotated",
        "rotate it as the queries are, before it is cached",
        each("latent_cache", _unrotated_key),
    ),
    Fault(
        "stream-from-norm",
        "rotary_decoder",
        "a sub-layer's output is added to its normalised input, and not to the stream",
        "use x + sublayer(norm(x)), without overwriting x",
        each("branch", _stream_from_norm),
    ),
    Fault(
        "output-norm-after-sum",
        "rotary_decoder",
        "the norm of a sub-layer's output is applied to the whole stream",
        "normalise the output, and then add it",
        each("output_normed", _norm_after_sum),
    ),
    Fault(
        "stream-added-twice",
        "rotary_decoder",
        "a parallel block adds the stream once for each sub-layer",
        "use x + attention + feed-forward",
        each("parallel_block", lambda ref, paper, x, *sublayers: x + paper(x, *sublayers)),
    ),
)
