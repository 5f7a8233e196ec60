"""One entrant's training run, from text files to a rate."""

import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import limit
from benchmarks.baseline import Baseline
from benchmarks.recurrent_baseline import RecurrentBaseline
from transformer_spec import PAD, Config
from transformer_torch import cli, hardware
from transformer_torch.memory import keep_freed_memory
from transformer_torch.recipe import resolve
from transformer_torch.text import read_pairs
from transformer_torch.training import loop
from transformer_torch.training.corpus import Batch, Corpus
from transformer_torch.vocabulary import Vocabulary

Job = SimpleNamespace
Mark = tuple[int, int, float]
"""A step, and the real target tokens and seconds of training so far."""


def tspec(job: Job, folder: Path) -> tuple[list[Mark], float]:
    for name, lines in zip(
        "st", zip(*itertools.islice(read_pairs(*job.valid), 8), strict=True), strict=True
    ):
        (folder / name).write_text("\n".join(lines), "utf-8")
    # Checkpoints are off the clock anyway, and in so short a run would take most of the time.
    loop.CHECKPOINT_SHARE = 1
    (folder / "adam.toml").write_text("recipe.optimiser = 'adam'")  # As everyone else has.
    cli.train(
        job.train,
        (folder / "s", folder / "t"),
        folder / "run",
        job.preset,
        job.steps,
        batch_tokens=job.batch_tokens,
        vocab_size=job.vocab_size,
        architecture=job.architecture,
        config=folder / "adam.toml",
        device=job.device,
    )
    records = map(json.loads, (folder / "run/log.jsonl").read_text().splitlines())
    marks = [(r["step"], r["target_tokens"], r["train_seconds"]) for r in records if "step" in r]
    # The clock of the log starts once the folder for TensorBoard has its file.
    return marks, (folder / "run/tensorboard").stat().st_mtime + marks[0][2]


def _prepared(job: Job, folder: Path) -> tuple[Config, Vocabulary, Iterator[Batch]]:
    """The vocabulary and the very batches that `tspec train` makes."""
    lines = itertools.chain.from_iterable(read_pairs(*job.train))
    vocabulary = Vocabulary.learn(lines, job.vocab_size)
    Corpus.write(folder, read_pairs(*job.train), vocabulary)
    corpus = Corpus(folder, 256)
    plans = (
        corpus.plan(job.batch_tokens, np.random.default_rng([0, n])) for n in itertools.count()
    )
    batches = map(corpus.batch, itertools.islice(itertools.chain.from_iterable(plans), job.steps))
    config, *_ = resolve(job.preset, vocab_size=len(vocabulary), architecture=job.architecture)
    return config, vocabulary, batches


def baseline(job: Job, folder: Path) -> tuple[list[Mark], float]:
    """Length buckets, fused Adam, and bfloat16 where it is fast.

    Tuned, it also keeps freed memory and avoids the CPU's flash kernel.
    """
    tuned, device = job.name == "tuned", torch.device(job.device)
    if tuned:
        keep_freed_memory()
    config, _, batches = _prepared(job, folder)
    model = (Baseline if job.architecture == "transformer" else RecurrentBaseline)(config).to(
        device
    )
    optimiser = torch.optim.Adam(model.parameters(), 1e-4, (0.9, 0.98), 1e-9, fused=True)
    marks, tokens, start = [], 0, time.time()
    for step, batch in enumerate(batches, 1):
        sides = [torch.from_numpy(side) for side in (batch.source, batch.target)]
        if device.type == "cuda":
            sides = [side.pin_memory().to(device, non_blocking=True) for side in sides]
        with (
            torch.autocast(device.type, torch.bfloat16, hardware.has_fast_bfloat16(device)),
            sdpa_kernel(SDPBackend.MATH) if tuned else nullcontext(),
        ):
            loss = model(*sides)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        tokens += batch.target_tokens
        if step in (1, job.warm_steps, job.steps):
            loss.item()
            marks.append((step, tokens, time.time() - start))
    return marks, start + marks[0][2]


