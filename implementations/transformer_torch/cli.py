"""`tspec train`, `tspec translate` and `tspec evaluate`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from transformer_spec.errors import torch_extra
from transformer_spec.report_file import check_report_path
from transformer_torch.recipe import resolve
from transformer_torch.text import decode_lines, read_parallel

Run = Annotated[Path, Argument(help="A folder written by tspec train.")]
Beam = Annotated[int, Option(min=1, help="Hypotheses kept at each step; 1 is greedy search.")]
Device = Annotated[str | None, Option(help="cpu or cuda; by default a GPU if there is one.")]
Pair = tuple[Path, Path]


def train(
    train: Annotated[Pair, Option(metavar="SRC TGT", help="Training text, plain or .gz.")],
    valid: Annotated[Pair, Option(metavar="SRC TGT", help="Validation text.")],
    out: Annotated[Path, Option(metavar="RUN", help="A new folder for the run.")],
    preset: Annotated[str, Option(help="tiny, small, base or big.")] = "small",
    max_steps: Annotated[int | None, Option(help="Fit the run to this many updates.")] = None,
    max_minutes: Annotated[float | None, Option(help="Fit the run to this much time.")] = None,
    batch_tokens: Annotated[int | None, Option(help="Tokens in an update.")] = None,
    vocab_size: Annotated[int | None, Option(help="Pieces in the joint vocabulary.")] = None,
    seed: Annotated[int | None, Option(help="Seeds the weights, batches and dropout.")] = None,
    config: Annotated[Path | None, Option(help="TOML file of model and recipe settings.")] = None,
    device: Device = None,
) -> None:
    """Train a Transformer on parallel text, one sentence a line."""
    with torch_extra():
        from transformer_torch import hardware, training
    settings = resolve(
        preset,
        config,
        max_steps=max_steps,
        max_minutes=max_minutes,
        batch_tokens=batch_tokens,
        vocab_size=vocab_size,
        seed=seed,
    )
    hardware.keep_freed_memory()
    training.train(train, valid, out, *settings, hardware.choose_device(device))


def translate(run: Run, beam: Beam = 4, device: Device = None) -> None:
    """Translate standard input, one sentence a line, to standard output."""
    with torch_extra():
        from transformer_torch import hardware, translator
    hardware.keep_freed_memory()
    model = translator.Translator.load(run, device)
    lines = model.translate(decode_lines(sys.stdin.buffer, "standard input"), beam=beam)
    sys.stdout.buffer.writelines(f"{line}\n".encode() for line in lines)
    sys.stdout.flush()


def evaluate(
    run: Run,
    test: Annotated[Pair, Option(metavar="SRC REF", help="Source text and its translation.")],
    tokenize: Annotated[str, Option(help="13a, intl, char, zh, or none if tokenised.")] = "13a",
    json_file: Annotated[Path | None, Option("--json", help="Also write the scores here.")] = None,
    beam: Beam = 4,
    device: Device = None,
) -> None:
    """Translate a test set and score it with sacreBLEU's BLEU and chrF."""
    with torch_extra():
        from transformer_torch import hardware, scoring, translator
    check_report_path(json_file, "bleu")
    scorer = scoring.Scorer(tokenize)
    sources, references = read_parallel(*test)
    hardware.keep_freed_memory()
    hypotheses = translator.Translator.load(run, device).translate(sources, beam=beam)
    scores = scorer(hypotheses, [references])
    print(f"BLEU {scores.bleu:.2f}  {scores.signature}")
    print(f"chrF {scores.chrf:.2f}  {scores.chrf_signature}")
    if json_file:
        json_file.write_text(json.dumps(asdict(scores), indent=2) + "\n", encoding="utf-8")
