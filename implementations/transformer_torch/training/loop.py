"""From parallel text to a run folder."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from transformer_spec import Config, InputError
from transformer_torch.batching import Batch, Corpus
from transformer_torch.hardware import has_fast_bfloat16
from transformer_torch.model import Dropout, Transformer
from transformer_torch.optimisation import average, learning_rate, make_optimiser, update
from transformer_torch.progress import Display
from transformer_torch.recipe import Recipe
from transformer_torch.run_folder import RunFolder
from transformer_torch.text import read_parallel
from transformer_torch.vocabulary import Vocabulary

_LOG_STEPS = 20
_CHECKPOINT_SHARE = 0.05
"""However short the budget, a checkpoint is written each time this much of it has passed."""


def train(
    train_files: tuple[Path, Path],
    valid_files: tuple[Path, Path],
    out: Path,
    config: Config,
    recipe: Recipe,
    device: torch.device,
) -> None:
    """Nothing is written until all the input has been read and found usable."""
    started, display, run = time.monotonic(), Display(), RunFolder(out)
    run.require_vacant()
    texts = read_parallel(*train_files), read_parallel(*valid_files)
    vocabulary = Vocabulary.learn(itertools.chain(*texts[0]), config.vocab_size)
    if len(vocabulary) < config.vocab_size:
        display.say(f"the text yields {len(vocabulary):,} pieces, not {config.vocab_size:,}")
    config = replace(config, vocab_size=len(vocabulary))

    longest = min(recipe.longest, config.max_length)
    corpora = []
    for files, (sources, targets) in zip((train_files, valid_files), texts, strict=True):
        corpus = Corpus(vocabulary.encode(sources), vocabulary.encode(targets), longest)
        summary = (
            f"{files[0]}, {files[1]}: {len(corpus.pairs):,} usable pairs; left out "
            f"{corpus.empty:,} with an empty side and {corpus.too_long:,} over {longest} tokens"
        )
        if not corpus.pairs:
            raise InputError(summary)
        display.say(summary)
        corpora.append(corpus)

    torch.manual_seed(recipe.seed)
    model = Transformer(config).to(device)
    run.create(config, recipe, vocabulary)
    trainer = Trainer(model, recipe, corpora[1], run, display)
    with display.showing_bar():
        trainer.fit(corpora[0], started)
    trainer.average_checkpoints()


class Trainer:
    """`model.safetensors` always holds the weights with the lowest validation loss so far."""

    def __init__(
        self, model: Transformer, recipe: Recipe, valid: Corpus, run: RunFolder, display: Display
    ) -> None:
        self.model, self.recipe, self.run, self.display = model, recipe, run, display
        self.device = model.embedding.table.device
        self.mixed = recipe.precision == "bfloat16" or (
            recipe.precision == "auto" and has_fast_bfloat16(self.device)
        )
        self.valid = list(valid.batches(recipe.batch_tokens, np.random.default_rng(0)))
        self.best_loss, self.best_origin = math.inf, ""

    def fit(self, corpus: Corpus, started: float) -> None:
        model, recipe = self.model, self.recipe
        self.display.say(
            f"training {sum(p.numel() for p in model.parameters()):,} parameters "
            f"on {self.device} in {'bfloat16' if self.mixed else 'float32'}"
        )
        optimiser = make_optimiser(model.parameters())
        recent: list[tuple[Tensor, int]] = []
        tokens, seconds, spent, saved_at = 0, 0.0, 0.0, 0.0
        clock = time.monotonic()
        for step, batch in enumerate(self._batches(corpus), 1):
            loss = self._loss(batch, model.config.smoothing)
            loss.backward()  # type: ignore[no-untyped-call]
            rate = learning_rate(recipe, model.config.d_model, step, spent)
            update(optimiser, rate)
            recent.append((loss.detach(), batch.target_tokens))
            tokens += batch.target_tokens

            minutes = (time.monotonic() - started) / 60
            spent = max(
                step / (recipe.max_steps or math.inf), minutes / (recipe.max_minutes or math.inf)
            )
            save = (
                spent >= min(1, saved_at + _CHECKPOINT_SHARE) or step % recipe.checkpoint_steps == 0
            )
            if not save and step % _LOG_STEPS:
                continue
            mean = _mean_per_token(recent)
            if not math.isfinite(mean):
                raise InputError(f"the loss is {mean} by step {step}; lower peak_rate")
            seconds += time.monotonic() - clock
            self.run.log(
                step=step, loss=mean, rate=rate, target_tokens=tokens, train_seconds=seconds
            )
            status = f"step {step:,}  loss {mean:.3f}  {tokens / seconds:,.0f} tokens/s"
            self.display.advance(spent, status)
            if save:
                self._checkpoint(step, f"{min(spent, 1):4.0%}  {status}")
                saved_at = spent
            if spent >= 1:
                return
            recent, clock = [], time.monotonic()

    def average_checkpoints(self) -> None:
        """Section 6.1, with the validation loss deciding how many of the last to average."""
        paths = self.run.checkpoints()
        for count in range(2, len(paths) + 1):
            self.model.load_state_dict(average(map(load_file, paths[-count:])))
            loss = self._validate(f"the mean of the last {count} checkpoints")
            self.run.log(averaged=count, valid_loss=loss)
        self.display.say(
            f"{self.run.path} holds {self.best_origin}, with validation loss {self.best_loss:.3f}"
        )

    def _batches(self, corpus: Corpus) -> Iterator[Batch]:
        rng = np.random.default_rng(self.recipe.seed)
        ramp = self.recipe.dropout_ramp_epochs
        for epoch in itertools.count():
            # Text seen only a few times cannot be overfitted yet, and dropout just slows learning.
            for module in self.model.modules():
                if isinstance(module, Dropout) and ramp:
                    module.rate = self.model.config.dropout * min(1, epoch / ramp)
            yield from corpus.batches(self.recipe.batch_tokens, rng)

    def _loss(self, batch: Batch, smoothing: float) -> Tensor:
        source, target = batch.source.to(self.device), batch.target.to(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed):
            return self.model.loss(source, target, smoothing)

    def _checkpoint(self, step: int, status: str) -> None:
        loss = self._validate(f"step {step:,}")
        self.run.save_checkpoint(step, self.model.state_dict(), keep=self.recipe.average)
        self.run.log(valid_step=step, valid_loss=loss)
        self.display.say(f"{status}  validation loss {loss:.3f}")

    @torch.no_grad()
    def _validate(self, origin: str) -> float:
        """The unsmoothed loss per token; the best weights so far are saved."""
        self.model.eval()
        loss = _mean_per_token([(self._loss(b, 0.0), b.target_tokens) for b in self.valid])
        self.model.train()
        if not math.isfinite(loss):
            raise InputError(f"the validation loss is {loss} for {origin}; lower peak_rate")
        if loss < self.best_loss:
            self.best_loss, self.best_origin = loss, origin
            self.run.save_model(self.model.state_dict())
        return loss


def _mean_per_token(losses: list[tuple[Tensor, int]]) -> float:
    return float(sum(loss * count for loss, count in losses)) / sum(count for _, count in losses)
