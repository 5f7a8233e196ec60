"""Who takes part in a case, and the files that they need."""

import itertools
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases import CORPORA, Decoding, Model, Training
from benchmarks.contest import Entrant
from transformer_spec import END
from transformer_torch import storage
from transformer_torch.model import Transformer
from transformer_torch.recipe import resolve
from transformer_torch.run_folder import RunFolder, Settings
from transformer_torch.text import read_pairs
from transformer_torch.vocabulary import Vocabulary


def files_of(data: Path, corpus: str) -> list[tuple[Path, Path]]:
    return [(data / source, data / target) for source, target in CORPORA[corpus]]


def for_training(case: Training, data: Path, device: str) -> list[Entrant]:
    train, valid = files_of(data, case.corpus)
    job = {**asdict(case), "train": train, "valid": valid, "device": device}
    return [
        Entrant(name, "benchmarks.training", {**job, "name": name})
        for name in ("tspec", *case.peers, "matrix limit")
    ]


def for_decoding(case: Decoding, data: Path, work: Path) -> list[Entrant]:
    run = _run_folder(case.model, data, work)
    job = {**asdict(case), "run": run, "text": files_of(data, case.corpus)[1]}
    job["scored"] = case.model.steps and case.corpus == case.model.corpus
    entrants = []
    for name in (*case.entrants, "matrix limit"):
        entrant = Entrant(name, "benchmarks.decoding", {**job, "name": name})
        if name.startswith("ctranslate2"):
            if not (exported := run.with_name(f"{run.name}.ctranslate2")).exists():
                _tspec("export", run, "--out", exported)
            entrants += _ctranslate2_settings(entrant, exported, case.batch)
        else:
            entrants.append(entrant)
    return entrants


def _ctranslate2_settings(entrant: Entrant, exported: Path, batch: int) -> list[Entrant]:
    cores = torch.get_num_threads()
    common = {"OMP_WAIT_POLICY": "ACTIVE"}
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        common["CT2_FORCE_CPU_ISA"] = "AVX512"
    workers = cores if batch > 1 else 1
    # With several threads, its MKL path is several times slower than any of these.
    settings = (1, cores, "default"), (workers, 1, "default"), (workers, 1, "packed MKL")
    libraries = {"default": {}, "packed MKL": {"CT2_USE_MKL": "1", "CT2_PACKED_GEMM": "1"}}
    return [
        replace(
            entrant,
            job={**entrant.job, "exported": exported, "workers": workers, "threads": threads},
            environment=common | libraries[library],
            setting=f"{workers}×{threads} threads, {library}",
        )
        for workers, threads, library in settings
    ]


def _run_folder(model: Model, data: Path, work: Path) -> Path:
    run = RunFolder(work / "-".join(map(str, asdict(model).values())))
    train, valid = files_of(data, model.corpus)
    if run.weights.exists() and not run.states.paths():
        return run.path
    if model.steps:
        options = (
            "--preset",
            model.preset,
            "--max-steps",
            model.steps,
            "--vocab-size",
            model.vocab_size,
            "--architecture",
            model.architecture,
        )
        _tspec("train", "--train", *train, "--valid", *valid, "--out", run.path, *options)
        return run.path
    vocabulary = Vocabulary.learn(
        itertools.chain.from_iterable(read_pairs(*train)), model.vocab_size
    )
    config, recipe, _ = resolve(model.preset, vocab_size=len(vocabulary))
    torch.manual_seed(0)
    weights = Transformer(config).state_dict()
    weights["embedding.table"][: END + 1] = 0  # So that no reserved token is ever likely.
    run.path.mkdir(parents=True, exist_ok=True)
    run.save_settings(Settings(config, recipe))
    storage.write(run.tokenizer, [vocabulary.serialised])
    storage.save_tensors(run.weights, weights)
    return run.path


def _tspec(*arguments: Any) -> None:
    command = [sys.executable, "-m", "transformer_spec", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=sys.stderr)
