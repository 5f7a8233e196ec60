"""A trained model, at its own size and with its own weights."""

from dataclasses import replace
from typing import Any

import numpy as np

from transformer_conformance.checks import alignment, general, masking, model, modern, needs
from transformer_conformance.checks.cells import PADDED, WHOLE, draw_key_mask, real_keys
from transformer_conformance.harness.candidate import SAMPLE, Candidate
from transformer_conformance.harness.component import Check, Component
from transformer_conformance.harness.masks import real_queries
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import ANY_SIZE, Case
from transformer_conformance.records.dtypes import Array
from transformer_reference.substitution import Reference
from transformer_spec import END, PAD, Config
from transformer_spec.variants import Choices

_UNKNOWN_SIZE = Config(vocab_size=64)


def _stacks(candidate: Candidate) -> Choices:
    alone = "decoder_only" if candidate.takes("causal") else "encoder_only"
    return {"stacks": "both" if candidate.interface.arity == 2 else alone}


def _draw(trial: Trial) -> Case:
    draw, both = trial.draw, trial.choices["stacks"] == "both"
    config, weights = trial.candidate.build(SAMPLE).trained or (_UNKNOWN_SIZE, {})
    batch, hidden = draw.size("batch", 3), "source" if both else "length"
    axes = {"source": ("batch", "source")} if both else {}
    axes["decoder_input"] = ("batch", "length")
    arguments = {
        name: trial.rng.integers(END + 1, config.vocab_size, (batch, draw.size(axis, 6)))
        for name, (_, axis) in axes.items()
    }
    keys = next(iter(arguments.values())).shape[1]
    paddings = ("none", "right") if both else ("none", "right", "left")
    keywords, mask_axes = draw_key_mask(trial, batch, keys, hidden, paddings)
    keywords |= {"causal": True} if trial.candidate.takes("causal") else {}
    case = Case(
        arguments,
        {**axes, **mask_axes},
        ("batch", "length", "output"),
        keywords,
        config,
        weights,
        real_queries=real_queries(mask_axes),
        widths={"output": ANY_SIZE},
    )
    return alignment.away_from_the_edge(trial, case, keys)


def _formula(ref: Reference, case: Case, choices: Choices) -> Any:
    source = np.where(real_keys(case, "source")[:, 0], case["source"], PAD)
    forward = getattr(ref, case.config.architecture)
    return forward(case.weights, source, case["decoder_input"], case.config)


def _sight(trial: Trial, case: Case) -> dict[str, Array]:
    batch, length, stacks = case.size("batch"), case.size("length"), trial.choices["stacks"]
    own = np.ones((batch, length, length), bool)
    if stacks != "encoder_only":
        own = np.tril(own)
    if stacks == "both":
        return {"length": own, "source": np.repeat(real_keys(case, "source"), length, axis=1)}
    return {"length": own & real_keys(case, "length")}


def _law(check: Check, *regimes: Any, effort: float = 0.5) -> Check:
    return replace(check, regimes=regimes, weight_free=True, effort=effort, dtypes="main")


_UNPADDED = {**masking.SEVERAL, "padding": ["none"]}
_EITHER_SIDE = [{**masking.SEVERAL, "padding": [side]} for side in ("right", "left")]

COMPONENTS = [
    Component(
        name="checkpoint",
        draw=_draw,
        formula=_formula,
        fields=(),
        fewest_arguments=1,
        sight=_sight,
        structure=_stacks,
        implied=("stacks",),
        keeps_weights=True,
        checks=[
            _law(general.SHAPE, general.ANY),
            replace(general.formula("CKP-1", effort=0.25), regimes=[WHOLE, PADDED]),
            _law(general.BATCH, {"batch": [2, 3]}, PADDED),
            _law(general.paths(), WHOLE, *_EITHER_SIDE, effort=0.1),
            _law(masking.CONTENTS, *_EITHER_SIDE, effort=0.25),
            _law(replace(masking.PADDING, needs=[needs.MASKS]), *masking.PADDING.regimes),
            _law(model.CAUSAL, _UNPADDED),
            _law(model.CACHE, _UNPADDED, PADDED, effort=0.1),
            _law(modern.CHUNKS, {**_UNPADDED, "length": [5, 7]}, effort=0.25),
        ],
    )
]
