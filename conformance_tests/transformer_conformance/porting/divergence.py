"""The first stage of a port that leaves the error budget, on the port's own input to it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from transformer_conformance.checks import COMPONENTS
from transformer_conformance.diagnosis.fault_search import Diagnosis
from transformer_conformance.faults import FAULTS
from transformer_conformance.harness.parameter_shapes import variants_of
from transformer_conformance.harness.target_code import quiet
from transformer_conformance.oracle.evaluation import OUTPUT, Oracle
from transformer_conformance.porting.explaining import account_for
from transformer_conformance.porting.stages import Stage, stages
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array, DType
from transformer_reference.substitution import Reference
from transformer_spec import PAD, Config, InputError
from transformer_spec.parameters import parameters
from transformer_spec.variants import VARIANTS, Choices

IDS = {"encoder": "source", "decoder": "decoder_input"}

_ORIGINS = {
    "declared": "as you declared",
    "observed": "as found in the port itself",
    "default": "as the spec's default",
}
_COMPARED = "compared with: the spec's reference, run on the port's own weights"
_LIMIT = (
    "The model that this was ported from was not run. A weight that was loaded wrongly, or an\n"
    "assumption above that the original does not share, goes unseen. To compare with it:\n"
    "tspec diff PORT ORIGINAL, such as tspec diff port.py:model hf:NAME"
)


@dataclass(frozen=True)
class Divergence:
    """`budgets` gives each stage's worst error, as a multiple of its budget, in order."""

    dtype: str
    budgets: Mapping[str, float]
    assumed: Mapping[str, Choices] = field(default_factory=dict)
    """The heads and variants that the reference had: `declared`, `observed` and `default` ones."""
    detail: str = ""
    faults: tuple[str, ...] = ()
    variants: Choices = field(default_factory=dict)
    """Undeclared variants that would explain the first stage that leaves its budget."""
    unjudged: tuple[str, ...] = ()
    """The stages after the last activation."""

    @property
    def first(self) -> str | None:
        return next((name for name, used in self.budgets.items() if used > 1), None)

    @property
    def exit_code(self) -> int:
        return 1 if self.first else 2 if self.unjudged else 0

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield _COMPARED
        for origin, choices in self.assumed.items():
            if choices:
                listed = ", ".join(f"{name}={value}" for name, value in choices.items())
                yield f"assumed, {_ORIGINS[origin]}: {listed}"
        yield ""
        width = max(map(len, self.budgets))
        for name, used in self.budgets.items():
            line = f"{name:<{width}}  {used:>12,.2f} × budget"
            yield f"{line}  DIVERGES" if used > 1 else line
        if self.unjudged:
            yield f"not judged, for want of activations: {', '.join(self.unjudged)}"
        if not self.first:
            yield f"\nunder those assumptions, these stages are within the {self.dtype} budget"
            yield _LIMIT
            return
        yield f"\nfirst to leave the {self.dtype} budget: {self.first}, {self.detail}"
        for fault in map(FAULTS.__getitem__, self.faults):
            yield f"  cause    {fault.cause} [{fault.id}]\n  remedy   {fault.remedy}"
        if self.variants:
            flags = " ".join(f"--expect {name}={value}" for name, value in self.variants.items())
            matches = "it matches beside that" if self.faults else "it matches"
            yield f"  variant  {matches} with {flags}"


def compare(
    weights: Mapping[str, Array],
    activations: Mapping[str, Array],
    heads: int,
    dtype: DType,
    declared: Choices,
    observed: Choices,
) -> Divergence:
    """Stages without an activation are judged together with the next that has one.

    `observed` is what the port showed of itself. It has `heads` if the user did not give them.
    """
    every = list(stages(weights))
    config = _config(weights, every, heads)
    _require_activations(activations, every, config)
    evident = variants_of("transformer", config, weights)
    unusual = {name: value for name, value in evident.items() if value != VARIANTS[name].default}
    observed = {**observed, **unusual}  # The port's own weights show best what it lacks.
    choices = {n: v for n, v in {**evident, **observed, **declared}.items() if n != "heads"}
    assumed = _assumptions(heads, declared, observed)
    weights = {name: dtype.round(x.astype(float)) for name, x in weights.items()}
    budgets: dict[str, float] = {}
    result, pending, given = (
        Divergence(dtype.name, budgets, assumed),
        list[Stage](),
        dict[str, Any](),
    )
    for stage in every:
        if pending and pending[-1].stack != stage.stack:
            raise InputError(f"the activations need {pending[-1].name}, which the decoder reads")
        if stage.name == "decoder.input" and "x" in given:
            given = {"memory": given["x"], "source": activations["source"]}
        pending.append(stage)
        if stage.name not in activations:
            continue
        case = _case(pending, weights, config, {**given, "tokens": activations[IDS[stage.stack]]})
        x = activations[stage.name].astype(float)
        got = case.judged(x)
        # Padding may hold NaN, which must not spread.
        given["x"] = np.where(np.isfinite(x), x, got)
        name = " to ".join(dict.fromkeys([pending[0].name, stage.name]))
        with quiet():
            formula = _through(pending)
            budget = Oracle(formula, choices).output_budget(case, dtype)
            worst = budget.worst({OUTPUT: got})
            is_first = not result.first and worst.units > budget.allowed
            budgets[name], pending = worst.units / budget.allowed, []
            if is_first:
                found = account_for(
                    COMPONENTS["transformer"], formula, [(case, got)], dtype, choices
                )
                result = _explained(replace(result, detail=str(worst)), found, choices)
    return replace(result, unjudged=tuple(stage.name for stage in pending))


