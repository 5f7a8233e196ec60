"""The requirements that every component of arrays shares."""

from collections.abc import Callable, Sequence

import numpy as np

from transformer_conformance.checks import needs
from transformer_conformance.harness.candidate import TRAINING
from transformer_conformance.harness.component import Check
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import take
from transformer_conformance.records.exceptions import Uninformative, Violation, WrongParameters
from transformer_spec.variants import Choices

ANY: Regime = {}
STRIDED: Regime = {**DISTINCT, "strided": [True]}
WIDE: Regime = {"least width": [8]}
"""Below this width a norm's gradient is mostly cancellation, even in correct code."""


def _shape(trial: Trial) -> None:
    trial.run(trial.case())


def _dtype(trial: Trial) -> None:
    case = trial.case()
    native, instance = trial.call(case), trial.instance(case)
    instance.read(native, trial.shape(case))
    if (found := instance.library.dtype_name(native)) != trial.dtype.name:
        raise Violation(f"returns {found} when run in {trial.dtype.name}")


def _inputs_untouched(trial: Trial) -> None:
    case = trial.case()
    instance = trial.instance(case)
    for path in trial.paths():
        natives = instance.natives(case)
        instance.call(case, natives, path)
        for name, native in natives.items():
            if not np.array_equal(instance.library.numpy(native), case[name]):
                raise Violation(f"overwrites its argument {name} {path.name}")


def matches_reference(trial: Trial) -> None:
    case = trial.case()
    trial.require_reference(case, trial.run(case), "output differs from the reference")


def gradients_match(trial: Trial) -> None:
    case = trial.case()
    upstream = trial.upstream(case)
    _, got = trial.instance(case).gradients(case, upstream)
    budget = trial.oracle.gradient_budget(case, upstream, trial.dtype)
    trial.require_close(budget, got, "the gradient of {name} differs from the reference")
    if not budget.rejects({name: np.zeros(x.shape) for name, x in got.items()}):
        raise Uninformative(f"{trial.dtype.name} is too coarse to judge these gradients")


def _parameters_learn(trial: Trial) -> None:
    case = trial.case()
    upstream = trial.upstream(case)
    _, got = trial.instance(case).gradients(case, upstream)
    unreached = [name for name in case.weights if not got[name].any()]
    if trial.candidate.unmatched:
        # With no reference to ask, a gradient is missing where the parameter does move the output.
        before = trial.run(case)
        doubled = {
            name: trial.run(case.changed({name: 2 * case.weights[name]})) for name in unreached
        }
        if dead := [
            n for n, x in doubled.items() if np.abs(x - before).max() > 0.01 * before.std()
        ]:
            raise Violation(f"no gradient reaches {', '.join(dead[:4])}")
    elif unreached:
        # Some gradients are rightly zero: that of b_k always, and that of w_q with a single key.
        budget = trial.oracle.gradient_budget(case, upstream, trial.dtype)
        dead = [
            name for name in unreached if budget.worst({name: got[name]}).units > budget.allowed
        ]
        if dead:
            raise Violation(f"no gradient reaches {', '.join(dead[:4])}")


def _paths_agree(trial: Trial) -> None:
    case = trial.case()
    first, *others = trial.paths()
    usual, candidate = trial.run(case, first), trial.candidate
    if not trial.is_repeatable(first) and trial.is_random(case, first):
        raise Violation("two calls on the same input differ in evaluation mode")
    if candidate.has_modes and "dropout" in candidate.fields and TRAINING not in others:
        trial.require_repeatable()
        if trial.is_random(case, TRAINING):
            raise Violation(
                "output is random in training mode, with a dropout rate of 0",
                excuse="inner dropout may have a rate of its own; DRP-4 judges the paper's places",
            )
    if not others:
        raise Uninformative("it has one code path")
    for path in others:
        message = f"output {path.name} differs from the usual path's"
        trial.require_law(case, trial.run(case, path), usual, message)