def eole(job: Job, folder: Path) -> tuple[list[Mark], float]:
    """It is given text that is already cut into pieces, and has no dropout inside attention."""
    config, vocabulary, _ = _prepared(job, folder)
    for name, lines in zip("st", zip(*read_pairs(*job.train), strict=True), strict=True):
        cut = (" ".join(vocabulary.pieces(ids[:-1])) for ids in vocabulary.encode(lines))
        (folder / name).write_text("\n".join(cut), "utf-8")
    pieces = vocabulary.pieces(range(4, len(vocabulary)))
    (folder / "pieces").write_text("".join(f"{piece}\t1\n" for piece in pieces), "utf-8")
    fast = hardware.has_fast_bfloat16(torch.device("cpu"))
    settings = {
        "data": {"corpus": {"path_src": "s", "path_tgt": "t"}},
        "src_vocab": "pieces",
        "share_vocab": True,
        "vocab_size_multiple": 1,
        "report_every": 1,
        "seed": 1,
        "model": {
            "architecture": "transformer",
            "layers": config.layers,
            "hidden_size": config.d_model,
            "heads": config.heads,
            "transformer_ff": config.d_ff,
            "embeddings": {"word_vec_size": config.d_model},
            "share_embeddings": True,
            "share_decoder_embeddings": True,
        },
        "training": {
            "train_steps": job.steps,
            "batch_type": "tokens",
            "normalization": "tokens",
            "batch_size": job.batch_tokens,
            "bucket_size": 29_000,
            "num_workers": 0,
            "optim": "adam",
            "learning_rate": 1e-4,
            "max_grad_norm": 0,
            "dropout": [config.dropout],
            "attention_dropout": [0.0],
            "label_smoothing": config.smoothing,
            "compute_dtype": "bf16" if fast else "fp32",
            "self_attn_backend": "pytorch",
            "log_attention_entropy": False,
        },
    }
    (folder / "eole.yaml").write_text(json.dumps(settings).replace("0.0001", "1.0e-4"))
    command = [sys.executable, "-m", "eole.bin.main", "train", "-config", "eole.yaml"]
    marks, tokens, seconds, first, said = list[Mark](), 0, 0.0, 0.0, []
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            said.append(line)
            if found := re.search(r"bsz: *\d+/ *(\d+)/.*/ *(\d+) tok/s", line):
                tokens, seconds = tokens + int(found[1]), seconds + int(found[1]) / int(found[2])
                marks.append((len(marks) + 1, tokens, seconds))
                first = first or time.time()
    if process.returncode:
        raise RuntimeError("".join(said))
    return marks, first


def matrix_limit(job: Job, folder: Path) -> float:
    config, _, batches = _prepared(job, folder)
    counts = [((b.source != PAD).sum(), b.target_tokens) for b in batches][job.warm_steps :]
    source, target = np.sum(counts, 0).tolist()
    device = torch.device(job.device)
    dtype = torch.bfloat16 if hardware.has_fast_bfloat16(device) else torch.float32
    return limit.best_rate(device, dtype) / (
        3 * limit.forward_operations(config, source / target, 1)
    )


def measure(job: Job, folder: Path) -> dict[str, float]:
    job.train, job.valid = tuple(map(Path, job.train)), tuple(map(Path, job.valid))
    if job.name == "matrix limit":
        return {"rate": matrix_limit(job, folder)}
    entrant = {"tspec": tspec, "eole": eole}.get(job.name, baseline)
    marks, first_update = entrant(job, folder)
    warm, last = next(mark for mark in marks if mark[0] == job.warm_steps), marks[-1]
    result = {
        "rate": (last[1] - warm[1]) / (last[2] - warm[2]),
        "start_up": first_update - job.launched,
    }
    return result | ({"memory": torch.cuda.max_memory_allocated()} if job.device == "cuda" else {})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(Job(**json.loads(sys.argv[1])), Path(scratch))))
