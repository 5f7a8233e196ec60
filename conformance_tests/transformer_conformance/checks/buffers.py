"""What kernels get wrong: the ends of arrays, strides, unwritten output, races and tiles."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from transformer_conformance.checks import general
from transformer_conformance.harness.component import Check
from transformer_conformance.harness.draw import Regime
from transformer_conformance.harness.masks import always_causal
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.harness.trial import Trial
from transformer_conformance.oracle.evaluation import OUTPUT, Oracle
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Raised, Uninformative, Violation

if TYPE_CHECKING:
    from transformer_conformance.libraries.kernel_library import KernelLibrary

_LAST_INT16, _VERY_LONG = 2**15 - 1, 5 * 2**13
_SIZES = ("length", "queries", "keys")


def _library(trial: Trial) -> KernelLibrary:
    return cast("KernelLibrary", trial.candidate.library)


def _at_any_size(trial: Trial) -> None:
    """Lifts the sizes to which binding held the kernel. Those of `--shape` stay."""
    candidate = trial.candidate = copy.copy(trial.candidate)
    found = candidate.entry.held
    lifted = [n for n in (*_SIZES, "d_k", "d_v") if candidate.held.get(n) is found.get(n)]
    candidate.held = {n: sizes for n, sizes in candidate.held.items() if n not in lifted}
    if (widths := _library(trial).widths) and "d_k" in lifted:
        usual = trial.draw.directed("widths", "usual") == "usual"
        width = found.get("d_k", [16])[0] if usual else trial.draw.pick("d_k", widths)
        candidate.held = {"d_k": [width], "d_v": [width], **candidate.held}
    trial.draw.confine(candidate.held, False)


def _has_gradients(trial: Trial) -> bool:
    """Whether this case is one of the backward pass."""
    wanted = trial.draw.directed("pass", "forward") == "backward"
    if wanted and not trial.candidate.library.differentiable:
        raise Uninformative("it has no backward pass")
    return wanted


def _results(trial: Trial) -> tuple[Case, Callable[[], dict[str, Array]]]:
    """A case, and a function that computes its output or its gradients afresh."""
    backward, case = _has_gradients(trial), trial.case()
    if not backward:
        return case, lambda: {"the output": trial.run(case)}
    upstream = trial.upstream(case)

    def gradients() -> dict[str, Array]:
        _, found = trial.instance(case).gradients(case, upstream)
        return {f"the gradient of {name}": x for name, x in found.items()}

    return case, gradients


def _stays_inside(trial: Trial) -> None:
    """The library raises at the first access outside the arrays of a launch."""
    _at_any_size(trial)
    with _library(trial).interpreted():
        _results(trial)[1]()


def _writes_everything(trial: Trial) -> None:
    _at_any_size(trial)
    _, compute = _results(trial)
    poisoned = compute()
    with _library(trial).watching(fill=0.0):
        clean = compute()
    for name in clean:
        if (unwritten := np.isnan(poisoned[name]) & ~np.isnan(clean[name])).any():
            raise Violation(
                f"{name} depends on memory that was never written",
                f"at {np.argwhere(unwritten)[0].tolist()}, and {unwritten.sum()} elements in all",
                fault="output-unwritten",
            )


def _inside_a_larger(axis: int) -> Callable[[Any], Any]:
    def laid_out(x: Any) -> Any:
        shape = list(x.shape)
        shape[axis] *= 2
        return x.new_full(shape, 3.0).narrow(axis, 0, x.shape[axis]).copy_(x)

    return laid_out


_LAYOUTS: dict[str, Callable[[Any], Any]] = {
    "transposed": lambda x: x.transpose(-3, -2).contiguous().transpose(-3, -2),
    "a slice of wider rows": _inside_a_larger(-1),
    "a slice of more rows": _inside_a_larger(-2),
}


def _follows_strides(trial: Trial) -> None:
    """One array at a time, since code often takes the strides of one for those of all."""
    backward, case = _has_gradients(trial), trial.case()
    layout = trial.draw.directed("layout", "transposed")
    instance, library = trial.instance(case), trial.candidate.library
    upstream = trial.upstream(case)
    if backward:
        budget = trial.oracle.gradient_budget(case, upstream, trial.dtype)
    else:
        budget = trial.budget(case)

    def compute(odd: str) -> dict[str, Array]:
        natives = {**instance.natives(case), "upstream": library.array(upstream, trial.dtype)}
        natives |= {odd: _LAYOUTS[layout](natives[odd])} if odd else {}
        given = natives.pop("upstream")
        if not backward:
            return {
                OUTPUT: case.judged(instance.read(instance.call(case, natives), upstream.shape))
            }
        inputs = {name: natives[name] for name in case.arguments}
        _, pullback = library.differentiate(
            None, inputs, lambda x: instance.call(case, natives | {**x})
        )
        with target_code():
            found, _ = pullback(given)
        return {name: library.numpy(x) for name, x in found.items() if x is not None}

    usual, compared = compute(""), False
    if not usual or not all(np.isfinite(x).all() for x in usual.values()):
        raise Uninformative("the result is not finite")
    for odd in [*case.arguments, *["upstream"] * backward]:
        message = f"{'a gradient' if backward else 'the output'} changes when {odd} is {layout}"
        try:
            trial.require_close(budget, compute(odd), message, usual)
        except (Raised, Uninformative):  # An error is no silent wrong answer.
            continue
        except Violation as violation:
            trial.require_repeatable()
            violation.fault = "strides-ignored"
            raise
        compared = True
    if not compared:
        raise Uninformative("it refuses arrays that are not contiguous")


def _has_no_race(trial: Trial) -> None:
    _at_any_size(trial)
    _, compute = _results(trial)
    with _library(trial).interpreted(), _library(trial).watching(finds_races=True) as launches:
        compute()
    if launches.race:
        message = "two programs of one launch store different values in one place"
        raise Violation(message, launches.race, fault="programs-race")


def _calls_are_independent(trial: Trial) -> None:
    case = trial.case()
    instance, shape = trial.instance(case), trial.shape(case)
    kept = trial.call(case)
    first = instance.read(kept, shape)
    trial.call(case.changed({name: trial.normal(*x.shape) for name, x in case.arguments.items()}))
    if not np.array_equal(instance.read(kept, shape), first, equal_nan=True):
        raise Violation("a later call overwrites an earlier output", fault="state-kept")
    try:
        message = "the same input gives another output after a call on other values; it is off"
        trial.require_same(case, trial.run(case), case.judged(first), message)
    except Violation as violation:
        violation.fault = violation.fault or "state-kept"
        raise


def _is_repeatable(trial: Trial) -> None:
    (_calls_are_independent if trial.draw.directed("calls", 1) > 1 else _has_no_race)(trial)


def _holds_across_tiles(trial: Trial) -> None:
    _at_any_size(trial)
    (general.gradients_match if _has_gradients(trial) else general.matches_reference)(trial)


def _holds_when_very_long(trial: Trial) -> None:
    _at_any_size(trial)
    candidate, library, draw = trial.candidate, _library(trial), trial.draw
    is_self, causal = draw.directed("attends to", "") == "itself", always_causal(trial.choices)
    keys, width = _VERY_LONG + draw.directed("extra keys", 0), candidate.held.get("d_k", [16])[0]
    if is_self:
        _require_one_launch(trial)
    elif causal or "use" in candidate.held:
        raise Uninformative("it takes as many queries as keys, and cannot be run in part")
    queries = keys if is_self else candidate.entry.held.get("queries", [3])[0]
    # The values rise along the keys, so that an average shows which keys are in it.
    rise = 8 * (np.arange(keys)[:, None] / keys) ** 4
    arrays = {
        "query": trial.normal(1, 1, queries, width),
        "key": trial.normal(1, 1, keys, width),
        "value": trial.dtype.round(rise + trial.normal(1, 1, keys, width)),
    }
    axes = {n: ("batch", "heads", "queries" if n == "query" else "keys", "d_k") for n in arrays}
    flags = {"causal": True} if is_self and candidate.takes("causal") else {}
    case = Case(arrays, axes, axes["query"], flags)
    with library.watching(fill=0.0, is_sampled=is_self):
        got = trial.run(case)
    rows = np.flatnonzero(got[0, 0].all(-1)) if is_self else np.arange(queries)
    if not rows.size or (is_self and rows[-1] <= _LAST_INT16):
        raise Uninformative("the programs that were sampled wrote no late row")
    precision = {n: x for n, x in trial.choices.items() if n == "matmul_precision"}
    oracle = Oracle(candidate.component.formula, precision)
    for row in np.unique(rows[np.linspace(0, rows.size - 1, 4).astype(int)]):
        seen = np.arange(row + 1 if causal or flags else keys)
        alone = replace(case, keywords={}).take("queries", [row]).take("keys", seen)
        message = f"with {keys:,} keys, the output of query {row:,} differs from the reference"
        budget = oracle.output_budget(alone, trial.dtype)
        trial.require_close(budget, {OUTPUT: got[:, :, [row]]}, message)


def _require_one_launch(trial: Trial) -> None:
    """Then each program's rows are final, and the other programs need not run."""
    library = _library(trial)
    with library.interpreted(), library.watching() as launches:
        trial.run(trial.case())
    if launches.count != 1 or launches.has_atomics or trial.candidate.takes("mask", "float_mask"):
        raise Uninformative("it cannot be run in part")


