"""`tspec train`, `tspec translate` and `tspec evaluate`."""

import io
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

from transformer_spec.errors import InputError, extras
from transformer_torch.memory import keep_freed_memory
from transformer_torch.pairing import require_two_sides
from transformer_torch.recipe import resolve
from transformer_torch.text import read_pairs, windows

Run = Annotated[Path, Argument(help="A folder written by tspec train.")]
Beam = Annotated[int, Option(min=1, help="Hypotheses kept at each step; 1 is greedy search.")]
Device = Annotated[str | None, Option(help="cpu or cuda; by default a GPU if there is one.")]
Alpha = Annotated[float, Option(help="The length penalty's exponent; more gives longer output.")]
StopEarly = Annotated[
    bool | None, Option(help="Stop when a finished translation leads; by default with --int8.")
]
BatchSize = Annotated[int | None, Option(min=1, help="The most sentences searched at once.")]
Int8 = Annotated[
    bool, Option("--int8", help="Quantise for the CPU: faster, and slightly different.")
]
Split = Annotated[bool, Option(help="Translate a paragraph sentence by sentence.")]
Pair = tuple[Path, Path]


def train(
    train: Annotated[Pair, Option(metavar="SRC TGT", help="Training text, plain or .gz.")],
    valid: Annotated[Pair, Option(metavar="SRC TGT", help="Validation text.")],
    out: Annotated[
        Path, Option(metavar="RUN", help="The run's folder: a new one, or one to continue.")
    ],
    preset: Annotated[str, Option(help="tiny, small, base or big.")] = "small",
    max_steps: Annotated[int | None, Option(help="Fit the run to this many updates.")] = None,
    max_minutes: Annotated[float | None, Option(help="Fit the run to this much time.")] = None,
    batch_tokens: Annotated[int | None, Option(help="Tokens in an update.")] = None,
    vocab_size: Annotated[int | None, Option(help="Pieces in the joint vocabulary.")] = None,
    architecture: Annotated[
        str | None, Option(help="transformer (the default), bahdanau or luong.")
    ] = None,
    seed: Annotated[int | None, Option(help="Seeds the weights, batches and dropout.")] = None,
    config: Annotated[Path | None, Option(help="TOML file of model and recipe settings.")] = None,
    device: Device = None,
) -> None:
    """Train a model on parallel text, one sentence a line."""
    with extras():
        from transformer_torch.training import start, team
    request = resolve(
        preset,
        config,
        max_steps=max_steps,
        max_minutes=max_minutes,
        batch_tokens=batch_tokens,
        vocab_size=vocab_size,
        architecture=architecture,
        seed=seed,
    )
    keep_freed_memory()
    with team.joined(device) as members:
        start.train(train, valid, out, request, members)


def translate(
    run: Run,
    beam: Beam = 4,
    alpha: Alpha = 0.6,
    n_best: Annotated[
        int | None, Option(min=1, help="Write JSON lines of this many, with scores.")
    ] = None,
    stop_early: StopEarly = None,
    batch_size: BatchSize = None,
    split: Split = True,
    int8: Int8 = False,
    device: Device = None,
) -> None:
    """Translate each line of standard input to standard output."""
    with extras():
        from transformer_torch import translator
    options: dict[str, Any] = {
        "beam": beam,
        "alpha": alpha,
        "stop_early": stop_early,
        "batch_size": batch_size,
        "split": split,
    }
    keep_freed_memory()
    model = translator.Translator.load(run, device, int8=int8)
    for number, lines in windows(cast(io.BufferedIOBase, sys.stdin.buffer), "standard input"):
        for found in model.n_best(lines, n_best or 1, first_line=number, **options):
            records = [option._asdict() for option in found]
            line = json.dumps(records, ensure_ascii=False) if n_best else found[0].text
            sys.stdout.buffer.write(f"{line}\n".encode())
        sys.stdout.flush()


def evaluate(
    run: Run,
    test: Annotated[Pair, Option(metavar="SRC REF", help="Source text and its translation.")],
    tokenize: Annotated[
        str | None, Option(help="13a (char without spaces), intl, zh, or none if tokenised.")
    ] = None,
    json_file: Annotated[Path | None, Option("--json", help="Also write the scores here.")] = None,
    beam: Beam = 4,
    alpha: Alpha = 0.6,
    stop_early: StopEarly = None,
    batch_size: BatchSize = None,
    split: Split = True,
    int8: Int8 = False,
    device: Device = None,
) -> None:
    """Translate a test set and score it with sacreBLEU's BLEU and chrF."""
    with extras():
        from transformer_torch import scoring, translator
    scoring.check_scores_path(json_file)
    scorer = scoring.Scorer(tokenize)
    pairs = list(read_pairs(*test))
    require_two_sides(test, pairs)
    sources, references = zip(*pairs, strict=True)
    keep_freed_memory()
    model = translator.Translator.load(run, device, int8=int8)
    hypotheses = model.translate(
        sources, beam=beam, alpha=alpha, stop_early=stop_early, batch_size=batch_size, split=split
    )
    scores = scorer(hypotheses, [references])
    print(f"BLEU {scores.bleu:.2f}  {scores.signature}")
    print(f"chrF {scores.chrf:.2f}  {scores.chrf_signature}")
    if json_file:
        json_file.write_text(json.dumps(asdict(scores), indent=2) + "\n", encoding="utf-8")


def attend(
    run: Run,
    sentence: Annotated[str, Argument(help="The sentence to translate.")],
    out: Annotated[Path, Option(metavar="FILE.png", help="The picture: .png, .svg or .pdf.")],
) -> None:
    """Translate a sentence, and draw the attention of every layer and head."""
    with extras():
        from transformer_torch import drawing, seal, storage, translator

        if (suffix := out.suffix.lower()) not in (".png", ".svg", ".pdf"):
            raise InputError(f"{out}: name the picture .png, .svg or .pdf")
        if not out.parent.is_dir():
            raise InputError(f"{out.parent}: no such folder")
        seal.require_replaceable(out)
        translation, kinds = drawing.attention_of(translator.Translator.load(run, "cpu"), sentence)
        storage.write(out, [drawing.draw(kinds, suffix[1:])])
    print(translation)


def export(
    run: Run, out: Annotated[Path, Option(metavar="DIR", help="A new folder for the model.")]
) -> None:
    """Write a CTranslate2 model, after checking it against this one."""
    with extras():
        from transformer_torch import export, run_folder
    difference = export.export(*run_folder.RunFolder(run).load(), out)
    print(f"wrote {out}; its log-probabilities are within {difference:.1g} of ours")
