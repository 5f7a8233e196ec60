"""Embeddings and positions."""

from functools import partial

from transformer_conformance.checks import dropout, general
from transformer_conformance.harness.candidate import Candidate
from transformer_conformance.harness.component import Check, Component, Search
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.strategies import (
    STATES,
    draw_config,
    draw_states,
    draw_weights,
)
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Case
from transformer_conformance.records.exceptions import Raised
from transformer_spec import END
from transformer_spec.variants import Choices

POSITION_VARIANTS = ("positions", "position_offset", "embedding_gain")

_LONG: Regime = {"batch": [1, 2], "length": [129, 257, 1025]}


def _draw_embedding(trial: Trial) -> Case:
    batch, length = trial.draw.size("batch", 3), trial.draw.size("length", 5)
    config = draw_config(trial, vocab_size=trial.draw.size("vocab_size", 12, 6))
    # One reserved id's row is often frozen as padding, and which one is a convention.
    tokens = trial.rng.integers(END + 1, config.vocab_size, (batch, length))
    axes = {"tokens": STATES[:2]}
    return Case({"tokens": tokens}, axes, STATES, {}, config, draw_weights(trial, config))


def _odd_width(trial: Trial) -> None:
    try:
        general.matches_reference(trial)
    except Raised as error:
        cause = error.__cause__
        deliberate = isinstance(cause, ValueError | AssertionError)
        if not (
            deliberate and any(word in str(cause).lower() for word in ("odd", "even", "divis"))
        ):
            raise


def gain_is_legitimate(choices: Choices) -> bool:
    gain = choices["embedding_gain"]
    if gain == "logits" and choices.get("stacks") == "encoder_only":
        return False
    return gain != "caller" and (gain != "absent" or choices.get("positions") == "learned")


def _needs_no_other_part(choices: Choices) -> bool:
    """A gain applied elsewhere is inherited from where it was seen, and never assumed."""
    return choices["embedding_gain"] in ("lookup", "absent") and gain_is_legitimate(choices)


def _interleaved(candidate: Candidate, choices: Choices) -> str | None:
    return None if choices.get("positions") == "interleaved" else "its table is not the paper's"


COMPONENTS = [
    Component(
        name="embedding",
        draw=_draw_embedding,
        formula=lambda ref, case, choices: ref.embed(case.weights, case["tokens"]),
        fields=("vocab_size", "d_model"),
        inherits=dict.fromkeys(
            ["embedding_gain", "positions"], ("positional_encoding", "transformer")
        ),
        searches=[Search(["embedding_gain"], [DISTINCT], admits=_needs_no_other_part)],
        checks=[
            general.PARAMETERS,
            *general.CALLS,
            general.formula("EMB-1", DISTINCT, general.STRIDED),
            general.gradients(DISTINCT, general.STRIDED),
            general.LEARNS,
            general.paths(),
            dropout.OFF_IN_EVALUATION,
            general.DECLARED,
        ],
    ),
    Component(
        name="positional_encoding",
        draw=partial(draw_states, least_width=2, even=True),
        formula=lambda ref, case, choices: ref.positional_encoding(case.weights, case["x"]),
        fields=("d_model",),
        searches=[Search(POSITION_VARIANTS, [{**DISTINCT, **general.WIDE}])],
        checks=[
            general.PARAMETERS,
            *general.CALLS,
            general.formula("POS-1", DISTINCT, _LONG, {"d_model": [64, 512]}, general.STRIDED),
            Check(
                "POS-2", _odd_width, [{"d_model": [3, 5, 7]}], [_interleaved], after_formula=True
            ),
            general.gradients(DISTINCT),
            general.paths(),
            dropout.OFF_IN_EVALUATION,
            general.DECLARED,
        ],
    ),
]
