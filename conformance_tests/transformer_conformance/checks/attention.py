"""Scaled dot-product attention, multi-head attention and the causal mask."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from transformer_conformance.checks import (
    buffers,
    dropout,
    general,
    kernel,
    masking,
    needs,
    softmax,
    wrapping,
)
from transformer_conformance.checks.masking import MASKED, UNMASKED
from transformer_conformance.harness.candidate import Candidate, call_block
from transformer_conformance.harness.component import Check, Component, Search
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.masks import (
    Masking,
    always_causal,
    effective_mask,
    real_queries,
    sight,
)
from transformer_conformance.harness.strategies import (
    BLANK,
    draw_config,
    draw_scale,
    draw_weights,
    with_blank,
)
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Case
from transformer_conformance.records.exceptions import (
    Raised,
    Uninformative,
    Unverifiable,
    Violation,
)
from transformer_reference.substitution import Reference
from transformer_spec import Block
from transformer_spec.variants import Choices

_SELF: Regime = {"use": ["self"]}
_CROSS: Regime = {"use": ["cross"]}


def _lengths(trial: Trial, masks: Masking) -> tuple[tuple[str, str], int, int]:
    """The names of the query and key axes, and their sizes."""
    draw = trial.draw
    alone = always_causal(trial.choices) or trial.candidate.interface.arity == 1
    if draw.pick("use", ["self"] if alone else ["cross", "self"]) == "self":
        length = draw.size("length", 5)
        return ("length", "length"), length, length
    queries = draw.size("queries", 4)
    keys = draw.size("keys", 6, queries if masks.pattern == "causal" else 1)
    return ("queries", "keys"), queries, keys


def _size(trial: Trial) -> float:
    """The size of queries and keys that gives the scores their spread."""
    return math.sqrt(softmax.SPREADS[trial.draw.directed("scores", "ordinary")])


def _draw_attention(trial: Trial) -> Case:
    draw, masks = trial.draw, Masking.draw(trial)
    batch, heads = draw.size("batch", 3), draw.size("heads", 3)
    (rows, columns), queries, keys = _lengths(trial, masks)
    d_k, d_v, size = draw.size("d_k", 8), draw.size("d_v", 8), _size(trial)
    keywords, axes = masks.fill(trial, (batch, queries, keys), ("batch", "one", rows, columns))
    case = Case(
        {
            "query": size * trial.normal(batch, heads, queries, d_k),
            "key": size * trial.normal(batch, heads, keys, d_k),
            "value": draw.directed("mean value", 0) + trial.normal(batch, heads, keys, d_v),
        },
        {
            "query": ("batch", "heads", rows, "d_k"),
            "key": ("batch", "heads", columns, "d_k"),
            "value": ("batch", "heads", columns, "d_v"),
            **axes,
        },
        ("batch", "heads", rows, "d_v"),
        keywords,
        real_queries=real_queries(axes),
    )
    return kernel.with_features(trial, case)


def _attention(ref: Reference, case: Case, choices: Choices) -> Any:
    return kernel.attend(ref, case, effective_mask(ref, case, choices)[:, None])


def _weights_are_a_distribution(trial: Trial) -> None:
    case = trial.case()
    batch, heads, keys, _ = case["key"].shape
    case = case.changed({"value": np.tile(np.eye(keys), (batch, heads, 1, 1))})
    weights, (allowed,) = trial.run(case), sight(trial, case).values()
    softmax.require_distribution(trial, case, weights)
    softmax.require_zero_where_masked(weights, allowed[:, None])


def _refuses_stray_values(trial: Trial) -> None:
    case = trial.case()
    longer = np.concatenate([case["value"], case["value"][:, :, :1]], axis=2)
    with suppress(Raised, Uninformative):
        trial.call(case.changed({"value": longer}))
        raise Violation("accepts more values than keys")


def _draw_multi_head(trial: Trial) -> Case:
    masks, batch = Masking.draw(trial), trial.draw.size("batch", 3)
    (rows, columns), queries, keys = _lengths(trial, masks)
    config = draw_config(trial, length=max(queries, keys), least_width=wrapping.least_width(trial))
    scale = draw_scale(trial)
    size = scale * _size(trial)
    arguments = {"query": size * trial.normal(batch, queries, config.d_model)}
    # A norm of its own reaches the query alone, so the keys cannot stand for the same array.
    if rows != columns or wrapping.has_norm(trial.choices):
        for name in ("key", "value")[: trial.candidate.interface.arity - 1]:
            arguments[name] = size * trial.normal(batch, keys, config.d_model)
    arguments = {name: with_blank(trial, x) for name, x in arguments.items()}
    keywords, axes = masks.fill(trial, (batch, queries, keys), ("batch", rows, columns))
    axes |= {name: ("batch", rows if name == "query" else columns, "d_model") for name in arguments}
    return Case(
        arguments,
        axes,
        axes["query"],
        keywords,
        config,
        draw_weights(trial, config, scale),
        real_queries=real_queries(axes),
    )


def _multi_head(ref: Reference, case: Case, choices: Choices) -> Any:
    mask, heads = effective_mask(ref, case, choices), case.config.heads

    def attend(query: Any) -> Any:
        key = case.arguments.get("key", query)
        value = case.arguments.get("value", key)
        return ref.multi_head_attention(case.weights, query, key, value, mask, heads=heads)

    return wrapping.wrapped(ref, case, choices, case["query"], attend)


def _draw_causal_mask(trial: Trial) -> Case:
    queries = keys = trial.draw.size("queries", 6)
    if trial.candidate.interface.arity == 2:
        keys = trial.draw.size("keys", 8, queries)
    return Case({"queries": queries, "keys": keys})


def _call_causal_mask(
    block: Block[Any], case: Case, arity: int, keywords: Mapping[str, Any]
) -> Any:
    """Leading axes of size 1, there for broadcasting, are dropped."""
    mask = call_block(block, case, arity, keywords)
    shape = tuple(getattr(mask, "shape", ()))
    return mask.reshape(shape[-2:]) if set(shape[:-2]) == {1} else mask


def _is_the_triangle(trial: Trial) -> None:
    case = trial.case()
    got, expected = trial.run(case), trial.oracle.output(case)
    if not np.isin(got, (0, 1)).all() or (got.size > 1 and (got != expected).all()):
        raise Unverifiable("its mask has another encoding; return true where a query may attend")
    if got.size > 1 and (wrong := np.argwhere(got != expected)).size:
        query, key = wrong[0]
        raise Violation(f"query {query} {'sees' if got[query, key] else 'cannot see'} key {key}")
    if got.size == 1 and not got.all():
        # Alone, this looks the same as the inverted encoding, which a larger case would reveal.
        raise Uninformative("one position cannot show the encoding")


def _rectangular(candidate: Candidate, choices: Choices) -> str | None:
    return None if candidate.interface.arity > 1 else "it is always square"


_PLAIN_SELF: Regime = {**UNMASKED, **_SELF}
_ALIGNMENT = Search(
    ["causal_alignment"],
    [{**masking.FUTURE, **masking.BY_FLAGS, **_CROSS, "queries": [2], "keys": [4]}],
    [needs.takes("causal"), needs.no_built_in_causality, _rectangular],
)
_VALUES = (UNMASKED, MASKED, softmax.VARIED, {**softmax.LONG, **_CROSS}, general.STRIDED)
_LONG_SUMS: Regime = {**softmax.LONG, **_CROSS, **UNMASKED, "keys": [1025], "mean value": [4.0]}
"""Terms of one sign, which a narrow accumulator stops adding."""
_EVEN_HEADS: Regime = {**_SELF, "heads": [2, 4]}
"""Fast paths are choosy about their sizes."""
_SHARED = (
    general.gradients(UNMASKED, MASKED, softmax.VARIED, general.STRIDED),
    general.paths(MASKED, {**masking.FUTURE, **_EVEN_HEADS}, {**masking.BIASED, **_EVEN_HEADS}),
    general.EQUIVARIANT,
    *masking.LAWS,
    general.DECLARED,
)

COMPONENTS = [
    Component(
        name="attention",
        draw=_draw_attention,
        formula=_attention,
        parts=("softmax", "causal_mask"),
        sight=sight,
        searches=[Search(["causality"], [_PLAIN_SELF]), _ALIGNMENT],
        checks=[
            *general.CALLS,
            general.formula(
                "ATT-1", *_VALUES, {**softmax.LONG, **_SELF, "d_k": [16, 32, 64]}, _LONG_SUMS
            ),
            Check("ATT-2", _weights_are_a_distribution, [MASKED, softmax.VARIED], dtypes="every"),
            Check("ATT-3", _refuses_stray_values, [UNMASKED], effort=0.25),
            *_SHARED,
            *kernel.CHECKS,
            *buffers.OF_ATTENTION,
        ],
    ),
    Component(
        name="multi_head_attention",
        draw=_draw_multi_head,
        formula=_multi_head,
        parts=("softmax", "causal_mask", "attention", "layer_norm"),
        fields=("d_model", "heads"),
        fewest_arguments=1,
        sight=sight,
        searches=[*wrapping.searches("causality", _PLAIN_SELF), _ALIGNMENT],
        observe=dropout.observe_randomness,
        checks=[
            general.PARAMETERS,
            *general.CALLS,
            general.formula("MHA-1", *_VALUES, BLANK),
            general.LEARNS,
            *_SHARED,
            dropout.OFF_IN_EVALUATION,
        ],
    ),
    Component(
        name="causal_mask",
        draw=_draw_causal_mask,
        formula=lambda ref, case, choices: ref.causal_mask(*case.arguments.values()),
        fewest_arguments=1,
        invoke=_call_causal_mask,
        dtypes=(),
        searches=[Search(["causal_alignment"], [{"queries": [2], "keys": [4]}], [_rectangular])],
        checks=[
            general.SHAPE,
            replace(
                general.formula("MSK-1", DISTINCT, {"queries": [33, 65], "keys": [65, 129]}),
                test=_is_the_triangle,
            ),
            general.DECLARED,
        ],
    ),
]
