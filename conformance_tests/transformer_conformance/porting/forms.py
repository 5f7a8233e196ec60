"""The forms of `tspec diff`: from what was typed to models and arrays, and to a comparison."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.numpy import save

from transformer_conformance.porting.divergence import Divergence, compare
from transformer_conformance.porting.files import read_arrays
from transformer_conformance.porting.live import diff_live
from transformer_conformance.porting.original.result import Comparison
from transformer_conformance.records.dtypes import DTYPES, Array, DType
from transformer_conformance.records.settings import require_known
from transformer_conformance.running.targets import instance_in, load_target
from transformer_spec import InputError
from transformer_spec.errors import extras
from transformer_spec.variants import Choices


def is_a_model(name: str) -> bool:
    return name.startswith("hf:") or ".py:" in name or Path(name).is_dir()


def against_the_original(port: str, original: str, dtype: str | None) -> Comparison:
    with extras("torch"):
        from transformer_conformance.porting.original.comparing import compare_with_original
        from transformer_conformance.porting.original.dumps import compare_dump

    if not is_a_model(port):
        if port.endswith(".py"):
            raise InputError(f"say which global of the file is the port, as in {port}:model")
        dump = read_arrays(Path(port))
        return compare_dump(dump, _model(original), original, _dtype_of(dump, dtype))
    if dtype:
        raise InputError("a live port shows its dtype; leave --dtype out")
    return compare_with_original(_model(port), _model(original), None, original)


def write_activations(original: str, path: Path) -> int:
    with extras("torch"):
        from transformer_conformance.porting.original.dumps import activations_of

    if path.exists():
        raise InputError(f"{path} exists; choose a new file")
    arrays = activations_of(_model(original))
    with path.open("xb") as file:
        file.write(save(arrays))
    return len(arrays)


def against_the_reference(
    model: str, activations: str | None, heads: int | None, dtype: str | None, declared: Choices
) -> Divergence:
    if not activations:
        if dtype or ".py:" not in model:
            raise InputError(
                "give a port and its original, weights and activations, "
                "or a live model alone as file.py:name"
            )
        return diff_live(instance_in(*model.rsplit(":", 1)), (), heads, declared)
    path = Path(model)
    weights = read_arrays(path / "model.safetensors" if path.is_dir() else path)
    if not (heads := heads or _heads_of_run(path)):
        raise InputError("the weights do not show the number of heads; give --heads")
    dump = read_arrays(Path(activations))
    return compare(weights, dump, heads, _dtype_of(dump, dtype), declared, {})


def _model(name: str) -> Any:
    if ".py:" in name:
        return instance_in(*name.rsplit(":", 1))
    adapters = load_target(name).adapters.values() if is_a_model(name) else ()
    for adapter in adapters:
        for model in adapter.models.values():
            return model.module
    raise InputError(f"{name} is no Transformer; give file.py:name, hf:NAME or a run folder")


def _dtype_of(dump: Mapping[str, Array], stated: str | None) -> DType:
    require_known("dtype", [stated] if stated else [], DTYPES)
    kinds = [x.dtype.name for x in dump.values() if x.dtype.name in DTYPES] or ["float32"]
    return DTYPES[stated or max(kinds, key=lambda name: DTYPES[name].roundoff)]


def _heads_of_run(path: Path) -> int | None:
    try:
        return int(json.loads((path / "config.json").read_bytes())["model"]["heads"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
