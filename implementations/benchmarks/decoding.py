"""One entrant's translation, from text to text.

Each entrant imports only what it needs, so that its start-up and memory are its own.
"""

import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformer_torch.memory import keep_freed_memory
from transformer_torch.scoring import Scorer
from transformer_torch.text import read_pairs
from transformer_torch.vocabulary import Vocabulary

Job = SimpleNamespace
Translate = Callable[[list[str]], list[str]]

_EXTRA_LENGTH, _ALPHA = 50, 0.6


@contextmanager
def tspec(job: Job, _: Vocabulary) -> Iterator[Translate]:
    """The command, through its pipes."""
    options = ["--beam", str(job.beam), "--batch-size", str(job.batch), "--device", "cpu"]
    command = [sys.executable, "-m", "transformer_spec", "translate", job.run, *options]
    command += [f"--{flag}" for flag in job.name.split()[1:]]
    pipe = subprocess.PIPE
    with (
        subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe) as process,
        ThreadPoolExecutor(1) as writer,
    ):
        assert process.stdin
        assert process.stdout
        send, answers = process.stdin.write, open(process.stdout.fileno(), "rb", closefd=False)  # noqa: SIM115

        def translate(lines: list[str]) -> list[str]:
            writer.submit(send, "".join(f"{line}\n" for line in lines).encode())
            return [next(answers).decode().rstrip("\n") for _ in lines]

        yield translate


@contextmanager
def translator(job: Job, _: Vocabulary) -> Iterator[Translate]:
    from transformer_torch.translator import Translator

    model = Translator.load(job.run, "cpu")
    yield lambda lines: model.translate(lines, beam=job.beam, batch_size=job.batch)


def _limit(job: Job, sources: list[list[int]]) -> int:
    """A peer has one limit for all. Where that is always reached, it gets the mean of ours."""
    if job.warming:
        return 4
    lengths = [len(ids) for ids in sources]
    return _EXTRA_LENGTH + (max(lengths) if job.model["steps"] else sum(lengths) // len(lengths))


@contextmanager
def ctranslate2(job: Job, vocabulary: Vocabulary) -> Iterator[Translate]:
    # Its converters would import PyTorch and Transformers, which its users need not have.
    sys.modules.update(torch=None, transformers=None)  # type: ignore[call-overload]
    import ctranslate2

    keep_freed_memory()
    kind = "int8" if job.name.endswith("int8") else "float32"
    model = ctranslate2.Translator(
        job.exported, compute_type=kind, inter_threads=job.workers, intra_threads=job.threads
    )
    pieces = vocabulary.pieces(range(len(vocabulary)))
    ids = {piece: number for number, piece in enumerate(pieces)}

    def translate(lines: list[str]) -> list[str]:
        sources = vocabulary.encode(lines)
        results = model.translate_batch(
            [[pieces[token] for token in source[:-1]] for source in sources],
            max_batch_size=job.batch,
            beam_size=job.beam,
            length_penalty=_ALPHA,
            max_decoding_length=_limit(job, sources),
        )
        return [vocabulary.decode([ids[p] for p in result.hypotheses[0]]) for result in results]

    yield translate


@contextmanager
def huggingface(job: Job, vocabulary: Vocabulary) -> Iterator[Translate]:
    """With sorted batches, freed memory kept, and bfloat16 where it is fast."""
    import torch

    from benchmarks.marian import as_marian
    from transformer_torch.hardware import has_fast_bfloat16
    from transformer_torch.run_folder import RunFolder

    keep_freed_memory()
    fast = has_fast_bfloat16(torch.device("cpu"))
    ours: Any = RunFolder(Path(job.run)).load()[0]
    model = as_marian(ours).to(torch.bfloat16 if fast else torch.float32)
    search = {"num_beams": job.beam, "length_penalty": _ALPHA} if job.beam > 1 else {}

    @torch.inference_mode()
    def generate(ids: Any, limit: int) -> Any:
        found = model.generate(ids, attention_mask=ids > 0, max_new_tokens=limit, **search)  # type: ignore[operator]
        return found.tolist()

    yield _in_sorted_batches(job, vocabulary, generate)


@contextmanager
def careful(job: Job, vocabulary: Vocabulary) -> Iterator[Translate]:
    from benchmarks.recurrent_baseline import RecurrentBaseline
    from transformer_torch.run_folder import RunFolder

    ours, _ = RunFolder(Path(job.run)).load()
    model = RecurrentBaseline(ours.config).eval()
    model.adopt(ours.state_dict())
    yield _in_sorted_batches(
        job, vocabulary, lambda ids, _: model.search(ids, job.beam, _ALPHA, _EXTRA_LENGTH)
    )


def _in_sorted_batches(
    job: Job, vocabulary: Vocabulary, generate: Callable[[Any, int], list[list[int]]]
) -> Translate:
    import torch
    from torch.nn.utils.rnn import pad_sequence

    def translate(lines: list[str]) -> list[str]:
        sources, results = vocabulary.encode(lines), [""] * len(lines)
        order = sorted(range(len(lines)), key=lambda index: len(sources[index]))
        for start in range(0, len(order), job.batch):
            places = order[start : start + job.batch]
            batch = [sources[index] for index in places]
            ids = pad_sequence(list(map(torch.tensor, batch)), batch_first=True)
            for index, row in zip(places, generate(ids, _limit(job, batch)), strict=True):
                results[index] = vocabulary.decode(row)
        return results

    return translate


def measure(job: Job) -> dict[str, float]:
    """The work is the references' tokens, or the forced lengths, and so the same for everyone."""
    vocabulary = Vocabulary(Path(job.run, "tokenizer.model").read_bytes())
    pairs = itertools.islice(itertools.cycle(read_pairs(*map(Path, job.text))), job.sentences)
    lines, references = map(list, zip(*pairs, strict=True))
    source_tokens = sum(map(len, vocabulary.encode(lines)))
    tokens = sum(map(len, vocabulary.encode(references)))
    if not job.model["steps"]:
        tokens = source_tokens + _EXTRA_LENGTH * len(lines)
    if job.name == "matrix limit":
        return {"rate": tokens / _least_seconds(job, source_tokens, tokens)}
    entrants = {
        "tspec": tspec,
        "Translator": translator,
        "ctranslate2": ctranslate2,
        "huggingface": huggingface,
        "careful": careful,
    }
    with entrants[job.name.split()[0]](job, vocabulary) as translate:
        job.warming = False
        translate(lines[:1])
        start_up = time.time() - job.launched
        if job.batch > 1:
            job.warming = not job.model["steps"]
            translate(lines[:1] * (job.batch + 1))
            job.warming = False
        calls = [lines] if job.batch > 1 else [[line] for line in lines]
        start = time.perf_counter()
        translations = [line for call in calls for line in translate(call)]
        result = {"rate": tokens / (time.perf_counter() - start), "start_up": start_up}
    return result | (
        {"bleu": Scorer(quiet=True)(translations, [references]).bleu} if job.scored else {}
    )


def _least_seconds(job: Job, source_tokens: int, tokens: int) -> float:
    import torch

    from benchmarks import limit
    from transformer_torch.run_folder import RunFolder

    config = RunFolder(Path(job.run)).settings().model
    operations = limit.forward_operations(config, source_tokens, tokens * job.beam)
    return operations / limit.best_rate(torch.device("cpu"), torch.float32)


if __name__ == "__main__":
    print(json.dumps(measure(Job(**json.loads(sys.argv[1])))))
