"""The laws of masks and causality, for every component that attends."""

import numpy as np

from transformer_conformance.checks import needs
from transformer_conformance.checks.general import matches_reference
from transformer_conformance.harness.component import Check
from transformer_conformance.harness.draw import DISTINCT, Regime
from transformer_conformance.harness.trial import Trial
from transformer_conformance.oracle.budget import OUTPUT_UNITS
from transformer_conformance.oracle.evaluation import OUTPUT
from transformer_conformance.records.cases import Case, spread, take
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Uninformative, Violation
from transformer_spec import END

UNMASKED: Regime = {**DISTINCT, "pattern": ["full"], "padding": ["none"]}
MASKED: Regime = {**DISTINCT, "padding": ["right", "left", "inner"]}
SEVERAL: Regime = {
    "length": [2, 3, 4, 5],
    "queries": [2, 3],
    "keys": [3, 4, 5],
    "source": [2, 3, 4],
}
FUTURE: Regime = {**SEVERAL, "pattern": ["causal"], "padding": ["none"]}
PADDED: Regime = {**SEVERAL, "padding": ["right", "left", "inner"]}
BIASED: Regime = {**DISTINCT, "finite float mask": [True]}
BY_MASK: Regime = {"form": ["mask"]}
BY_FLAGS: Regime = {"form": ["flags"]}
_FUTURES = [{**FUTURE, **BY_MASK}, {**FUTURE, **BY_FLAGS}]
_RIGHT: Regime = {**SEVERAL, "batch": [1], "pattern": ["full"], "padding": ["right"]}
_EMPTY: Regime = {"empty row": [True]}


def _sight(trial: Trial, case: Case) -> dict[str, Array]:
    assert trial.candidate.component.sight
    return dict(trial.candidate.component.sight(trial, case))


def _query_axis(case: Case) -> str:
    return "length" if "length" in case.output_axes else "queries"


def _hide(trial: Trial, case: Case, axis: str, visible: Array) -> tuple[Array, Array]:
    """Some keys of each sample, and, shaped like the output, the queries that see none of them."""
    samples = np.arange(len(visible))
    query = np.argmax(~visible.all(-1) + trial.rng.random(visible.shape[:2]), axis=1)
    hidden = ~visible[samples, query]
    if axis == "length":
        hidden[samples, query] = False
    blind = ~(visible & hidden[:, None, :]).any(-1)
    if axis == "length":
        blind &= ~hidden
    return hidden, spread(blind, _query_axis(case), case.output_axes)


def _redraw(trial: Trial, case: Case, axis: str, hidden: Array) -> Case:
    changes = {}
    for name in case.arguments:
        if axis in (axes := case.axes[name]):
            old = case[name]
            if old.dtype.kind == "f":
                new = np.sqrt(np.mean(old**2)) * (1 + 2 * trial.normal(*old.shape))
            else:
                new = END + 1 + (old - END) % (case.config.vocab_size - END - 1)
            changes[name] = np.where(spread(hidden, axis, axes), trial.dtype.round(new), old)
    return case.changed(changes)


def _with_hidden_redrawn(trial: Trial, case: Case, axes: slice) -> list[tuple[Case, Array]]:
    """The case with hidden contents changed, and the outputs that must not notice."""
    found = []
    for axis, visible in list(_sight(trial, case).items())[axes]:
        hidden, blind = _hide(trial, case, axis, visible)
        if hidden.any():
            found.append((_redraw(trial, case, axis, hidden), blind))
    if not found:
        raise Uninformative("nothing was hidden")
    return found


def _require_unseen(trial: Trial, what: str, axes: slice) -> None:
    case = trial.case()
    alterations = _with_hidden_redrawn(trial, case, axes)
    for path in trial.paths():
        before = trial.run(case, path)
        for altered, blind in alterations:
            after = np.where(blind, trial.run(altered, path), before)
            trial.require_law(case, after, before, f"{what} changes the output {path.name}")


def later_positions_change_nothing(trial: Trial) -> None:
    # The first axis of keys is the one that the queries share, which has a past and a future.
    _require_unseen(trial, "a later position", slice(1))


CAUSAL = Check(
    "MSK-4", later_positions_change_nothing, _FUTURES, [needs.causality], weight_free=True
)


def _masked_positions_change_nothing(trial: Trial) -> None:
    _require_unseen(trial, "a masked position", slice(None))


CONTENTS = Check(
    "MSK-2",
    _masked_positions_change_nothing,
    [PADDED, {**DISTINCT, "pattern": ["random"], **BY_MASK}],
    [needs.MASKS],
    weight_free=True,
)


