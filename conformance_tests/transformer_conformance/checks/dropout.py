"""Dropout, alone and inside layers.

Inside a layer the masks are read off the gradients: with one token, a dropped feature of a
sub-layer's output leaves an exactly zero column in the gradient of the matrix that made it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from transformer_conformance.checks import general, needs
from transformer_conformance.harness.candidate import EVALUATION, TRAINING
from transformer_conformance.harness.component import Check, Component
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.strategies import STATES, draw_weights
from transformer_conformance.harness.trial import Trial
from transformer_conformance.oracle.evaluation import OUTPUT, Oracle
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import FLOAT32, Array
from transformer_conformance.records.exceptions import Uninformative, Unverifiable, Violation
from transformer_reference.substitution import Function, Reference
from transformer_spec import END, START, UNKNOWN, Config
from transformer_spec.variants import Choices

_SIGMAS = 6
"""A correct rate strays this far about twice in a billion measurements."""
_CALLS = 8
_SOURCE_ID, _TARGET_ID = END + 1, END + 2

_ACTIVE: Regime = {**DISTINCT, "dropout": [0.5]}
_ONE_TOKEN: Regime = {
    **{axis: [1] for axis in ("batch", "length", "source")},
    "heads": [2],
    "d_ff": [16],
    "layers": [2],
    "least width": [64],
    "padding": ["none"],
    "dropout": [0.3, 0.4],
}


def _draw(trial: Trial) -> Case:
    if not trial.candidate.has_modes:
        raise Unverifiable("the Block's module needs a `training` attribute for the suite to set")
    draw = trial.draw
    shape = draw.size("batch", 3), draw.size("length", 5), draw.size("d_model", 8)
    config = Config(d_model=shape[2], dropout=draw.pick("dropout", [0.5, 0.1, 0.3, 0.9, 0.0]))
    x = trial.normal(*shape)
    x += np.where(x < 0, -1, 1)  # Away from zero, so that a zero in the output was dropped.
    return Case({"x": x}, {"x": STATES}, STATES, {}, config, draw_weights(trial, config))


def _off_in_evaluation(trial: Trial) -> None:
    case = trial.case()
    without = trial.run(replace(case, config=replace(case.config, dropout=0.0)))
    trial.run(case, TRAINING)
    message = f"a dropout rate of {case.config.dropout} changes the output in evaluation mode"
    trial.require_same(case, trial.run(case), without, message)


def _identity_in_evaluation(trial: Trial) -> None:
    case = trial.case()
    trial.run(case, TRAINING)
    trial.require_same(case, trial.run(case), case["x"], "it changes its input in evaluation mode")


def _survivors_are_scaled(trial: Trial) -> None:
    case = trial.case()
    if trial.candidate.library.differentiable:
        output, gradients = trial.instance(case).gradients(case, case["x"], TRAINING)
    else:
        output, gradients = trial.run(case, TRAINING), {}
    factor = (output != 0) / (1 - case.config.dropout)
    budget = Oracle(lambda ref, case, _: case["x"] * factor, {}).output_budget(case, trial.dtype)
    trial.require_close(budget, {OUTPUT: output}, "a kept element differs from x / (1 − rate)")
    for gradient in gradients.values():
        message = "the gradient is not dropped and scaled as the output was; it is off"
        trial.require_close(budget, {OUTPUT: gradient}, message)


def _require_rate(events: Array, rate: float, what: str, excuse: str = "") -> None:
    if abs(events.mean() - rate) > _SIGMAS * math.sqrt(rate * (1 - rate) / events.size):
        raise Violation(
            f"{what} at the wrong rate",
            f"{events.mean():.3f} of {events.size:,} elements, expected {rate:.3f}",
            excuse=excuse,
        )


def _rate_and_independence(trial: Trial) -> None:
    case = trial.case()
    first = trial.run(case, TRAINING) == 0
    trial.run(case, EVALUATION)
    dropped, rate = np.stack([first, trial.run(case, TRAINING) == 0]), case.config.dropout
    _require_rate(dropped[0], rate, "it drops")
    _require_rate(dropped[1], rate, "after a call in evaluation mode, it drops")
    for place, axis in enumerate(("call", *STATES)):
        half, other = np.split(dropped, 2, axis=place)
        _require_rate(half & other, rate**2, f"pairs along the {axis} axis are dropped together")


def _one_token(trial: Trial) -> Case:
    if trial.dtype.roundoff > FLOAT32.roundoff:
        raise Uninformative(f"{trial.dtype.name} rounds too many gradients to zero")
    ids = {"source": np.array([[_SOURCE_ID]]), "decoder_input": np.array([[_TARGET_ID]])}
    return trial.case().changed(ids)


def two_logits(case: Case) -> Array:
    """An upstream gradient under which a tied table's other rows learn only from their lookups.

    It sums to zero, so that this holds behind a log-softmax too.
    """
    rows: Array = np.eye(case.config.vocab_size)
    difference: Array = rows[UNKNOWN] - rows[START]
    return difference


def _train(trial: Trial, case: Case) -> tuple[Array, Mapping[str, Array]]:
    upstream = trial.upstream(case)
    if "vocab_size" in case.output_axes:
        upstream = upstream[..., :1] * two_logits(case)
    return trial.instance(case).gradients(case, upstream, TRAINING)


def _kept(case: Case, gradients: Mapping[str, Array]) -> dict[str, Array]:
    """Which features survived at each place where the paper drops, in the order of the model."""
    order = ("self_attention.w_o", "cross_attention.w_o", "feed_forward.w_2")

    def layer(prefix: str) -> dict[str, Array]:
        found: dict[str, Any] = {}
        for matrix in (prefix + name for name in order if prefix + name in gradients):
            bias = gradients.get(matrix.replace(".w_", ".b_"), 0)
            found[matrix.rpartition(".")[0]] = gradients[matrix].any(axis=0) | (bias != 0)
        return found

    kept = layer("")
    table = gradients.get("embedding.table")
    stacks = {
        "encoder": ("source", gradients.get("source_embedding.table", table), _SOURCE_ID),
        "decoder": ("decoder_input", table, _TARGET_ID),
    }
    for stack, (argument, rows, token) in stacks.items():
        if argument in case.arguments and rows is not None:
            kept[f"the embedded {argument}"] = rows[token] != 0
            for index in range(case.config.layers):
                kept |= layer(f"{stack}.{index}.")
    return kept


def _every_site_drops(trial: Trial) -> None:
    case, seen = _one_token(trial), defaultdict(list)
    for _ in range(_CALLS):
        trial.run(case, EVALUATION)  # It must not switch dropout off for good.
        for site, kept in _kept(case, _train(trial, case)[1]).items():
            if site.startswith("the embedded") and needs.no_input_norm(
                trial.candidate, trial.choices
            ):
                continue
            if kept.any():  # Else inner dropout cut off the whole sub-layer.
                seen[site].append(~kept)
    if not seen:
        raise Uninformative("no gradient reached its parameters")
    omitted = [site for site in seen if site.startswith("the embedded") and not np.any(seen[site])]
    for site in sorted(seen, key=omitted.__contains__):
        excuse = "many models leave out this one regulariser" if site in omitted else ""
        what = f"the output of {site} is dropped"
        _require_rate(np.array(seen[site]), case.config.dropout, what, excuse)


def _replay(trial: Trial, case: Case) -> None:
    output, gradients = _train(trial, case)
    factors = [kept / (1 - case.config.dropout) for kept in _kept(case, gradients).values()]

    def formula(ref: Reference, case: Case, choices: Choices) -> Any:
        remaining = iter(factors)

        def with_dropout(ref: Reference, paper: Function, *args: Any) -> Any:
            return paper(*args[:-1], lambda x: x * next(remaining))

        ref = ref.replacing([("residual", with_dropout), ("stack_input", with_dropout)])
        return trial.candidate.component.formula(ref, case, choices)

    budget = Oracle(formula, trial.choices, trial.oracle.faults).output_budget(case, trial.dtype)
    message = "in training, the output differs from the reference with the same features dropped"
    trial.require_close(budget, {OUTPUT: output}, message)


def _placed_and_scaled(trial: Trial) -> None:
    case = _one_token(trial)
    if trial.choices.get("inner_dropout") == "present":
        # Each sub-layer then gives its bias alone, whatever was dropped inside it.
        last = (name for name in case.weights if name.endswith(("w_o", "w_2")))
        case = case.changed({name: 0 * case.weights[name] for name in last})
    try:
        _replay(trial, case)
    except Violation:
        _replay(trial, case)  # Once in millions, a gradient is zero by cancellation.


def observe_randomness(make_trial: Callable[[Regime], Trial]) -> Choices:
    """For a sub-layer alone, in which the paper drops nothing."""
    trial = make_trial({**_ACTIVE, "batch": [16], "pattern": ["full"], "padding": ["none"]})
    if needs.dropout(trial.candidate, trial.choices):
        return {}
    case = trial.case()
    return {"inner_dropout": "present" if trial.is_random(case, TRAINING) else "absent"}


def observe_inner_dropout(make_trial: Callable[[Regime], Trial]) -> Choices:
    """A dropped head or hidden unit leaves a zero row in the gradient of the matrix after it."""
    trial = make_trial(_ONE_TOKEN)
    if any(need(trial.candidate, trial.choices) for need in _IN_TRAINING):
        return {}
    case = _one_token(trial)
    # Hidden units come in opposite pairs, so that ReLU never silences both of a pair.
    halves = {n: w[..., ::2] for n, w in case.weights.items() if n.endswith(("w_1", "b_1"))}
    case = case.changed({n: np.concatenate([w, -w], axis=-1) for n, w in halves.items()})
    gaps = 0
    for _ in range(_CALLS):
        for name, gradient in _train(trial, case)[1].items():
            if name.endswith(("w_o", "w_2")) and gradient.any():
                live = (
                    gradient.any(axis=1).reshape(2 if name.endswith("w_2") else 1, -1).any(axis=0)
                )
                gaps += not live.all()
    return {"inner_dropout": "present" if gaps else "absent"}


_IN_TRAINING = (needs.dropout, needs.gradients)
_LARGE: Regime = {"batch": [8], "length": [32], "d_model": [128]}

OFF_IN_EVALUATION = Check(
    "DRP-1", _off_in_evaluation, [_ACTIVE], [needs.dropout], weight_free=True, effort=0.5
)
IN_LAYERS = (
    OFF_IN_EVALUATION,
    Check("DRP-4", _every_site_drops, [_ONE_TOKEN], _IN_TRAINING, effort=0.25),
    Check(
        "DRP-5",
        _placed_and_scaled,
        [_ONE_TOKEN],
        [*_IN_TRAINING, needs.no_input_norm],
        after_formula=True,
        after=["DRP-4"],
        effort=0.25,
    ),
)

COMPONENTS = [
    Component(
        name="dropout",
        draw=_draw,
        formula=lambda ref, case, choices: ref.no_dropout(case["x"]),
        fields=("dropout",),
        checks=[
            general.SHAPE,
            general.DTYPE,
            general.UNTOUCHED,
            Check("DRP-1", _identity_in_evaluation, [DISTINCT]),
            Check(
                "DRP-2",
                _survivors_are_scaled,
                [general.ANY, DISTINCT],
                dtypes="every",
                is_formula=True,
            ),
            Check("DRP-3", _rate_and_independence, [_LARGE], dtypes="every"),
        ],
    )
]