def _batch_mates_change_nothing(trial: Trial) -> None:
    case = trial.case()
    sample = [int(trial.rng.integers(case.size("batch")))]
    together = take(trial.run(case), case.output_axes, "batch", sample)
    alone = case.take("batch", sample)
    message = "a sample's output changes with its batch mates"
    trial.require_law(alone, together, trial.run(alone), message)


def _equivariant(trial: Trial) -> None:
    case = trial.case()
    output = trial.run(case)
    present = {axis for axes in case.axes.values() for axis in axes}
    for axis in sorted(present & {"length", "queries", "keys", "source"}):
        order = np.roll(trial.rng.permutation(case.size(axis)), 1)
        case, output = case.take(axis, order), take(output, case.output_axes, axis, order)
    message = "reordering the positions does more than reorder the output; it is off"
    trial.require_law(case, trial.run(case), output, message)


def _parameters(trial: Trial) -> None:
    if trial.candidate.flaw:
        raise Violation(trial.candidate.flaw)
    try:
        config = trial.case().config
    except WrongParameters as error:
        raise Violation(error.fault) from None
    for name, values in trial.candidate.weight_map(config).initial().items():
        if not np.isfinite(values).all():
            raise Violation(f"a new module's {name} is not finite")


def _as_declared(trial: Trial) -> None:
    for name in sorted(trial.expected.keys() & trial.choices.keys()):
        if trial.choices[name] != trial.expected[name]:
            raise Violation(
                f"has {name}={trial.choices[name]}, not {trial.expected[name]} as declared"
            )


def declared(*variants: str) -> Callable[[Trial], Choices]:
    """For variants that are not searched for, and so are taken at the user's word."""
    return lambda trial: {name: trial.expected[name] for name in variants if name in trial.expected}


def formula(requirement: str, *regimes: Regime, effort: float = 1) -> Check:
    """The first two regimes also serve to diagnose a failure."""
    every = (ANY, *regimes)
    return Check(
        requirement,
        matches_reference,
        every,
        dtypes="every",
        is_formula=True,
        telling=regimes[:2],
        effort=effort,
    )


def gradients(*regimes: Regime, effort: float = 0.5) -> Check:
    wanted = [needs.gradients]
    return Check(
        "GEN-4", gradients_match, regimes, wanted, dtypes="every", after_formula=True, effort=effort
    )


def paths(*regimes: Regime, effort: float = 1) -> Check:
    return Check(
        "GEN-5", _paths_agree, (ANY, *regimes), dtypes="every", weight_free=True, effort=effort
    )


_BOTH: Sequence[Regime] = (ANY, DISTINCT)
_BATCHES: Sequence[Regime] = ({"batch": [2, 3]}, {**DISTINCT, "padding": ["right"]})
_UNORDERED: Sequence[Regime] = [{**regime, "pattern": ["full", "random"]} for regime in _BOTH]

SHAPE = Check("GEN-1", _shape, _BOTH, weight_free=True)
DTYPE = Check("GEN-2", _dtype, dtypes="claimed", effort=0.25)
UNTOUCHED = Check("GEN-3", _inputs_untouched, _BOTH, weight_free=True, effort=0.5)
BATCH = Check("GEN-6", _batch_mates_change_nothing, _BATCHES, weight_free=True)
PARAMETERS = Check("GEN-7", _parameters, _BOTH, weight_free=True, effort=0.5)
LEARNS = Check(
    "GEN-8",
    _parameters_learn,
    [{**DISTINCT, **WIDE, "padding": [where]} for where in ("none", "right")],
    [needs.gradients],
    after_formula=True,
    weight_free=True,
    effort=0.25,
)
EQUIVARIANT = Check("GEN-9", _equivariant, _UNORDERED, [needs.no_built_in_causality])
DECLARED = Check("GEN-10", _as_declared, effort=0, only_if_declared=True)

CALLS = (SHAPE, DTYPE, UNTOUCHED, BATCH)
"""What holds of any function of a batch."""
