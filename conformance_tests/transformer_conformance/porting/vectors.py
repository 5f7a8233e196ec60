"""Writing test vectors. docs/porting.md describes the format."""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from transformer_conformance.checks import COMPONENTS
from transformer_conformance.checks.positions import ROTARY_VARIANTS
from transformer_conformance.harness.candidate import Candidate
from transformer_conformance.harness.component import Check
from transformer_conformance.harness.draw import Draw
from transformer_conformance.harness.interface import with_signature
from transformer_conformance.harness.parameter_shapes import shapes_under
from transformer_conformance.harness.target_code import quiet
from transformer_conformance.harness.trial import Trial
from transformer_conformance.libraries.numpy_library import NumPyLibrary
from transformer_conformance.oracle.evaluation import OUTPUT, Oracle
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import DTYPES, Array
from transformer_conformance.records.exceptions import Uninformative
from transformer_conformance.records.settings import Settings, require_known
from transformer_conformance.records.target_component import TargetComponent
from transformer_spec import SPEC_VERSION, Block, Config, InputError
from transformer_spec.new_folder import new_folder
from transformer_spec.protocols import PROTOCOLS
from transformer_spec.variants import Choices

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_WITHOUT_VECTORS = (
    *("causal_mask", "dropout", "label_smoothed_loss", "learning_rate", "beam_search"),
    *("checkpoint_average", "bleu", "checkpoint"),
)
OFFERED = tuple(name for name in PROTOCOLS if name not in _WITHOUT_VECTORS)
_TRIES, _MOST_ELEMENTS = 3, 40_000

_OF_NORMS = ("rms_gain", "norm_eps")
_OF_ATTENTION = (
    *(*ROTARY_VARIANTS, *_OF_NORMS),
    *("head_norm", "head_norm_order", "output_gate", "attention_sinks"),
)
_OF_BLOCKS = (
    *("block_layout", "block_norms", "embedding_scale", "embedding_multiplier"),
    *("residual_multiplier", "logit_multiplier", "logit_cap", "gate_activation"),
)
_OF_ROUTING = (
    *("active_experts", "router_scores", "expert_weights", "routed_multiplier"),
    *("choice_bias", "shared_expert", "expert_groups", "kept_groups"),
)
_VARIANTS_OF: Mapping[str, Sequence[str]] = {
    "rotary": ROTARY_VARIANTS,
    "rms_norm": _OF_NORMS,
    "gated_feed_forward": ["gate_activation"],
    "rotary_attention": _OF_ATTENTION,
    "rotary_decoder": (*_OF_ATTENTION, *_OF_BLOCKS),
    "relative_bias": ["bias_buckets", "bias_reach"],
    "latent_attention": (*ROTARY_VARIANTS, *_OF_NORMS, "score_multiplier"),
    "mixture_of_experts": (*_OF_ROUTING, "gate_activation"),
    "balancing_loss": ["expert_load"],
    "rate_schedule": ["rate_decay", "initial_rate", "final_rate"],
}
"""The variants that vectors can be written for."""