_PASSES: list[Regime] = [{"pass": ["forward"]}, {"pass": ["backward"]}]
_ONE: Regime = {"batch": [1], "heads": [1], "padding": ["none"]}
_SMALL: Regime = {"batch": [2], "heads": [2], "length": [5, 1], "queries": [3], "keys": [5, 7]}
_RAGGED: Regime = {**_ONE, "heads": [2], "length": [131, 65], "queries": [67], "keys": [131]}
_WHOLE: Regime = {**_ONE, "length": [256], "queries": [128], "keys": [256]}
_WIDTHS: Regime = {**_ONE, "widths": ["all"], "length": [19, 128], "queries": [19], "keys": [35]}
_USES: list[Regime] = [
    {"use": [use], "pattern": [pattern]}
    for use in ("self", "cross")
    for pattern in ("full", "causal")
]
_APART: Regime = {**_SMALL, "length": [5], "keys": [5], "d_k": [8], "d_v": [8], "padding": ["none"]}


def _each(*lists: list[Regime]) -> list[Regime]:
    return [
        {label: options for regime in regimes for label, options in regime.items()}
        for regimes in itertools.product(*lists)
    ]


def _law(
    requirement: str, test: Callable[[Trial], None], regimes: list[Regime], **more: Any
) -> Check:
    usual: dict[str, Any] = {"effort": 0.15, "weight_free": "after_formula" not in more}
    return Check(requirement, test, regimes, only_for_kernels=True, **usual | more)


