"""Mistakes in beam search."""

from typing import Any

from transformer_conformance.checks import beam
from transformer_conformance.faults.fault import Evidence, Fault, each, seen_in
from transformer_reference.substitution import Function, Reference


def _forgetting(
    ref: Reference, paper: Function, predict: Any, live: Any, finished: Any, width: int
) -> Any:
    live, ended = paper(predict, live, [], width)
    return live, ended or finished


def _forgets(seen: Evidence) -> bool:
    return seen.passes({"sentences": [12]}, each("beam_step", _forgetting)[0])


def _only_with_a_penalty(seen: Evidence) -> bool:
    has_one = seen.picks.get("alpha") != 0
    return has_one and seen.passes({"alpha": [0.0], "sentences": [12], "depth": [5], "words": [4]})


def _keeps_its_rows(seen: Evidence) -> bool:
    return beam.never_reorders(
        seen.trial({"sentences": [1], "beam": [4], "depth": [7], "words": [5]})
    )


FAULTS = (
    Fault(
        "finished-extended",
        "beam_search",
        "a hypothesis that has ended goes on being extended and scored (§6.1)",
        "set it aside at END, with its score",
        signs=seen_in("BEAM-3", saying="after END"),
    ),
    Fault(
        "raw-logits",
        "beam_search",
        "raw logits are summed, not log-probabilities (§6.1)",
        "apply log_softmax at each step",
        signs=seen_in("BEAM-3", saying="a constant added"),
    ),
    Fault(
        "cache-not-reordered",
        "beam_search",
        "the model's state is not reordered when the beams change places",
        "select its rows by each hypothesis's parent",
        signs=seen_in("BEAM-1", "BEAM-2", when=_keeps_its_rows),
    ),
    Fault(
        "finished-dropped",
        "beam_search",
        "hypotheses that ended earlier are thrown away (§6.1)",
        "keep a pool of all that have finished",
        signs=seen_in("BEAM-1", when=_forgets),
    ),
    Fault(
        "penalty-wrong",
        "beam_search",
        "the length penalty is compounded, shared or given the wrong length: with α = 0 all is "
        "right (§6.1)",
        "divide each finished hypothesis's log-probability once, by the penalty of its own length "
        "with END",
        signs=seen_in(
            "BEAM-2",
            "BEAM-1",
            when=lambda seen: seen.holds("BEAM-3") and _only_with_a_penalty(seen),
        ),
    ),
    Fault(
        "stops-early",
        "beam_search",
        "the search stops while a longer hypothesis can still win (§6.1)",
        "go on until the best finished score reaches best live log P / penalty(limit)",
        signs=seen_in("BEAM-5"),
    ),
    Fault(
        "never-finishes",
        "beam_search",
        "it crashes if no hypothesis ends within the limit (§6.1)",
        "return the best live hypothesis",
        signs=seen_in("BEAM-4", saying="^raises", when=lambda seen: seen.holds("BEAM-2")),
    ),
)
