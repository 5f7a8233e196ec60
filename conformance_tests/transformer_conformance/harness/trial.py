"""One run of one check: the draws, the implementation, the oracle and the comparisons."""

from dataclasses import replace
from typing import Any

import numpy as np

from transformer_conformance.harness.candidate import (
    EVALUATION,
    NO_GRADIENTS,
    OTHER_BACKEND,
    TRAINING,
    WEIGHTS,
    Candidate,
    Instance,
    Path,
)
from transformer_conformance.harness.draw import DISTINCT, Draw, fixed
from transformer_conformance.oracle.budget import OUTPUT_UNITS, Arrays, Budget
from transformer_conformance.oracle.evaluation import OUTPUT, Oracle
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array, DType
from transformer_conformance.records.exceptions import Raised, Uninformative, Violation
from transformer_spec.variants import Choices

_LARGE = {**DISTINCT, "batch": [16], "least width": [8], "padding": ["none"]}

_SHORT = 64
"""A module that is not told `max_length` may have a limit of its own, above this length."""


class Trial:
    forgives_crashes = False

    def __init__(
        self, candidate: Candidate, oracle: Oracle, dtype: DType, draw: Draw, expected: Choices
    ) -> None:
        self.candidate, self.oracle, self.dtype, self.draw = candidate, oracle, dtype, draw
        self.rng, self.choices, self.expected = draw.rng, oracle.choices, expected
        draw.confine(candidate.held, candidate.thrifty)
        self.last: Case | None = None
        """The case that it drew last."""
        self.worst = 0.0
        """The largest share of its budget that any comparison used."""
        self._instance: tuple[Case, Instance] | None = None

    def case(self) -> Case:
        case = self.candidate.component.draw(self)
        self.last = self.rounded(replace(case, strided=self.draw.directed("strided", False)))
        return self.last

    def rounded(self, case: Case) -> Case:
        """The implementation and the reference get the very same values."""
        arrays = {**case.arrays(), **case.weights}
        return case.changed({name: self.dtype.round(x) for name, x in arrays.items()})

    def normal(self, *shape: int) -> Array:
        return self.dtype.round(self.rng.standard_normal(shape))

    def shape(self, case: Case) -> tuple[int, ...]:
        """The shape of the right output."""
        if not case.output_axes:
            return self.oracle.output(case).shape
        given = {axis for axes in case.axes.values() for axis in axes}
        others = {**vars(case.config), **case.widths}
        return tuple(
            case.size(axis) if axis in given else others[axis] for axis in case.output_axes
        )

    def upstream(self, case: Case) -> Array:
        return case.judged(self.normal(*self.shape(case)))

    def instance(self, case: Case) -> Instance:
        """The module for this case. It is reused while the size and parameters stay the same."""
        if self._instance:
            last, instance = self._instance
            if last.config == case.config and all(
                last.weights[name] is x for name, x in case.weights.items()
            ):
                return instance
        self._instance = case, Instance(self.candidate, case, self.dtype)
        return self._instance[1]

    def call(self, case: Case, path: Path = EVALUATION) -> Any:
        for name, axes in case.axes.items():
            for axis, size in zip(axes, case[name].shape, strict=True):
                if size not in self.candidate.held.get(axis, [size]):
                    raise Uninformative(
                        f"it needs another {axis} than the code takes, or --shape allows"
                    )
        instance = self.instance(case)
        try:
            return instance.call(case, instance.natives(case), path)
        except Raised:
            limited = self.candidate.component.fields and "max_length" not in self.candidate.fields
            if limited and max(max(x.shape[:-1] or [0]) for x in case.arrays().values()) > _SHORT:
                raise Uninformative("it has a length limit; take max_length to lift it") from None
            raise

    def run(self, case: Case, path: Path = EVALUATION) -> Array:
        native = self.call(case, path)
        return case.judged(self.instance(case).read(native, self.shape(case)))

    def is_random(self, case: Case, path: Path) -> bool:
        return not np.array_equal(self.run(case, path), self.run(case, path), equal_nan=True)

    def is_repeatable(self, path: Path) -> bool:
        """Whether two calls agree, at a dropout rate of 0, on a case too large for chance."""
        known = self.candidate.repeatable
        if path not in known:
            large = Trial(self.candidate, self.oracle, self.dtype, fixed(_LARGE), self.expected)
            try:
                known[path] = not large.is_random(large.case(), path)
            except Violation:
                known[path] = True  # A crash is for the check itself to meet.
        return known[path]

    def paths(self) -> list[Path]:
        """Every path that it has, except training if stray dropout makes that random."""
        candidate, paths = self.candidate, [EVALUATION]
        if candidate.has_modes and self.is_repeatable(TRAINING):
            paths.append(TRAINING)
        if candidate.library.differentiable:
            paths.append(NO_GRADIENTS)
        if candidate.takes("need_weights"):
            paths.append(WEIGHTS)
        if candidate.takes("other_backend"):
            paths.append(OTHER_BACKEND)
        return paths

    def budget(self, case: Case) -> Budget:
        return self.oracle.output_budget(case, self.dtype)

    def require_close(
        self, budget: Budget, got: Arrays, message: str, expected: Arrays | None = None
    ) -> None:
        """`message` may hold {name}, for the array that is furthest off."""
        worst = budget.worst(got, expected)
        excuse = ""
        if budget.arithmetic.overflows:
            excuse = f"intermediate values come near the limit of {self.dtype.name}"
        else:
            self.worst = max(self.worst, worst.units / budget.allowed)
        if worst.units <= budget.allowed:
            return
        times = worst.units / budget.allowed
        amount = f" by {_rough(times)} times the {self.dtype.name} budget"
        if not np.isfinite(worst.got):
            amount = f": it holds {'NaN' if np.isnan(worst.got) else 'an infinity'}"
        elif times > 1e12:
            amount = ", where no rounding could explain it"
        raise Violation(
            f"{message.replace('{name}', worst.name)}{amount}",
            str(worst),
            excuse=excuse,
            errors=worst.everywhere / budget.allowed,
        )

    def require_reference(self, case: Case, got: Array, message: str) -> None:
        """`got` equals the reference. A case that zeros or an input would pass is discarded."""
        budget = self.budget(case)
        self.require_close(budget, {OUTPUT: got}, message)
        exact = budget.exact[OUTPUT]
        lazy = [np.zeros(exact.shape)]
        lazy += [np.full(exact.shape, exact.mean())] if exact.size > 1 else []
        lazy += [x for x in case.arrays().values() if x.shape == exact.shape]
        if not all(budget.rejects({OUTPUT: answer}) for answer in lazy):
            raise Uninformative(f"{self.dtype.name} is too coarse to tell right from wrong here")

    def require_same(self, case: Case, got: Array, before: Array, message: str) -> None:
        """Two results of the implementation differ by no more than rounding in `case` explains."""
        if not np.isfinite(before).all():
            raise Uninformative("the output is not finite")
        if self.candidate.unmatched:
            # With no reference to derive a budget from, half of the dtype's digits must agree.
            # Random weights magnify rounding more than trained ones do.
            margin = 1 if self.candidate.component.keeps_weights else OUTPUT_UNITS
            limit = margin * self.dtype.roundoff**0.5 * np.abs(before).max()
            if not (gap := np.abs(got - before).max()) <= limit:
                raise Violation(message.removesuffix("; it is off"), f"by up to {gap:.3g}")
        elif not np.array_equal(got, before):
            self.require_close(self.budget(case), {OUTPUT: got}, message, {OUTPUT: before})

    def require_law(self, case: Case, got: Array, before: Array, message: str) -> None:
        """As `require_same`, where `message` blames a change that was made to the input."""
        self.require_repeatable()
        self.require_same(case, got, before, message)

    def require_repeatable(self) -> None:
        """Discards the case if outputs are random, which the formula's check reports instead."""
        if not self.is_repeatable(EVALUATION):
            raise Uninformative("its output is random in evaluation mode")


class Forgiving(Trial):
    """A trial that discards the cases that raise, for code known to refuse some sizes."""

    forgives_crashes = True


def _rough(number: float) -> str:
    return f"{float(f'{number:.2g}'):,.{0 if number >= 10 else 1}f}"
