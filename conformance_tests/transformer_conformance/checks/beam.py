"""Beam search, on a made-up model."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from transformer_conformance.checks import general
from transformer_conformance.harness.component import Check, Component
from transformer_conformance.harness.draw import Regime
from transformer_conformance.harness.target_code import target_code
from transformer_conformance.harness.toy_model import DECISIVE, NativePredictor, ToyModel
from transformer_conformance.harness.trial import Trial
from transformer_conformance.oracle.budget import OUTPUT_UNITS
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import FLOAT32
from transformer_conformance.records.exceptions import Uninformative, Violation
from transformer_reference.decoding import Hypothesis
from transformer_reference.substitution import Reference
from transformer_reference.variants import reference_for
from transformer_spec import END
from transformer_spec.variants import VARIANTS, Choices

Tokens = tuple[int, ...]
Result = tuple[Tokens, float | None]

_VARIANTS = ("length_penalty", "beam_step")


@dataclass(frozen=True)
class Task:
    model: ToyModel
    lengths: list[int]
    beam: int
    alpha: float


def _draw_task(trial: Trial) -> Task:
    draw = trial.draw
    lengths = trial.rng.integers(1, 9, draw.size("sentences", 6)).tolist()
    depth = None if draw.directed("endless", False) else draw.size("depth", 7, 2)
    words, spread = draw.size("words", 5, 2), draw.directed("spread", 1.5)
    model = ToyModel(int(trial.rng.integers(2**32)), words, depth, spread)
    beam, fixed = draw.pick("beam", [2, 3, 4, 1]), _fixed_alpha(trial.choices)
    return Task(model, lengths, beam, draw.pick("alpha", fixed or [0.6, 0.0, 1.0, 2.0]))


def _fixed_alpha(choices: Choices) -> list[float]:
    """The one exponent that the search has, or nothing if it takes any."""
    alpha = choices.get("fixed_alpha", "none")
    return [] if alpha == "none" else [float(alpha)]


def _search(trial: Trial, task: Task, sentences: Sequence[int] | None = None) -> list[Result]:
    sentences = sentences or range(len(task.lengths))
    candidate, lengths = trial.candidate, [task.lengths[i] for i in sentences]
    predictor = NativePredictor(task.model, sentences, candidate.library)
    with target_code():
        found = candidate.build(Case({}).config).call(predictor, lengths, task.beam, task.alpha)
        results = [(tuple(map(int, ids)), None if s is None else float(s)) for ids, s in found]
    if len(results) != len(lengths):
        raise Violation(f"returns {len(results)} results for {len(lengths)} sentences")
    return results


def _answers(ref: Reference, task: Task, sentence: int) -> list[Tokens]:
    """The winner at each step where a known toolkit stops. The last is the true one."""
    predict, length = partial(task.model.logits, sentence), task.lengths[sentence]
    limit, answers = ref.length_limit(length), list[Tokens]()
    for live, finished in ref.beam_states(predict, limit, task.beam):
        settled = ref.is_settled(live, finished, limit, task.alpha)
        leads = finished and live and max(h.log_p for h in finished) >= live[0].log_p
        if answers or settled or leads or len(finished) >= task.beam:
            answers.append(ref.winner(finished, task.alpha).tokens[:-1])
        if settled:
            break
    if task.beam == 1:
        answers.insert(0, ref.greedy_search(predict, length).tokens[:-1])
    return answers


def _violation(trial: Trial, task: Task, sentence: int, message: str, detail: str) -> Exception:
    """Unless rounding could have decided the search."""
    ref = trial.oracle.reference
    shaken = (replace(task, model=replace(task.model, jitter=jitter)) for jitter in range(9))
    if task.model.spread and len({tuple(_answers(ref, t, sentence)) for t in shaken}) > 1:
        return Uninformative("two hypotheses were nearly tied")
    return Violation(message, f"sentence {sentence}: {detail}")


def _finds(message: str, exact: bool, trial: Trial) -> None:
    task, has_no_penalty = _draw_task(trial), _fixed_alpha(trial.choices) == [0]
    for sentence, (tokens, _) in enumerate(_search(trial, task)):
        answers = _answers(trial.oracle.reference, task, sentence)
        if tokens not in answers[-1 if exact or has_no_penalty else 0 :]:
            detail = f"got {list(tokens)}, expected {list(answers[-1])}"
            error = _violation(trial, task, sentence, message, detail)
            if (
                isinstance(error, Violation)
                and has_no_penalty
                and _is_hasty(task, sentence, tokens)
            ):
                error.fault = "stops-early"
            raise error


def _is_hasty(task: Task, sentence: int, tokens: Tokens) -> bool:
    """Whether stopping too soon explains it. The kinds of step are hard to tell apart here."""
    steps = (reference_for({"beam_step": step}) for step in VARIANTS["beam_step"].values)
    return any(tokens in _answers(ref, task, sentence)[:-1] for ref in steps)


def _score_error(ref: Reference, task: Task, sentence: int, result: Result) -> str | None:
    tokens, got = (*result[0], END), result[1]
    if got is None or not all(0 <= token <= END + task.model.words for token in tokens):
        return None
    steps = (
        ref.log_softmax(task.model.logits(sentence, tokens[:i]))[t] for i, t in enumerate(tokens)
    )
    expected = ref.score(Hypothesis(tokens, sum(steps)), task.alpha)
    # Each step's log-probability is a difference of float32 numbers no larger than DECISIVE.
    budget = OUTPUT_UNITS * FLOAT32.roundoff * DECISIVE * len(tokens)
    return None if abs(got - expected) <= budget else f"got {got:.7g}, expected {expected:.7g}"


def _scores(trial: Trial) -> None:
    task = _draw_task(trial)
    results = _search(trial, task)
    for sentence, result in enumerate(results):
        if error := _score_error(trial.oracle.reference, task, sentence, result):
            message = "the score is not the log-probability over the length penalty"
            raise Violation(message, f"for {list(result[0])} {error}")
    if all(score is None for _, score in results):
        raise Uninformative("it returns no scores")


def _require_same(
    trial: Trial, task: Task, before: list[Result], after: list[Result], message: str
) -> None:
    for sentence, ((old, _), (new, _)) in enumerate(zip(before, after, strict=True)):
        if old != new:
            raise _violation(trial, task, sentence, message, f"{list(old)} became {list(new)}")


def _ignores_the_irrelevant(trial: Trial) -> None:
    task = _draw_task(trial)
    before = _search(trial, task)
    for model, what in (
        (replace(task.model, after_end=1), "what the model predicts after END"),
        (replace(task.model, shifted=True), "a constant added to a prefix's logits"),
    ):
        after = _search(trial, replace(task, model=model))
        _require_same(trial, task, before, after, f"{what} changes the result")


def _batch_independent(trial: Trial) -> None:
    task = _draw_task(trial)
    alone = [_search(trial, task, [sentence])[0] for sentence in range(len(task.lengths))]
    message = "a sentence's result changes with its batch mates"
    _require_same(trial, task, alone, _search(trial, task), message)


def _stops_at_the_limit(trial: Trial) -> None:
    task = _draw_task(trial)
    for length, (tokens, _) in zip(task.lengths, _search(trial, task), strict=True):
        limit = trial.oracle.reference.length_limit(length)
        # Bound code is told its limit, and how it counts up to that is a convention.
        if len(tokens) not in (limit - 1, limit) and not trial.candidate.entry.name:
            raise Violation(
                "a model that never ends is not stopped at the sentence's own limit",
                f"source length {length}: got {len(tokens)} tokens, expected {limit}",
            )


def never_reorders(trial: Trial) -> bool:
    """Whether a search that steps a model's state always extends each row by itself."""
    task = _draw_task(trial)
    predictor = NativePredictor(task.model, [0], trial.candidate.library)
    with target_code():
        trial.candidate.build(Case({}).config).call(
            predictor, task.lengths[:1], task.beam, task.alpha
        )
    later = predictor.parents[2:]
    return bool(later) and all(parents == list(range(len(parents))) for parents in later)


