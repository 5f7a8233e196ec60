"""Rotary positions in all their forms, and T5's relative bias."""

from collections.abc import Callable

import numpy as np

from transformer_conformance.checks import general
from transformer_conformance.checks.general import STRIDED
from transformer_conformance.harness.candidate import Candidate
from transformer_conformance.harness.component import Check, Component, Search
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.strategies import draw_weights
from transformer_conformance.harness.trial import Trial
from transformer_conformance.oracle.budget import OUTPUT_UNITS
from transformer_conformance.oracle.frequencies import name_frequencies
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import DTYPES, FLOAT32, Array
from transformer_conformance.records.exceptions import Raised, Uninformative, Violation
from transformer_reference.modern_variants import FREQUENCY_VARIANTS
from transformer_spec import Config
from transformer_spec.variants import Choices

ROTARY_VARIANTS = ("rotary_pairs", "rotary_direction", "rotary_gain", *FREQUENCY_VARIANTS)
TURNED: Regime = {**DISTINCT, "d_k": [8], "length": [12], "offset": [0]}

_HEADS = ("batch", "heads", "length", "d_k")
_WIDE_HEAD = 64
"""It has enough pairs to tell the scalings apart, and any usual share of it is even."""
_EXACT_IN_BFLOAT16 = 256


def _wide_head(trial: Trial) -> int:
    return trial.candidate.held.get("d_k", [_WIDE_HEAD])[-1]


def _rotary_case(trial: Trial, x: Array, offset: int = 0) -> Case:
    keywords = {"offset": offset} if trial.candidate.takes("offset") else {}
    return Case({"x": x}, {"x": _HEADS}, _HEADS, keywords)


def _draw_rotary(trial: Trial) -> Case:
    draw, choices = trial.draw, trial.choices
    shape = [draw.size(axis, 4) for axis in _HEADS[:3]]
    is_plain = choices.get("rotary_fraction", 1) == 1 and "rotary_factor" not in trial.expected
    is_plain = is_plain and choices.get("rotary_scaling", "none") == "none"
    d_k = draw.size("d_k", 8, 2, 2) if is_plain else _wide_head(trial)
    offset = draw.pick("offset", [0, 1, 7, 300]) if trial.candidate.takes("offset") else 0
    return _rotary_case(trial, trial.normal(*shape, d_k), offset)


def _measure_rotation(make_trial: Callable[[Regime], Trial]) -> Choices:
    """One feature at a time is turned to position 1, which shows its partner and its angle."""
    trial = make_trial({})
    d_k = _wide_head(trial)
    if trial.dtype.roundoff > FLOAT32.roundoff:
        return {}
    one_hot = np.repeat(np.eye(d_k)[:, None, None], 2, axis=2)
    turn = trial.run(_rotary_case(trial, one_hot))[:, 0, 1]
    first, second = np.nonzero(np.triu(turn, 1))
    pairs = len(first)
    layouts = {"neighbours": np.ones(pairs), "halves": np.full(pairs, pairs)}
    layout = next((name for name, gap in layouts.items() if np.all(second - first == gap)), None)
    if not pairs or not layout:
        return {}
    sines, cosines = turn[first, second], turn[first, first]
    if np.ptp(np.hypot(sines, cosines)) > 1e-3 or not np.allclose(turn[second, first], -sines):
        return {"rotary_pairs": layout}  # It is no rotation, and has no frequencies to name.
    named = name_frequencies(np.abs(np.arctan2(sines, cosines)), d_k, trial.expected)
    gain = float(np.hypot(sines, cosines).mean())
    gains = [float(trial.expected.get("rotary_gain", 1)), 1.0]
    gains += [float(f"{gain:.{digits}g}") for digits in range(1, 10)]
    form: Choices = {
        "rotary_pairs": layout,
        "rotary_direction": "forward" if sines[0] > 0 else "backward",
        "rotary_gain": next((g for g in gains if abs(g / gain - 1) < 2 * FLOAT32.roundoff), 1.0),
    }
    return {**form, **(named or {"rotary_fraction": 2 * pairs / d_k})}


