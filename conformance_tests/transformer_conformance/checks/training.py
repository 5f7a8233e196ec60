"""The loss, the learning rate, Adam and checkpoint averaging."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from transformer_conformance.checks import general, needs
from transformer_conformance.harness.component import Check, Component, Search
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.masks import draw_padding
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Case
from transformer_reference.substitution import Reference
from transformer_reference.training import BETA_1, BETA_2, EPSILON
from transformer_spec import PAD, Block
from transformer_spec.variants import Choices

LOSS_VARIANTS = ("smoothing_spread", "loss_form", "loss_reduction")

_NAMES = ("encoder.weight", "decoder.weight")
_PAPER_SETTINGS: Mapping[str, Any] = {
    "betas": (BETA_1, BETA_2),
    "eps": EPSILON,
    "weight_decay": 0.0,
}
_SETTINGS: Mapping[str, list[Any]] = {
    "betas": [(0.8, 0.95), (0.9, 0.999), (0.5, 0.9)],
    "eps": [1e-8, 1e-4],
    "weight_decay": [0.5, 0.1],
}


def _draw_loss(trial: Trial) -> Case:
    draw = trial.draw
    batch, length = draw.size("batch", 3), draw.size("length", 5)
    # The variants of smoothing differ by about 1 / vocabulary, so most cases keep it small.
    vocabulary = draw.size("vocab_size", 9, 4)
    logits = draw.directed("spread", 2) * trial.normal(batch, length, vocabulary)
    target = trial.rng.integers(PAD + 1, vocabulary, (batch, length))
    target = np.where(
        draw_padding(trial, batch, length, draw.directed("pads", "none")), target, PAD
    )
    smoothing = draw.pick("smoothing", [0.1, 0.0, 0.3])
    axes = {"logits": ("batch", "length", "vocab_size"), "target": ("batch", "length")}
    return Case({"logits": logits, "target": target, "smoothing": smoothing}, axes)


def _padding_is_ignored(trial: Trial) -> None:
    case = trial.case()
    logits, target = case["logits"], case["target"]
    junk = trial.normal(len(logits), trial.draw.size("pads appended", 3), logits.shape[2])
    padded = {
        "logits": np.concatenate([logits, junk], axis=1),
        "target": np.concatenate([target, np.full(junk.shape[:2], PAD)], axis=1),
    }
    message = "appending padding changes the loss"
    trial.require_law(case, trial.run(case.changed(padded)), trial.run(case), message)


def _draw_rate(trial: Trial) -> Case:
    draw = trial.draw
    d_model, warmup = draw.pick("d_model", [512, 128, 1000]), draw.pick("warmup", [4000, 10, 333])
    step = draw.pick("step", [1, 2, warmup - 1, warmup, warmup + 1, 3 * warmup, 100_000])
    return Case({"step": step, "d_model": d_model, "warmup": warmup})


def _draw_adam(trial: Trial) -> Case:
    steps, size = trial.draw.size("steps", 6), trial.draw.size("size", 8)
    scale = trial.draw.pick("gradients", [1.0, 1e-4, 1e-9])  # The last is as small as ε.
    arguments = {
        "parameter": 0.01 * trial.normal(size),
        "gradients": scale * trial.normal(steps, size),
        "rates": trial.rng.uniform(0.001, 0.01, steps).tolist(),
    }
    settings = _PAPER_SETTINGS
    if trial.draw.directed("settings", "paper") == "own":
        arguments["parameter"] = trial.normal(size)
        arguments["rates"] = trial.rng.uniform(0.05, 0.2, steps).tolist()
        settings = {name: trial.draw.pick(name, options) for name, options in _SETTINGS.items()}
    keywords = {name: value for name, value in settings.items() if trial.candidate.takes(name)}
    axes = {"parameter": ("size",), "gradients": ("steps", "size")}
    return Case(arguments, axes, ("size",), keywords)


def _adam_arguments(case: Case) -> tuple[Any, list[Any], list[float]]:
    gradients = [case["gradients"][step] for step in range(len(case["rates"]))]
    return case["parameter"], gradients, case["rates"]


def _draw_checkpoints(trial: Trial) -> Case:
    count, rows, columns = (trial.draw.size(axis, 6) for axis in ("count", "rows", "columns"))
    arguments = {
        "checkpoints": 1 + trial.normal(count, len(_NAMES), rows, columns),
        "name": trial.draw.pick("name", _NAMES),
    }
    axes = {"checkpoints": ("count", "names", "rows", "columns")}
    return Case(arguments, axes, ("rows", "columns"))


def _average(function: Any, case: Case) -> Any:
    stored = case["checkpoints"]
    checkpoints = [
        {name: stored[i, j] for j, name in enumerate(_NAMES)} for i in range(stored.shape[0])
    ]
    return function(checkpoints)[case["name"]]


def _call_adam(block: Block[Any], case: Case, arity: int, keywords: Mapping[str, Any]) -> Any:
    return block.call(*_adam_arguments(case), **keywords)


def _adam(ref: Reference, case: Case, choices: Choices) -> Any:
    own = {name: x for name, x in case.keywords.items() if x != _PAPER_SETTINGS[name]}
    return ref.adamw(*_adam_arguments(case), **own) if own else ref.adam(*_adam_arguments(case))


def _loss(ref: Reference, case: Case, choices: Choices) -> Any:
    return ref.label_smoothed_loss(*case.arguments.values())


_PADDED: Regime = {**DISTINCT, "pads": ["right"]}
_CONFIDENT: Regime = {**DISTINCT, "spread": [100]}
"""Most probabilities round to zero."""
_DECAYING: Regime = {**DISTINCT, "settings": ["own"], "gradients": [1.0], "weight_decay": [0.5]}
_REAL_SIZE: Regime = {"batch": [1], "length": [2], "vocab_size": [37_000]}

COMPONENTS = [
    Component(
        name="label_smoothed_loss",
        draw=_draw_loss,
        formula=_loss,
        searches=[Search(LOSS_VARIANTS, [{**DISTINCT, "smoothing": [eps]} for eps in (0.3, 0.1)])],
        checks=[
            general.SHAPE,
            general.UNTOUCHED,
            general.formula("LOSS-1", DISTINCT, _PADDED, _CONFIDENT, _REAL_SIZE, effort=0.5),
            Check("LOSS-2", _padding_is_ignored, [general.ANY, _PADDED]),
            general.gradients(DISTINCT, _PADDED, general.STRIDED),
            general.DECLARED,
        ],
    ),
    Component(
        name="learning_rate",
        draw=_draw_rate,
        formula=lambda ref, case, choices: ref.learning_rate(*case.arguments.values()),
        dtypes=(),
        searches=[Search(["rate_factor"], [{"step": [step]} for step in (1, 2, 100_000)])],
        checks=[
            general.formula("LR-1", {"step": [2]}, {"step": [100_000]}, effort=3),
            general.DECLARED,
        ],
    ),
    Component(
        name="adam",
        draw=_draw_adam,
        formula=_adam,
        invoke=_call_adam,
        dtypes=("float32", "float64"),
        searches=[
            Search(["adam_eps"], [{**DISTINCT, "gradients": [1e-9]}]),
            Search(["weight_decay"], [_DECAYING], [needs.takes("weight_decay")]),
        ],
        checks=[
            general.SHAPE,
            general.formula("ADAM-1", DISTINCT, {"gradients": [1e-9]}, {"steps": [40]}),
            Check(
                "ADAM-2",
                general.matches_reference,
                [_DECAYING, {"settings": ["own"]}],
                dtypes="every",
                after_formula=True,
                telling=[_DECAYING, {**_DECAYING, "gradients": [1e-4], "eps": [1e-4]}],
                features=list(_SETTINGS),
            ),
            general.DECLARED,
        ],
    ),
    Component(
        name="checkpoint_average",
        draw=_draw_checkpoints,
        formula=lambda ref, case, choices: _average(ref.checkpoint_average, case),
        invoke=lambda block, case, arity, keywords: _average(block.call, case),
        checks=[
            general.SHAPE,
            general.DTYPE,
            general.UNTOUCHED,
            general.formula("AVG-1", DISTINCT, {"count": [5, 20]}),
        ],
    ),
]
