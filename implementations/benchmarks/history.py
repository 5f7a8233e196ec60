"""`python -m benchmarks.history` makes the table and the pictures of docs/attention.md."""

import json
import subprocess
import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import matplotlib
import torch
import typer
from matplotlib.figure import Figure

from transformer_spec import PRESETS, parameter_count
from transformer_torch import drawing
from transformer_torch.model import MultiHeadAttention
from transformer_torch.recurrent import Cell
from transformer_torch.run_folder import RunFolder
from transformer_torch.scoring import Scorer
from transformer_torch.text import read_pairs
from transformer_torch.translator import Translator

MODELS = {
    "Bahdanau": 'architecture = "bahdanau"',
    "Luong global": 'architecture = "luong"',
    "Luong local-p": 'architecture = "luong"\nwindow = "local-p"',
    "Transformer": '[recipe]\noptimiser = "muon"\nwarmup = 100\npeak_rate = 2e-3',
}
SENTENCE = "私 は 猫 で す 。"
LENGTHS, TOKENS = (16, 32, 64, 128, 256, 512, 1024, 2048), 2048


def train(name: str, data: Path, work: Path, minutes: float) -> RunFolder:
    run = RunFolder(work / name.lower().replace(" ", "-"))
    settings = run.path.with_suffix(".toml")
    settings.write_text(f"[model]\nvocab_size = 4000\n{MODELS[name]}\n")
    command: list[Any] = [sys.executable, "-m", "transformer_spec", "train", "--out", run.path]
    command += ["--config", settings, "--max-minutes", str(minutes)]
    command += ["--train", data / "train.ja", data / "train.en"]
    command += ["--valid", data / "dev.ja", data / "dev.en"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return run


def row(name: str, run: RunFolder, data: Path) -> str:
    translator, scores = Translator.load(run.path), []
    for part in ("dev", "test"):
        sources, references = zip(
            *read_pairs(data / f"{part}.ja", data / f"{part}.en"), strict=True
        )
        scores.append(Scorer("none", quiet=True)(translator.translate(sources), [references]).bleu)
    records = map(json.loads, run.log.read_text("utf-8").splitlines())
    last = [record for record in records if "step" in record][-1]
    return (
        f"| {name} | {parameter_count(translator.model.config) / 1e6:.1f}M "
        f"| {last['target_tokens'] / last['train_seconds']:,.0f} "
        f"| {last['target_tokens'] / 1e6:.2f}M | {scores[0]:.2f} | {scores[1]:.2f} |"
    )


def alignments(runs: dict[str, RunFolder], picture: Path) -> None:
    """Of the Transformer, the last layer's cross-attention as a mean over its heads."""
    with matplotlib.rc_context(drawing.style()):
        figure = Figure(figsize=(11, 3), layout="constrained")
        for axes, (name, run) in zip(figure.subplots(1, len(runs)), runs.items(), strict=True):
            *_, cross = drawing.attention_of(Translator.load(run.path, "cpu"), SENTENCE)[1]
            axes.imshow(cross.weights[-1].mean(0), cmap="Blues", vmin=0, vmax=1)
            axes.set_xticks(range(len(cross.keys)), list(map(drawing.label, cross.keys)))
            axes.set_yticks(range(len(cross.queries)), list(map(drawing.label, cross.queries)))
            axes.set_title(name)
        figure.savefig(picture, dpi=80)


@torch.no_grad()
def layer_times(picture: Path) -> list[str]:
    """One forward pass over the same number of tokens, cut into ever longer sequences."""
    config = PRESETS["small"]
    cell, attention = Cell(config.d_model, config.d_model), MultiHeadAttention(config)
    layers: dict[str, Callable[[torch.Tensor], object]] = {
        "recurrent": lambda x: cell.over(x, torch.zeros_like(x[:, 0])),
        "self-attention": lambda x: attention(x, x, x),
    }
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    lines = [f"| Length | {' | '.join(map(str, LENGTHS))} |", "|---" * (1 + len(LENGTHS)) + "|"]
    for name, layer in layers.items():
        inputs = (torch.randn(TOKENS // length, length, config.d_model) for length in LENGTHS)
        times = [1e6 * min(timeit.repeat(partial(layer, x), number=1)) / TOKENS for x in inputs]
        axes.plot(LENGTHS, times, ".-", label=name)
        lines.append(f"| {name} | {' | '.join(f'{time:.0f}' for time in times)} |")
    axes.set(xscale="log", xlabel="length", ylabel="microseconds a token", ylim=(0, None))
    axes.set_xticks(LENGTHS, list(map(str, LENGTHS)))
    axes.minorticks_off()
    axes.legend()
    figure.savefig(picture, dpi=80)
    return lines


def main(
    data: Annotated[Path, typer.Option(envvar="TSPEC_DATA", exists=True)] = Path("data"),
    work: Annotated[Path, typer.Option(help="Keeps the models.")] = Path("runs/history"),
    pictures: Annotated[Path, typer.Option(exists=True)] = Path("docs"),
    minutes: Annotated[float, typer.Option(help="Of training, for each model.")] = 12,
) -> None:
    work.mkdir(parents=True, exist_ok=True)
    runs = {name: train(name, data / "tanaka", work, minutes) for name in MODELS}
    print("| Model | Parameters | Tokens/s | Target tokens | Validation BLEU | Test BLEU |")
    print("|---" * 6 + "|")
    print(*(row(name, run, data / "tanaka") for name, run in runs.items()), sep="\n")
    alignments(runs, pictures / "alignments.png")
    print("", *layer_times(pictures / "layer-times.png"), sep="\n")


if __name__ == "__main__":
    typer.run(main)