def _distance_alone_counts(trial: Trial) -> None:
    case = trial.case()
    length = case.size("length")
    same = [np.repeat(x[:, :, :1], length, 2) for x in (case["x"], trial.normal(*case["x"].shape))]
    query, key = (trial.run(case.changed({"x": x})) for x in same)
    scores = query @ key.mT
    size = np.linalg.norm(query, axis=-1).max() * np.linalg.norm(key, axis=-1).max()
    last = length + case.keywords.get("offset", 0)
    allowed = OUTPUT_UNITS * size * (trial.dtype.roundoff + last * FLOAT32.roundoff)
    gaps = np.abs(scores[..., 1:, 1:] - scores[..., :-1, :-1])
    if not gaps.max() <= allowed:
        raise Violation(
            "a score changes when its query and its key both move one position on",
            f"by up to {gaps.max():.3g}",
        )


def _positions_survive_a_cast(trial: Trial) -> None:
    narrow = Trial(trial.candidate, trial.oracle, DTYPES["bfloat16"], trial.draw, trial.expected)
    x = np.zeros((1, 1, 2 * _EXACT_IN_BFLOAT16, _wide_head(trial)))
    x[..., 0] = 1
    try:
        turned = narrow.run(_rotary_case(trial, x))[0, 0]
    except Raised:
        raise Uninformative("it does not run in bfloat16 at this length") from None
    alike = np.flatnonzero((turned[1:] == turned[:-1]).all(-1))
    if len(alike) and alike[0] < _EXACT_IN_BFLOAT16 // 4:
        raise Uninformative("its first pair turns too slowly to tell")
    if len(alike):
        raise Violation(
            f"in bfloat16, positions {alike[0]} and {alike[0] + 1} are turned by the same angle",
            f"so are {len(alike)} of the first {len(turned)} positions and the next",
            fault="rotary-positions-rounded",
        )


def _has_bfloat16(candidate: Candidate, choices: Choices) -> str | None:
    return None if "bfloat16" in candidate.library.dtypes else "its library has no bfloat16"


def _draw_bias(trial: Trial) -> Case:
    config = Config(heads=trial.draw.size("heads", 3))
    keys = trial.draw.size("keys", 40)
    queries = trial.draw.pick("queries", list(dict.fromkeys([keys, 1, min(keys, 3)])))
    weights = draw_weights(trial, config)
    return Case({"queries": queries, "keys": keys}, config=config, weights=weights)


_SQUARE: Regime = {"heads": [2], "keys": [40], "queries": [40]}
_FAR: Regime = {"heads": [2], "keys": [1100], "queries": [3]}

COMPONENTS = [
    Component(
        name="rotary",
        draw=_draw_rotary,
        formula=lambda ref, case, choices: ref.rotary(case["x"], **case.keywords),
        evident=general.declared(*ROTARY_VARIANTS),
        searches=[Search(["rotary_pairs", "rotary_base"], [TURNED, {**TURNED, "length": [40]}])],
        observe=_measure_rotation,
        checks=[
            *general.CALLS,
            general.formula(
                "ROT-1", TURNED, {**TURNED, "offset": [7]}, {"length": [257, 1025]}, STRIDED
            ),
            Check("ROT-2", _distance_alone_counts, [TURNED], weight_free=True, effort=0.25),
            Check("ROT-3", _positions_survive_a_cast, needs=[_has_bfloat16], effort=0),
            general.gradients(DISTINCT),
            general.DECLARED,
        ],
    ),
    Component(
        name="relative_bias",
        draw=_draw_bias,
        formula=lambda ref, case, choices: ref.relative_bias(
            case.weights["table"], ref.distances(case["queries"], case["keys"])
        ),
        fields=("heads",),
        fit=lambda candidate, config: config,
        searches=[Search(["bias_buckets", "bias_reach"], [_SQUARE, _FAR])],
        checks=[
            general.PARAMETERS,
            general.SHAPE,
            general.formula("REL-1", _SQUARE, _FAR, effort=0.5),
            general.gradients({"keys": [12]}, effort=0.25),
            general.DECLARED,
        ],
    ),
]
