"""Writing test vectors. docs/porting.md describes the format."""

import inspect
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from transformer_conformance.checks import COMPONENTS
from transformer_conformance.harness.candidate import Candidate
from transformer_conformance.harness.draw import Draw
from transformer_conformance.harness.interface import with_signature
from transformer_conformance.harness.target_code import quiet
from transformer_conformance.harness.trial import Trial
from transformer_conformance.libraries.numpy_library import NumPyLibrary
from transformer_conformance.oracle.evaluation import OUTPUT, Oracle
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array, DType
from transformer_conformance.records.exceptions import Uninformative
from transformer_conformance.records.target_component import TargetComponent
from transformer_spec import SPEC_VERSION, Block, Config, parameter_shapes
from transformer_spec.new_folder import new_folder
from transformer_spec.protocols import PROTOCOLS

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
OFFERED = (
    *("softmax", "attention", "multi_head_attention", "layer_norm", "feed_forward", "embedding"),
    *("positional_encoding", "encoder_layer", "decoder_layer", "transformer", "lstm_cell"),
    *("bidirectional_encoder", "additive_attention", "luong_attention", "bahdanau", "luong"),
    *("rotary", "rms_norm", "gated_feed_forward", "rotary_decoder"),
)
_TRIES, _MOST_ELEMENTS = 3, 40_000


def write_vectors(folder: Path, components: Sequence[str], dtype: DType, seed: int) -> int:
    """Returns the number of cases. The folder gets all of them, or none."""
    records = []
    with new_folder(folder) as new, quiet():
        for component in components:
            for number, (requirement, trial, case) in enumerate(_cases(component, dtype, seed), 1):
                name = f"{component}-{number:02}"
                # `save_file` would let only the owner read it.
                (new / f"{name}.safetensors").write_bytes(save(_arrays(trial, case)))
                records.append({"id": name, "requirement": requirement, **_record(trial, case)})
        versions = {"format_version": FORMAT_VERSION, "spec_version": SPEC_VERSION}
        manifest = {**versions, "dtype": dtype.name, "seed": seed, "cases": records}
        (new / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    return len(records)


def _stand_in(name: str) -> Candidate:
    """It has the spec's parameters and the plainest mask, and is never called."""
    protocol = list(inspect.signature(PROTOCOLS[name].__call__).parameters.values())[1:]
    keywords = [p.name for p in protocol if p.name in ("mask", "memory_mask", "offset", "step")]
    keywords += [p.name for p in protocol if p.name == "key_mask" and "mask" not in keywords]
    positional = [p.name for p in protocol if p.kind is p.POSITIONAL_ONLY]
    call = with_signature(lambda: None, positional, keywords)

    def build(config: Config) -> Block[Any]:
        return Block({n: np.zeros(s) for n, s in parameter_shapes(config, name).items()}, call)

    make = call if COMPONENTS[name].fields is None else build
    entry = TargetComponent(component=name, target=name, library="numpy", make=make)
    return Candidate(COMPONENTS[name], entry, NumPyLibrary(None))


def _cases(name: str, dtype: DType, seed: int) -> Iterator[tuple[str, Trial, Case]]:
    candidate, rng = _stand_in(name), np.random.default_rng(seed)
    component = COMPONENTS[name]
    oracle = Oracle(
        component.formula, component.structure(candidate) if component.structure else {}
    )
    check = next(check for check in component.checks if check.is_formula)
    probes = [regime for search in component.searches[:1] for regime in search.probes]
    for regime in [*[r for r in check.regimes if "strided" not in r] * _TRIES, *probes]:
        draw = Draw(lambda options: int(rng.integers(options)), regime, seed)
        trial = Trial(candidate, oracle, dtype, draw, {})
        try:
            case = trial.case()
            if (
                sum(x.size for x in (*case.arrays().values(), *case.weights.values()))
                < _MOST_ELEMENTS
            ):
                trial.require_reference(case, oracle.output(case), "")
                yield check.requirement, trial, case
        except Uninformative:
            continue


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
    return {name: np.ascontiguousarray(x) for name, x in arrays.items()}


def _record(trial: Trial, case: Case) -> dict[str, Any]:
    component = trial.candidate.component
    return {
        "component": component.name,
        "arguments": list(case.arguments),
        "settings": {name: x for name, x in case.keywords.items() if name not in case.axes},
        "axes": {**case.axes, "output": case.output_axes},
        "config": {} if component.fields is None else asdict(case.config),
    }
