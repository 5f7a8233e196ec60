"""Hypothesis looks for a case that breaks a check, and shrinks it."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache

import hypothesis
from hypothesis import HealthCheck, Phase, configuration, strategies

from transformer_conformance.harness.component import Check
from transformer_conformance.harness.draw import Draw, Regime
from transformer_conformance.harness.trial import Trial
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Raised, Uninformative, Violation

_SHRINK_ATTEMPTS = 60


@dataclass(frozen=True)
class Counterexample:
    violation: Violation
    picks: dict[str, object]
    order: tuple[int, int]
    """Ranks counterexamples: the sum of the sizes, then the sum of the draws."""
    case: Case | None = None
    errors: Array | None = None
    """Each element's error in the largest failing case, which shows their pattern best."""


@dataclass
class Exploration:
    cases: int = 0
    worst: float = 0.0
    uninformative: str = ""
    broken: Counterexample | None = None
    excused: Counterexample | None = None
    """A failing case outside the ordinary range. The search goes on for one inside it."""
    attempts: int = 0
    """Cases tried since the first that broke."""


class _Enough(BaseException):
    """Stops Hypothesis early, since it has no setting for the number of shrinking steps."""


def explore(
    check: Check, make_trial: Callable[[Draw], Trial], cases: int, seed: int, shrink: bool = True
) -> Exploration:
    found = Exploration()
    for index, regime in enumerate(check.regimes):
        # Hypothesis always begins with the simplest case, which can show little.
        count = 1 + math.ceil(cases * check.effort)
        found.attempts = 0 if shrink else _SHRINK_ATTEMPTS
        _explore_regime(check, regime, make_trial, count, seed + index, found)
        if found.broken:
            # Distinct sizes help to find a fault, but the smallest case need not have them.
            relaxed = {label: options for label, options in regime.items() if label != "sizes"}
            if relaxed != regime and shrink:
                found.attempts = 0
                _explore_regime(check, relaxed, make_trial, _SHRINK_ATTEMPTS // 2, seed, found)
            break
    return found


def _explore_regime(
    check: Check,
    regime: Regime,
    make_trial: Callable[[Draw], Trial],
    count: int,
    seed: int,
    found: Exploration,
) -> None:
    errors: list[Exception] = []

    def attempt(data: strategies.DataObject) -> None:
        found.attempts += found.broken is not None
        if found.attempts > _SHRINK_ATTEMPTS:
            raise _Enough
        indices: list[int] = []

        def choose(options: int) -> int:
            indices.append(data.draw(_below(options)))
            return indices[-1]

        trial = make_trial(Draw(choose, regime, seed))
        try:
            with trial.candidate.library.seeded(int(trial.rng.integers(2**32))):
                check.test(trial)
        except Uninformative as reason:
            found.uninformative = str(reason)
        except Violation as violation:
            if isinstance(violation, Raised) and trial.forgives_crashes:
                found.uninformative = "it raises at the sizes tried"
                return
            example = Counterexample(
                violation,
                trial.draw.picks,
                (sum(trial.draw.sizes), sum(indices)),
                trial.last,
                violation.errors,
            )
            if violation.excuse:
                found.excused = _simpler(found.excused, example)
                return
            found.cases += found.broken is None
            found.broken = _simpler(found.broken, example)
            raise
        except hypothesis.errors.HypothesisException:
            raise
        except Exception as error:  # The suite's own, or an adapter that cannot be used.
            errors.append(error)
            raise _Enough from None
        else:
            found.cases += found.broken is None
        found.worst = max(found.worst, trial.worst)

    # Hypothesis reads the source of a test each time, so this one is short.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        backend="hypothesis",
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategies.data())
    def test(data: strategies.DataObject) -> None:
        attempt(data)

    # An implementation that is random where it should not be makes a case fail only sometimes.
    with _scratch_storage(), suppress(_Enough, Violation, hypothesis.errors.Flaky):
        test()
    if errors:
        raise errors[0]


@cache
def _below(options: int) -> strategies.SearchStrategy[int]:
    return strategies.sampled_from(range(options))


def _simpler(old: Counterexample | None, new: Counterexample) -> Counterexample:
    if old is None:
        return new
    errors = max(old.errors, new.errors, key=lambda x: 0 if x is None else x.size)
    return replace(new if new.order < old.order else old, errors=errors)


@contextmanager
def _scratch_storage() -> Iterator[None]:
    """Keep Hypothesis from writing its caches into the user's folder."""
    before = vars(configuration).get("__hypothesis_home_directory")  # It has no getter.
    with tempfile.TemporaryDirectory() as folder:
        configuration.set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            configuration.set_hypothesis_home_dir(before)