def _assumptions(heads: int, declared: Choices, observed: Choices) -> dict[str, Choices]:
    if "heads" not in observed:
        declared = {"heads": heads, **declared}
    free = COMPONENTS["transformer"].searches[0].variants  # The others are those of the loss.
    found = {
        name: value
        for name, value in observed.items()
        if name in ("heads", *free) or value != VARIANTS[name].default
    }
    return {
        "declared": declared,
        "observed": {name: value for name, value in found.items() if name not in declared},
        "default": {n: VARIANTS[n].default for n in free if n not in {*declared, *observed}},
    }


def _explained(result: Divergence, found: Diagnosis | None, choices: Choices) -> Divergence:
    if not found:
        return result
    changed = {n: v for n, v in found.choices.items() if v != choices.get(n, VARIANTS[n].default)}
    return replace(result, faults=found.ids, variants=changed)


def _through(row: Sequence[Stage]) -> Any:
    def formula(ref: Reference, case: Case, choices: Choices) -> Any:
        x = case.arguments.get("x")
        for stage in row:
            x = stage.run(ref, case, x)
        return x

    return formula


def _case(
    row: Sequence[Stage], weights: Mapping[str, Array], config: Config, given: Mapping[str, Array]
) -> Case:
    prefixes = tuple(prefix for stage in row for prefix in stage.prefixes)
    padded = row[0].stack == "encoder"
    return Case(
        given,
        {name: ("batch", name, "width")[: x.ndim] for name, x in given.items()},
        ("batch", "length", "width"),
        config=config,
        weights={name: x for name, x in weights.items() if name.startswith(prefixes)},
        real_queries=(lambda case: case["tokens"] != PAD) if padded else None,
    )


def _config(weights: Mapping[str, Array], every: Sequence[Stage], heads: int) -> Config:
    def shape(ending: str) -> tuple[int, ...]:
        found = next((x.shape for name, x in weights.items() if name.endswith(ending)), ())
        if len(found) != 2:
            raise InputError(f"the weights have no matrix {ending}; they need the spec's names")
        return found

    (vocabulary, d_model), keys, values = shape("embedding.table"), shape("w_q"), shape("w_v")
    if keys[1] % heads or values[1] % heads:
        raise InputError(f"{heads} heads do not divide the {keys[1]} columns of w_q")
    learned = weights.get("positions.table")
    config = Config(
        layers=max(int(s.name.split(".")[1]) + 1 for s in every if s.name.count(".") == 2),
        d_model=d_model,
        d_ff=shape("w_1")[1],
        heads=heads,
        d_k=keys[1] // heads,
        d_v=values[1] // heads,
        vocab_size=vocabulary,
        max_length=2**31 if learned is None else len(learned),
    )
    expected = parameters("transformer", config)
    for name, x in weights.items():
        if name not in expected:
            raise InputError(f"the spec has no parameter {name!r}")
        if x.shape != expected[name].shape:
            raise InputError(f"{name} has shape {x.shape}, not {expected[name].shape}")
    for stage in every:
        for name, parameter in expected.items():
            needed = not parameter.variant or name.endswith("_norm.gain")
            if needed and name.startswith(stage.name) and name not in weights:
                raise InputError(f"the weights lack {name}")
    return config


def _require_activations(
    activations: Mapping[str, Array], every: Sequence[Stage], config: Config
) -> None:
    by_name = {stage.name: stage for stage in every}
    for ids in dict.fromkeys(IDS[stage.stack] for stage in every):
        x = activations.get(ids)
        if x is None or x.ndim != 2 or x.dtype.kind not in "iu" or not x.size:
            raise InputError(f"the activations need {ids}, as (batch, length) whole numbers")
        if not 0 <= x.min() <= x.max() < config.vocab_size or x.shape[1] > config.max_length:
            raise InputError(
                f"{ids} does not fit a vocabulary of {config.vocab_size}, or is too long"
            )
    if not by_name.keys() & activations.keys():
        raise InputError(f"the activations hold no stage; the stages are {', '.join(by_name)}")
    for name in activations.keys() - IDS.values():
        if name not in by_name:
            raise InputError(f"no stage {name!r}; the stages are {', '.join(by_name)}")
        width = config.vocab_size if name == "logits" else config.d_model
        shape = (*activations[IDS[by_name[name].stack]].shape, width)
        if np.shape(activations[name]) != shape:
            raise InputError(f"{name} has shape {activations[name].shape}, not {shape}")
