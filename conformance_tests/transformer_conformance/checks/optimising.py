"""Gradient clipping, and a warm-up that is followed by a decay."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from transformer_conformance.checks import general
from transformer_conformance.harness.component import Component, Search
from transformer_conformance.harness.draw import Regime
from transformer_conformance.harness.trial import Trial
from transformer_conformance.oracle.evaluation import OUTPUT, Oracle
from transformer_conformance.records.cases import Case
from transformer_reference.substitution import Reference
from transformer_spec import Block
from transformer_spec.variants import Choices

_PEAK = 6e-4
"""Always the same, so that a fixed floor is a fixed share of it."""
_HIGHEST_END = 0.5
"""A last rate above this share of the peak may be that of a cosine that has come back up."""
_MOMENTS = (0.0, 0.5, 0.9, 1.0, 1.1, 1.25, 1.5, 1.75, 1.9, 2.0)
"""The warm-up runs from 0 to 1, and the decay from 1 to 2."""


def _draw_gradients(trial: Trial) -> Case:
    count, size = trial.draw.size("parameters", 3), trial.draw.size("size", 6)
    gradients = trial.normal(count, size) * np.arange(1, count + 1)[:, None]
    share = trial.draw.pick("limit over norm", [0.25, 0.7, 3.0])
    arguments = {
        "gradients": gradients,
        "limit": float(f"{share * np.linalg.norm(gradients):.2g}"),
        "which": trial.draw.pick("which", range(count)),
    }
    return Case(arguments, {"gradients": ("parameters", "size")})


def _clipped(clip: Callable[[Sequence[Any], float], Sequence[Any]], case: Case) -> Any:
    """One of the gradients, after all have been clipped. Each is a copy, so it may be changed."""
    gradients = [1 * case["gradients"][index] for index in range(case.size("parameters"))]
    return clip(gradients, case["limit"])[case["which"]]


def _call_clipping(block: Block[Any], case: Case, arity: int, keywords: Mapping[str, Any]) -> Any:
    return _clipped(block.call, case)


def _draw_step(trial: Trial) -> Case:
    draw = trial.draw
    warmup, total = draw.pick("warmup", [1000, 400]), draw.pick("total", [4000, 2500])
    step = round(float(np.interp(draw.pick("moment", _MOMENTS), [0, 1, 2], [1, warmup, total - 1])))
    return Case({"step": step, "warmup": warmup, "total": total, "peak": _PEAK})


def _rate(ref: Reference, case: Case, choices: Choices) -> Any:
    floor, start = (case["peak"] * float(choices.get(n, 0)) for n in ("final_rate", "initial_rate"))
    return ref.scheduled_rate(*case.arguments.values(), floor, start)


def _measure_ends(make_trial: Callable[[Regime], Trial]) -> Choices:
    """The roundest rates that fit the first and last steps, which may be counted from 0 or 1."""
    found = {}
    for name, moment in (("initial_rate", 0.0), ("final_rate", 2.0)):
        trial = make_trial({"moment": [moment]})
        case = trial.case()
        got = trial.run(case)
        rounded = [float(f"{got / _PEAK:.{digits}g}") for digits in range(1, 8)]
        for share in (trial.expected.get(name, 0.0), 0.0, *rounded):
            budget = Oracle(_rate, {**trial.choices, name: share}).output_budget(case, trial.dtype)
            if (
                0 <= float(share) <= _HIGHEST_END
                and budget.worst({OUTPUT: got}).units <= budget.allowed
            ):
                found[name] = share
                break
    return found


def _at(*moments: float) -> list[Regime]:
    """Explanations are ranked by their relative error, so their probes avoid a rate near 0."""
    return [{"moment": [moment]} for moment in moments]


_OVER: Regime = {"parameters": [3], "size": [5], "limit over norm": [0.25]}

COMPONENTS = [
    Component(
        name="gradient_clipping",
        draw=_draw_gradients,
        formula=lambda ref, case, choices: _clipped(ref.clip_gradients, case),
        invoke=_call_clipping,
        checks=[
            general.SHAPE,
            general.formula("CLIP-1", _OVER, {**_OVER, "limit over norm": [3.0]}),
        ],
    ),
    Component(
        name="rate_schedule",
        draw=_draw_step,
        formula=_rate,
        dtypes=(),
        searches=[Search(["rate_decay", "final_rate", "initial_rate"], _at(1.25, 1.75, 1.9, 0.5))],
        observe=_measure_ends,
        checks=[general.formula("LR-2", *_at(1.1, 1.25, 1.5, 2.0)), general.DECLARED],
    ),
]