def write_vectors(folder: Path, settings: Settings) -> int:
    """Returns the number of cases. The folder gets all of them, or none."""
    dtype, records = DTYPES[settings.dtypes[0]], []
    names = list(dict.fromkeys(settings.components or OFFERED))
    _require_vectors(names, settings)
    with new_folder(folder) as new, quiet():
        for component in names:
            for number, (requirement, trial, case) in enumerate(_cases(component, settings), 1):
                name = f"{component}-{number:02}"
                # `save_file` would let only the owner read it.
                (new / f"{name}.safetensors").write_bytes(save(_arrays(trial, case)))
                records.append({"id": name, "requirement": requirement, **_record(trial, case)})
        versions = {"format_version": FORMAT_VERSION, "spec_version": SPEC_VERSION}
        manifest = {**versions, "dtype": dtype.name, "seed": settings.seed, "cases": records}
        (new / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    return len(records)


def _require_vectors(names: Sequence[str], settings: Settings) -> None:
    require_known("component with vectors", names, OFFERED)
    offered = {check.requirement: None for name in names for check in _comparisons(name)}
    require_known("requirement with vectors", settings.checks, offered)
    concerned = {variant: None for name in names for variant in _VARIANTS_OF.get(name, ())}
    for key in settings.expect:
        component, _, variant = key.rpartition(".")
        if variant not in (_VARIANTS_OF.get(component, ()) if component else concerned):
            raise InputError(
                f"these components have no vectors for {key}; if the port has that variant, "
                "declare it with --judge"
            )


def _comparisons(name: str) -> list[Check]:
    return [check for check in COMPONENTS[name].checks if check.is_formula or check.features]


def _stand_in(name: str, features: Sequence[str], choices: Choices) -> Candidate:
    """It has the spec's parameters, the plainest mask and `features`, and is never called."""
    protocol = list(inspect.signature(PROTOCOLS[name].__call__).parameters.values())[1:]
    usual = ["mask", "memory_mask", "offset", "step", *features]
    usual += ["history"] * ("repetition_penalty" in features)
    keywords = [p.name for p in protocol if p.kind is p.KEYWORD_ONLY and p.name in usual]
    keywords += [p.name for p in protocol if p.name == "key_mask" and "mask" not in keywords]
    positional = [p.name for p in protocol if p.kind is p.POSITIONAL_ONLY]
    call = with_signature(lambda: None, positional, keywords)

    def build(config: Config) -> Block[Any]:
        return Block({n: np.zeros(s) for n, s in shapes_under(name, config, choices).items()}, call)

    make = call if COMPONENTS[name].fields is None else build
    entry = TargetComponent(component=name, target=name, library="numpy", make=make)
    return Candidate(COMPONENTS[name], entry, NumPyLibrary(None))


def _cases(name: str, settings: Settings) -> Iterator[tuple[str, Trial, Case]]:
    """A kernel's features come only if they are asked for, since most attention has none."""
    component, rng = COMPONENTS[name], np.random.default_rng(settings.seed)
    expected = settings.expected(name)
    declared = {n: value for n, value in expected.items() if n in _VARIANTS_OF.get(name, ())}
    for check in _comparisons(name):
        is_usual = check.is_formula or name != "attention"
        if not (check.requirement in settings.checks if settings.checks else is_usual):
            continue
        candidate = _stand_in(name, check.features, declared)
        structure = component.structure(candidate) if component.structure else {}
        oracle = Oracle(component.formula, {**structure, **declared})
        probes = [r for search in component.searches[: check.is_formula] for r in search.probes]
        for regime in [*[r for r in check.regimes if "strided" not in r] * _TRIES, *probes]:
            draw = Draw(lambda options: int(rng.integers(options)), regime, settings.seed)
            trial = Trial(candidate, oracle, DTYPES[settings.dtypes[0]], draw, declared)
            with suppress(Uninformative):
                case = trial.case()
                arrays = *case.arrays().values(), *case.weights.values()
                if sum(x.size for x in arrays) < _MOST_ELEMENTS:
                    trial.require_reference(case, oracle.output(case), "")
                    yield check.requirement, trial, case


def _arrays(trial: Trial, case: Case) -> dict[str, Array]:
    """Every value of a narrow dtype is exact in float32, which any language reads."""
    wide = np.float64 if trial.dtype.name == "float64" else np.float32
    kinds = {"f": wide, "i": np.int32, "b": np.bool_}
    named = {f"input.{name}": x for name, x in case.arrays().items()}
    named |= {f"weight.{name}": x for name, x in case.weights.items()}
    budget = trial.budget(case)
    open_ = case.judged(np.ones(budget.exact[OUTPUT].shape)) == 0
    arrays = {name: x.astype(kinds[x.dtype.kind]) for name, x in named.items()}
    arrays["expected"] = budget.exact[OUTPUT]
    arrays["tolerance"] = np.where(open_, np.inf, budget.tolerance(OUTPUT))
    return {name: np.array(x, order="C") for name, x in arrays.items()}


def _record(trial: Trial, case: Case) -> dict[str, Any]:
    component = trial.candidate.component
    return {
        "component": component.name,
        "arguments": list(case.arguments),
        "numbers": {name: x for name, x in case.arguments.items() if name not in case.axes},
        "variants": trial.expected,
        "settings": {name: x for name, x in case.keywords.items() if name not in case.axes},
        "axes": {**case.axes, "output": case.output_axes},
        "config": {} if component.fields is None else asdict(case.config),
    }
