"""Sizes and parameters for cases."""

import math
from typing import Any

from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Uninformative, WrongParameters
from transformer_spec import Config

STATES = ("batch", "length", "d_model")

SHORT_LIMIT = 32
"""`max_length` in all cases but the long ones."""

BLANK: Regime = {
    **DISTINCT,
    "least width": [8],
    "padding": ["none"],
    "blank vector": ["sums to zero", "zero"],
}

SCALES = {"ordinary": 1.0, "tiny": 1e-2, "minute": 1e-5}
"""The size of a case's activations. Small variances let the norm's eps show."""


def draw_config(
    trial: Trial, *, length: int = 1, least_width: int = 1, even: bool = False, **sizes: Any
) -> Config:
    """A field that the builder does not take gets the value that the paper's ratios imply."""
    draw, fields = trial.draw, trial.candidate.fields
    # Code from beyond the paper may rightly need an even width, as rotary positions do.
    even = even or trial.candidate.unmatched or bool(trial.candidate.entry.tentative)
    least, step = draw.directed("least width", least_width), 1 + even
    heads = None
    if "heads" in (trial.candidate.component.fields or ()):
        heads = draw.size("heads", 3) if "heads" in fields else trial.candidate.entry.heads
    if heads and "d_k" not in fields:
        d_k = d_v = draw.size("d_k", 4, step * math.ceil(least / heads / step), step)
        d_model = heads * d_k
    else:
        d_model = draw.size("d_model", least + 6, least, step)
        d_k = draw.size("d_k", 4) if heads else 1
        d_v = draw.size("d_v", 4) if heads and "d_v" in fields else d_k
    has_hidden = any(name.endswith(("w_1", "w_g")) for name in trial.candidate.parameter_names)
    config = Config(
        d_model=d_model,
        heads=heads or 1,
        d_k=d_k,
        d_v=d_v,
        d_ff=draw.size("d_ff", 9, 2) if has_hidden and "d_ff" in fields else 4 * d_model,
        dropout=draw.directed("dropout", 0.0),
        max_length=SHORT_LIMIT if length <= SHORT_LIMIT else length + 3,
        **sizes,
    )
    config = trial.candidate.fitted(config)
    if length > config.max_length:
        raise Uninformative("it has a length limit")
    return config


def draw_weights(trial: Trial, config: Config, scale: float = 1) -> dict[str, Array]:
    """All random, gains and biases too, and of a size that keeps activations near `scale`."""
    if not trial.candidate.unmatched and (fault := trial.candidate.parameter_fault(config)):
        raise WrongParameters(fault)
    weights = {}
    for name, shape in trial.candidate.weight_map(config).shapes.items():
        x = trial.rng.standard_normal(shape)
        if trial.candidate.unmatched:
            weights[name] = x / math.sqrt(config.d_model) + 0.5 * (x.size <= config.d_model)
        elif name.endswith("table"):
            weights[name] = x / math.sqrt(shape[1])
        elif len(shape) == 2:
            weights[name] = x / math.sqrt(shape[0])
        else:
            weights[name] = scale * (name.endswith("gain") + 0.3 * x)
    return weights


def draw_scale(trial: Trial) -> float:
    return SCALES[trial.draw.directed("scale", "ordinary")]


def with_blank(trial: Trial, x: Array) -> Array:
    """If the regime asks, fills the first real position with what can be taken for padding."""
    if kind := trial.draw.directed("blank vector", None):
        x = x.copy()
        x[:, 0] = 0
        x[:, 0, :2] = (1, -1) if kind == "sums to zero" else 0
    return x


def draw_states(trial: Trial, least_width: int = 1, even: bool = False) -> Case:
    """For a component that takes one (batch, length, d_model) array."""
    batch, length = trial.draw.size("batch", 3), trial.draw.size("length", 5)
    config = draw_config(trial, length=length, least_width=least_width, even=even)
    scale = draw_scale(trial)
    x = scale * trial.normal(batch, length, config.d_model)
    return Case({"x": x}, {"x": STATES}, STATES, {}, config, draw_weights(trial, config, scale))