def _observe(make_trial: Callable[[Regime], Trial]) -> Choices:
    """The first variants to explain many searches, and by the exact stopping rule if any does."""
    regimes = [{**_MANY, "sentences": [40], "beam": [k], "alpha": [a]} for k, a in _PROBES]
    trials = [make_trial(regime) for regime in regimes]
    tasks = [_draw_task(trial) for trial in trials]
    seen = [
        (task, sentence, result)
        for trial, task in zip(trials, tasks, strict=True)
        for sentence, result in enumerate(_search(trial, task))
    ]
    start = {name: trials[0].expected.get(name, VARIANTS[name].default) for name in _VARIANTS}
    values = {name: list(VARIANTS[name].values) for name in _VARIANTS}
    if _fixed_alpha(trials[0].choices):
        values["fixed_alpha"] = list(VARIANTS["fixed_alpha"].values)[1:]
    product = itertools.product(*values.values())
    options: list[Choices] = [start, *(dict(zip(values, each, strict=True)) for each in product)]
    for first, choices in itertools.product((-1, 0), options):
        ref, fixed = reference_for(choices), _fixed_alpha(choices)
        if all(
            result[0]
            in _answers(ref, replace(task, alpha=[*fixed, task.alpha][0]), sentence)[first:]
            and not _score_error(ref, task, sentence, result)
            for task, sentence, result in seen
        ):
            return choices
    return start


_PROBES = ((2, 0.6), (2, 0.0), (3, 1.0), (2, 2.0))
_MANY: Regime = {"sentences": [12], "depth": [5, 7], "words": [4, 5], "beam": [2, 3, 4]}
_PATIENT: Regime = {**_MANY, "alpha": [2.0, 1.0], "spread": [3.0]}
_ENDLESS: Regime = {"endless": [True], "sentences": [3], "words": [12]}
_TIED: Regime = {"spread": [0.0], "words": [5, 40], "beam": [2, 4], "alpha": [0.6]}

COMPONENTS = [
    Component(
        name="beam_search",
        draw=lambda trial: Case({}),
        formula=lambda ref, case, choices: 0.0,
        dtypes=(),
        observe=_observe,
        checks=[
            Check(
                "BEAM-1",
                partial(_finds, "returns another hypothesis than beam search finds", False),
                [general.ANY, _MANY, _PATIENT],
                is_formula=True,
                after=["BEAM-3"],
            ),
            Check("BEAM-2", _scores, [general.ANY, _MANY], after=["BEAM-3"]),
            Check("BEAM-3", _ignores_the_irrelevant, [general.ANY, _MANY], weight_free=True),
            Check("BEAM-4", _stops_at_the_limit, [_ENDLESS], weight_free=True, effort=0.5),
            Check(
                "BEAM-5",
                partial(_finds, "stops while a longer hypothesis can still win", True),
                [_PATIENT],
                after_formula=True,
                effort=2,
            ),
            Check(
                "BEAM-6",
                partial(_finds, "breaks ties by another rule", True),
                [_TIED],
                after_formula=True,
            ),
            Check("GEN-6", _batch_independent, [{"sentences": [2, 6]}, _PATIENT]),
            general.DECLARED,
        ],
    )
]