def _mask_holds_against_any_score(trial: Trial) -> None:
    case = trial.case()
    size = trial.dtype.largest**0.4
    case = trial.rounded(case.changed({name: size * case[name] for name in case.arguments}))
    before = trial.run(case)
    for altered, blind in _with_hidden_redrawn(trial, case, slice(None)):
        after = np.where(blind, trial.run(altered), before)
        if not np.isfinite([before, after]).all():
            raise Uninformative("such large scores overflow")
        # Rounding decides the winner among such scores, so the reference gives no useful budget.
        if not is_negligible(trial, after - before, before):
            trial.require_repeatable()
            raise Violation(
                "a masked key is attended to when the allowed scores are very negative",
                f"scores of about ±{size**2:.0e}",
            )


INFINITE_FILL = Check(
    "MSK-8",
    _mask_holds_against_any_score,
    [{**_RIGHT, "batch": [3], "length": [2, 3], "queries": [3], "keys": [2]}],
    [needs.MASKS],
    effort=2,
)


def is_negligible(trial: Trial, part: Array, whole: Array) -> bool:
    limit = OUTPUT_UNITS * trial.dtype.roundoff * np.abs(whole).max()
    return bool(np.abs(part).max() <= limit)


def require_no_gradient(trial: Trial, name: str, gradient: Array, future: Array) -> None:
    if not np.isfinite(gradient).all():
        raise Uninformative("the gradient is not finite")
    leak = np.where(future, gradient, 0.0)
    if not is_negligible(trial, leak, gradient):
        raise Violation(
            f"gradient flows back to a later position of {name}",
            f"{np.abs(leak).max():.3g} there, and at most {np.abs(gradient).max():.3g} anywhere",
        )


def _later_positions_get_no_gradient(trial: Trial) -> None:
    case = trial.case()
    axis, visible = next(iter(_sight(trial, case).items()))
    hidden, blind = _hide(trial, case, axis, visible)
    if not hidden.any():
        raise Uninformative("nothing was hidden")
    _, gradients = trial.instance(case).gradients(case, trial.upstream(case) * blind)
    for name in case.arguments:
        if axis in (axes := case.axes[name]):
            require_no_gradient(trial, name, gradients[name], spread(hidden, axis, axes))


CAUSAL_GRADIENT = Check(
    "MSK-5",
    _later_positions_get_no_gradient,
    _FUTURES,
    [needs.causality, needs.gradients],
    weight_free=True,
)


def _right_padding_changes_nothing(trial: Trial) -> None:
    case = short = trial.case()
    output = trial.run(case)
    for axis, visible in _sight(trial, case).items():
        keys = visible.shape[-1]
        own = axis == "length"
        ends = [n for n in range(1, keys) if not visible[:, : n if own else None, n:].any()]
        if ends:
            kept = np.arange(ends[trial.rng.integers(len(ends))])
            short, output = short.take(axis, kept), take(output, case.output_axes, axis, kept)
    if short is case:
        raise Uninformative("there was no padding")
    trial.require_law(short, output, trial.run(short), "padding on the right changes the output")


PADDING = Check(
    "MSK-3", _right_padding_changes_nothing, [_RIGHT], [needs.MASKS], weight_free=True, effort=2
)


def _empty_rows_attend_to_nothing(trial: Trial) -> None:
    if trial.oracle.reference.softmax(np.zeros((1, 2)), np.zeros((1, 2), bool)).any():
        raise Uninformative("a fault that was found first gets such rows wrong too")
    case = trial.case()
    budget = trial.budget(case)
    for path in trial.paths():
        message = f"a query with no allowed key gets a wrong output {path.name}"
        trial.require_close(budget, {OUTPUT: trial.run(case, path)}, message)
    if trial.candidate.library.differentiable:
        _, gradients = trial.instance(case).gradients(case, trial.upstream(case))
        for name, gradient in gradients.items():
            if not np.isfinite(gradient).all():
                raise Violation(f"a query with no allowed key makes the gradient of {name} NaN")


EMPTY_ROWS = Check(
    "MSK-7",
    _empty_rows_attend_to_nothing,
    [{**_EMPTY, **BY_MASK}, {**_EMPTY, **DISTINCT}],
    [needs.MASKS],
    after_formula=True,
)


FLOAT_MASK = Check(
    "MSK-6", matches_reference, [BIASED], [needs.takes("float_mask")], after_formula=True
)

LAWS = (CONTENTS, PADDING, CAUSAL, CAUSAL_GRADIENT, FLOAT_MASK, EMPTY_ROWS, INFINITE_FILL)
