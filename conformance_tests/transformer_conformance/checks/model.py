"""The whole model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.checks import dropout, general, masking, needs
from transformer_conformance.checks.embeddings import POSITION_VARIANTS, gain_is_legitimate
from transformer_conformance.checks.layers import (
    LAYER_PARTS,
    LAYER_VARIANTS,
    LEAST_WIDTH,
)
from transformer_conformance.checks.training import LOSS_VARIANTS
from transformer_conformance.checks.wrapping import NORM_PROBES, TINY
from transformer_conformance.harness.candidate import CACHED, Candidate, Path, call_block
from transformer_conformance.harness.component import Check, Component, Need, Search
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.masks import draw_padding
from transformer_conformance.harness.strategies import draw_config, draw_scale, draw_weights
from transformer_conformance.harness.trial import Trial
from transformer_conformance.oracle.budget import OUTPUT_UNITS
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Unverifiable
from transformer_reference.substitution import Reference
from transformer_spec import END, PAD, UNKNOWN, Block, Config
from transformer_spec.variants import Choices

_LENGTH = ("batch", "length")


def _stacks(candidate: Candidate) -> Choices:
    has = {name.partition(".")[0] for name in candidate.parameter_names} & {"encoder", "decoder"}
    return {"stacks": f"{has.pop()}_only" if len(has) == 1 else "both"}


def output_form(trial: Trial) -> Choices:
    """Random weights all but never give logits whose exponentials add up to 1 in every row."""
    if trial.choices.get("stacks") == "encoder_only":
        return {}
    case = trial.case()
    totals = np.logaddexp.reduce(trial.run(case)[case["decoder_input"] != PAD], axis=-1)
    normalised = np.abs(totals).max() < OUTPUT_UNITS * trial.dtype.roundoff + 1e-4
    return {"output_form": "log_probabilities"} if normalised else {}


def _has(stack: str) -> Need:
    def need(candidate: Candidate, choices: Choices) -> str | None:
        return None if choices.get("stacks") in ("both", f"{stack}_only") else f"has no {stack}"

    return need


def _has_loss(candidate: Candidate, choices: Choices) -> str | None:
    return None if candidate.has_loss else "it offers no loss, as only an adapter can"


def _has_cache(candidate: Candidate, choices: Choices) -> str | None:
    return None if candidate.takes("cached") else "it offers no cache, as only an adapter can"


def _draw(trial: Trial) -> Case:
    draw, stacks = trial.draw, trial.choices.get("stacks", "both")
    if stacks == "both" and trial.candidate.interface.arity < 2:
        raise Unverifiable("a model of two stacks is called with (source, decoder_input)")
    batch, vocabulary = draw.size("batch", 3), draw.size("vocab_size", 14, 11)
    layers = draw.pick("layers", [1, 2])
    config = draw_config(
        trial, least_width=LEAST_WIDTH, even=True, layers=layers, vocab_size=vocabulary
    )

    return draw_sentences(trial, batch, config)


def draw_sentences(trial: Trial, batch: int, config: Config) -> Case:
    draw, stacks = trial.draw, trial.choices.get("stacks", "both")

    def tokens(axis: str, padding: str) -> Array:
        ids = trial.rng.integers(END + 1, config.vocab_size, (batch, draw.size(axis, 5)))
        return np.where(draw_padding(trial, batch, ids.shape[1], padding), ids, PAD)

    # Implementations rightly differ on the positions that follow a pad, so a case that is
    # compared with the reference has its padding on the right.
    padding = draw.directed("pads", None) or draw.pick("padding", ["none", "right"])
    case = Case({}, config=config, weights=draw_weights(trial, config, draw_scale(trial)))
    if stacks == "encoder_only":
        return replace(
            case,
            arguments={"source": tokens("length", padding)},
            axes={"source": _LENGTH},
            output_axes=(*_LENGTH, "d_model"),
            real_queries=lambda case: case["source"] != PAD,
        )
    arguments: dict[str, Any] = {"source": tokens("source", padding)} if stacks == "both" else {}
    smoothing = draw.directed("smoothing", None)
    name = "decoder_input" if smoothing is None else "target"
    pads = draw.directed("target pads", "none") if smoothing is None else padding
    arguments[name] = tokens("length", pads)
    axes = {key: ("batch", "source") if key == "source" else _LENGTH for key in arguments}
    if smoothing is not None:
        return replace(case, arguments={**arguments, "smoothing": smoothing}, axes=axes)
    return replace(
        case,
        arguments=arguments,
        axes=axes,
        output_axes=(*_LENGTH, "vocab_size"),
        real_queries=lambda case: case["decoder_input"] != PAD,
    )


def invoke(block: Block[Any], case: Case, arity: int, keywords: Mapping[str, Any]) -> Any:
    if block.loss and "target" in case.arguments:
        return block.loss(*case.arguments.values())
    return call_block(block, case, arity, keywords)


def _formula(ref: Reference, case: Case, choices: Choices) -> Any:
    weights, config, given = case.weights, case.config, case.arguments
    if choices.get("stacks") == "encoder_only":
        return ref.encode(weights, given["source"], config)
    if "source" in given:
        forward = partial(ref.transformer, weights, given["source"], config=config)
    else:
        forward = partial(ref.decoder_only, weights, config=config)
    return logits_or_loss(ref, case, forward)


def logits_or_loss(ref: Reference, case: Case, forward: Callable[[Array], Any]) -> Any:
    if "target" not in case.arguments:
        return forward(case["decoder_input"])
    logits = forward(ref.shift_right(case["target"]))
    return ref.label_smoothed_loss(logits, case["target"], case["smoothing"])


def sight(trial: Trial, case: Case) -> dict[str, Array]:
    batch, length = case.size("batch"), case.size("length")
    found = {}
    if "decoder_input" in case.arguments:
        found["length"] = np.tile(np.tri(length, dtype=bool), (batch, 1, 1))
    if "source" in case.arguments:
        found[case.axes["source"][1]] = np.repeat(case["source"][:, None, :] != PAD, length, axis=1)
    return found


def stepwise_agrees(path: Path, trial: Trial) -> None:
    case = trial.case()
    message = f"decoding {path.name} differs from the full pass"
    trial.require_law(case, trial.run(case, path), trial.run(case), message)


def _pads_are_unseen(trial: Trial) -> None:
    case = trial.case()
    name = (
        "source_embedding.table" if "source_embedding.table" in case.weights else "embedding.table"
    )
    table = case.weights[name].copy()
    table[PAD] = trial.normal(table.shape[1])
    before, after = trial.run(case), trial.run(case.changed({name: table}))
    if trial.choices.get("output_form") == "log_probabilities":
        after += (before - after)[..., UNKNOWN, None]
    if "vocab_size" in case.output_axes:
        after[..., PAD] = before[..., PAD]  # A tied table also gives the logit of PAD.
    trial.require_law(case, after, before, "the embedding of PAD changes the output")


def _future_gets_no_gradient(trial: Trial) -> None:
    """Ids have no gradient, but the rows of the table that only the future uses do."""
    case = trial.case()
    length = case.size("length")
    own = END + 2 + np.arange(length)
    changes = {"decoder_input": own[None], "source": np.full((1, 2), END + 1)}
    case, query = case.changed(changes), trial.rng.integers(length - 1)
    upstream = np.zeros((1, length, case.config.vocab_size))
    upstream[0, : query + 1] = dropout.two_logits(case)
    _, gradients = trial.instance(case).gradients(case, upstream)
    future = np.isin(np.arange(case.config.vocab_size), own[query + 1 :])[:, None]
    masking.require_no_gradient(trial, "decoder_input", gradients["embedding.table"], future)


_DEEP: Regime = {**DISTINCT, "layers": [2], "padding": ["right"]}
_SEVERAL: Regime = {**masking.SEVERAL, "layers": [2]}
_GAPS: Regime = {**_SEVERAL, "length": [4, 5], "target pads": ["left", "inner"]}
"""A pad whose own row of the mask is emptied may read the future, and pass it on."""
_LOSS: Regime = {**DISTINCT, "smoothing": [0.1, 0.3]}
_DECODER = _has("decoder")

CACHE = Check(
    "MOD-2",
    partial(stepwise_agrees, CACHED),
    [_SEVERAL],
    [_has_cache, _DECODER],
    dtypes="every",
    effort=0.5,
)
PADS = Check(
    "MOD-3",
    _pads_are_unseen,
    [{**_SEVERAL, "pads": [where]} for where in ("right", "left", "inner")],
    [_has("encoder")],
    effort=0.5,
)
LOSS = Check(
    "MOD-4",
    general.matches_reference,
    [_LOSS],
    [_has_loss, _DECODER],
    after_formula=True,
    telling=[{**_LOSS, "padding": ["right"]}],
)
PADDING = replace(
    masking.PADDING,
    regimes=[*masking.PADDING.regimes, {**_SEVERAL, "batch": [1], "target pads": ["right"]}],
    needs=(),
    effort=0.75,
)
CAUSAL = Check(
    "MSK-4", masking.later_positions_change_nothing, [_SEVERAL, _GAPS], [_DECODER], weight_free=True
)
CAUSAL_GRADIENT = Check(
    "MSK-5", _future_gets_no_gradient, [{**_SEVERAL, "batch": [1]}], [_DECODER, needs.gradients]
)

COMPONENTS = [
    Component(
        name="transformer",
        draw=_draw,
        formula=_formula,
        fields=("vocab_size", "layers", "d_model", "heads"),
        fewest_arguments=1,
        parts=(
            *LAYER_PARTS,
            "encoder_layer",
            "decoder_layer",
            "embedding",
            "positional_encoding",
            "label_smoothed_loss",
        ),
        invoke=invoke,
        sight=sight,
        structure=_stacks,
        evident=output_form,
        searches=[
            Search(
                [*LAYER_VARIANTS, *POSITION_VARIANTS],
                [{**p, "layers": [1]} for p in NORM_PROBES],
                admits=gain_is_legitimate,
            ),
            Search(LOSS_VARIANTS, [{**_LOSS, "padding": ["none"]}], [_has_loss, _DECODER]),
        ],
        observe=dropout.observe_inner_dropout,
        checks=[
            general.PARAMETERS,
            *general.CALLS,
            general.formula("MOD-1", _DEEP, TINY, effort=0.5),
            general.gradients({**_DEEP, **general.WIDE}, effort=0.25),
            general.LEARNS,
            general.paths({**_DEEP, "heads": [2, 4]}, effort=0.25),
            *(CACHE, PADS, LOSS, PADDING, CAUSAL, CAUSAL_GRADIENT),
            *dropout.IN_LAYERS,
            general.DECLARED,
        ],
    )
]