_STRIDES = _each(_PASSES, [{**_APART, "layout": [name]} for name in _LAYOUTS])
_ENDS = _each(_PASSES, [_SMALL, _RAGGED, _WHOLE, _WIDTHS])

_LAWS = [
    _law("KER-9", _stays_inside, _ENDS, effort=0.3),
    _law("KER-10", _writes_everything, _each(_PASSES, [_SMALL, _RAGGED, _WHOLE])),
    _law("KER-11", _follows_strides, _STRIDES),
    _law("KER-12", _is_repeatable, [{**_SMALL, "calls": [2]}, *_each(_PASSES, [_RAGGED, _WHOLE])]),
]

OF_SOFTMAX = [replace(law, regimes=_each([*law.regimes], [{"queries": [3]}])) for law in _LAWS]

OF_ATTENTION = [
    *_LAWS,
    _law(
        "KER-13",
        _holds_across_tiles,
        _each(_PASSES, [*_each([_RAGGED, _WHOLE], _USES), _WIDTHS]),
        after_formula=True,
        after=("KER-10",),
    ),
    _law(
        "KER-14",
        _holds_when_very_long,
        _each(
            [{"attends to": ["more"]}, {"attends to": ["itself"]}],
            [
                {**_ONE, "length": [128], "keys": [128], "queries": [128], "extra keys": [n]}
                for n in (0, 1)
            ],
        ),
        after_formula=True,
        only_if_thorough=True,
        effort=0,
    ),
]
