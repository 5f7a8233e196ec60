"""The training loop."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from transformer_spec import InputError
from transformer_torch import storage
from transformer_torch.architectures import Model, build
from transformer_torch.pairing import Files
from transformer_torch.recipe import peak_rate
from transformer_torch.run_folder import RunFolder, Series
from transformer_torch.training import state
from transformer_torch.training.corpus import Batch, Corpus
from transformer_torch.training.display import Display
from transformer_torch.training.gradients import Gradients
from transformer_torch.training.monitor import Monitor
from transformer_torch.training.optimisation import average, learning_rate, make_optimisers, update
from transformer_torch.training.team import Team

_LOG_STEPS, _FIRST_LOGS = 20, (1, 2, 4, 8, 16)
CHECKPOINT_SHARE = 0.05
"""A checkpoint is due each time this much of the budget has passed, and 20 updates."""
_SAVE_MINUTES = 10
"""The most work that a crash can lose."""


class Trainer:
    """`model.safetensors` always holds the weights with the lowest validation loss so far."""

    def __init__(
        self, run: RunFolder, valid_files: Files, team: Team, display: Display, started: float
    ) -> None:
        settings = run.settings()
        self.run, self.team, self.display, self.recipe = run, team, display, settings.recipe
        self.corpus, self.valid = (
            Corpus(run.corpus / name, settings.longest) for name in ("train", "valid")
        )
        torch.manual_seed(self.recipe.seed)
        self.model = build(settings.model).to(team.device)
        self.optimisers = make_optimisers(self.model, self.recipe)
        self.gradients = Gradients(self.model, self.recipe, team, display.say)
        self.progress = state.restore(
            run, self.model, self.optimisers, display.say, self._beats_guessing
        )
        self.monitor = Monitor(run, valid_files, str(team.device), display)
        self._epoch = started - 60 * self.progress.minutes
        """When the run would have started, had it never stopped."""

    def fit(self) -> None:
        self.team.largest(0)  # Every member has read the folder before it changes.
        try:
            if self.team.leads:
                self._recover_best()
            self._fit()
        except state.Diverged as error:
            self.run.diverged.touch()
            rate = peak_rate(self.recipe, self.model.config.d_model)
            raise InputError(
                f"{error}; lower peak_rate from {rate:.3g}, in [recipe] of --config, "
                "and the same command continues"
            ) from error

    def _recover_best(self) -> None:
        """Replace lost or damaged weights by the best that the folder still holds."""
        progress = self.progress
        if progress.best_loss == math.inf and not self.run.weights.exists():
            return
        try:
            best = self.run.best_model(self.model.config).to(self.team.device)
        except InputError as error:
            self.display.say(str(error))
        else:
            # A run that goes back past its best weights must not replace them by worse ones.
            if self.run.diverged.exists() and (loss := self._loss(best)) < progress.best_loss:
                progress.best_loss, progress.best_origin = loss, "weights from before it diverged"
            return
        progress.best_loss = math.inf
        self._validate(self.model, f"step {progress.step:,}")
        model = build(self.model.config).to(self.team.device)
        for path in self._whole_checkpoints():
            model.load_state_dict(storage.load_tensors(path)[0])
            self._validate(model, f"step {Series.step(path):,}")
        if progress.finished:
            self._average_checkpoints()
        self.run.log.touch()
        self._save()
        self.display.say(f"restored {self.run.weights} from {progress.best_origin}")

    def _fit(self) -> None:
        progress = self.progress
        if progress.finished and self._spent(progress.step, progress.minutes) >= 1:
            self.display.say(
                f"{self.run.path} finished at step {progress.step:,}; "
                "a larger --max-steps or --max-minutes extends it"
            )
            return
        self.display.say(self._opening())
        progress.finished = False
        if not self.team.leads:
            self._train()
            return
        with self.monitor.recording(progress):
            self.run.states.rewind(progress.step)
            self.run.checkpoints.rewind(progress.step)
            if 0 < progress.step == progress.checkpoint_step:
                self._checkpoint()
            self._train()
            if progress.checkpoint_step < progress.step:  # The budget was cut since it stopped.
                self._checkpoint()
            for count, loss in self._average_checkpoints().items():
                self.monitor.log(averaged=count, valid_loss=loss)
            self.monitor.finished()
            progress.finished = True
            self._save()

    def _opening(self) -> str:
        parts = [
            f"training {sum(p.numel() for p in self.model.parameters()):,} parameters "
            f"on {self.team.device} in {'bfloat16' if self.gradients.mixed else 'float32'}"
        ]
        if self.team.size > 1:
            parts.append(f"{self.team.size} processes")
        if self.progress.step:
            parts.append(f"from step {self.progress.step:,}")
        return ", ".join(parts)

    def _train(self) -> None:
        progress, recipe, team = self.progress, self.recipe, self.team
        if team.device.type == "cuda":
            self.gradients.piece_tokens = progress.piece_tokens or self.gradients.piece_tokens
            self.gradients.within_memory(self.corpus.worst(recipe.batch_tokens // team.size), 1)
        batches, recent = self._batches(), list[tuple[Tensor, int]]()
        clock, saved_at = time.monotonic(), progress.minutes
        with _deferred_signals() as received:
            while (spent := self._spent(progress.step, progress.minutes)) < 1:
                batch = next(batches)
                progress.step += 1
                seeds = np.random.SeedSequence([recipe.seed, progress.step, team.rank])
                torch.manual_seed(int(seeds.generate_state(1)[0]))
                recent.append((self.gradients.compute(batch), batch.target_tokens))
                rate = learning_rate(recipe, self.model.config.d_model, progress.step, spent)
                update(self.optimisers, rate)
                progress.target_tokens += batch.target_tokens

                minutes = (time.monotonic() - self._epoch) / 60
                progress.minutes, stop = team.largest(minutes, max(received, default=0))
                checkpoint = self._checkpoint_is_due()
                save = checkpoint or stop or progress.minutes > saved_at + _SAVE_MINUTES
                if not save and progress.step % _LOG_STEPS and progress.step not in _FIRST_LOGS:
                    continue
                self._report(recent, rate, clock)
                if checkpoint:
                    progress.checkpoint_step = progress.step
                    progress.checkpoint_minutes = progress.minutes
                if save and team.leads:
                    self._save()
                    saved_at = progress.minutes
                if checkpoint and team.leads:
                    self._checkpoint()
                if stop:
                    team.largest(0)
                    self.display.say(f"saved at step {progress.step:,}; the same command continues")
                    raise SystemExit(128 + int(stop))
                recent, clock = [], time.monotonic()

    def _spent(self, step: int, minutes: float) -> float:
        recipe = self.recipe
        return max(
            step / (recipe.max_steps or math.inf), minutes / (recipe.max_minutes or math.inf)
        )

    def _checkpoint_is_due(self) -> bool:
        progress = self.progress
        last = self._spent(progress.checkpoint_step, progress.checkpoint_minutes)
        spent = self._spent(progress.step, progress.minutes)
        apart = progress.step - progress.checkpoint_step >= _LOG_STEPS
        due = spent >= 1 or (apart and spent >= last + CHECKPOINT_SHARE)
        return due or progress.step % self.recipe.checkpoint_steps == 0

    def _batches(self) -> Iterator[Batch]:
        progress, ramp = self.progress, self.recipe.dropout_ramp_epochs
        while True:
            # Text seen only a few times cannot be overfitted yet, and dropout just slows learning.
            if ramp:
                share = min(1, progress.epoch / ramp)
                self.gradients.set_dropout(self.model.config.dropout * share)
            rng = np.random.default_rng([self.recipe.seed, progress.epoch])
            plan = self.corpus.plan(self.recipe.batch_tokens, rng)
            for pairs in plan[progress.batches_of_epoch :]:
                progress.batches_of_epoch += 1
                yield self.corpus.batch(pairs)
            progress.epoch, progress.batches_of_epoch = progress.epoch + 1, 0

    def _report(self, recent: list[tuple[Tensor, int]], rate: float, since: float) -> None:
        """The one place where the host waits for the device."""
        progress = self.progress
        loss = float(sum(mean * count for mean, count in recent)) / sum(n for _, n in recent)
        if not math.isfinite(loss):
            raise state.Diverged(f"the loss is {loss} by step {progress.step}")
        progress.train_seconds += time.monotonic() - since
        if self.team.leads:
            self.monitor.trained(loss, rate, self._spent(progress.step, progress.minutes))

    def _save(self) -> None:
        self.progress.piece_tokens = self.gradients.piece_tokens
        state.save(self.run, self.model, self.optimisers, self.progress)
        self.run.diverged.unlink(missing_ok=True)

    def _checkpoint(self) -> None:
        """It follows the saving of the state, so a run that resumes there repeats it."""
        step = self.progress.step
        loss = self._validate(self.model, f"step {step:,}")
        self.run.checkpoints.save(step, self.model.state_dict(), keep=self.recipe.average)
        self.monitor.validated(loss)

    def _whole_checkpoints(self) -> list[Path]:
        paths = []
        for path in self.run.checkpoints.paths():
            try:
                storage.load_tensors(path)
                paths.append(path)
            except InputError as error:
                self.display.say(str(error))
        return paths

    def _average_checkpoints(self) -> dict[int, float]:
        """Section 6.1, with the validation loss of each count deciding how many to average."""
        paths, losses = self._whole_checkpoints(), {}
        model = build(self.model.config).to(self.team.device)
        for count in range(2, len(paths) + 1):
            model.load_state_dict(average(storage.load_tensors(p)[0] for p in paths[-count:]))
            losses[count] = self._validate(model, f"the mean of the last {count} checkpoints")
        return losses

    def _validate(self, model: Model, origin: str) -> float:
        """Its loss; the best weights so far are saved."""
        loss = self._loss(model)
        if not math.isfinite(loss):
            raise state.Diverged(f"the validation loss is {loss} for {origin}")
        if loss < self.progress.best_loss:
            storage.save_tensors(self.run.weights, model.state_dict())
            self.progress.best_loss, self.progress.best_origin = loss, origin
        return loss

    def _beats_guessing(self) -> bool:
        return self._loss(self.model) < math.log(self.model.config.vocab_size)

    @torch.no_grad()
    def _loss(self, model: Model) -> float:
        """Per token of the validation text, unsmoothed."""
        model.eval()
        total, tokens = torch.zeros((), device=self.team.device), 0
        for pairs in self.valid.plan(self.recipe.batch_tokens, np.random.default_rng(0)):
            batch = self.valid.batch(pairs)
            with torch.compiler.set_stance("force_eager"):
                total += sum(self.gradients.losses(model, batch, 0.0))
            tokens += batch.target_tokens
        model.train()
        return float(total) / tokens


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are noted, for the loop to act on between updates."""
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
