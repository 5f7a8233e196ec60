"""What a run shows of itself: the log, TensorBoard, sample translations and the learning curve."""

import io
import itertools
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter

from transformer_torch import storage
from transformer_torch.pairing import Files
from transformer_torch.run_folder import RunFolder
from transformer_torch.scoring import Scorer
from transformer_torch.text import read_pairs, shown
from transformer_torch.training.corpus import is_overlong
from transformer_torch.training.display import Display
from transformer_torch.training.state import Progress
from transformer_torch.translator import Translator

_SCORED, _SHOWN = 500, 3
_LEAST_PAUSE, _PAUSE_FACTOR = 60, 50
"""BLEU and the picture wait this many seconds, and this many times as long as they last took."""


class Monitor:
    _progress: Progress
    _board: SummaryWriter

    def __init__(self, run: RunFolder, valid_files: Files, device: str, display: Display) -> None:
        self._run, self._device, self._display = run, device, display
        longest = run.settings().longest
        usable = (
            pair
            for pair in read_pairs(*valid_files)
            if pair[0] and not any(is_overlong(side, longest) for side in pair)
        )
        self._pairs = list(itertools.islice(usable, _SCORED))
        self._next_look, self._status = time.monotonic() + _LEAST_PAUSE, ""

    @contextmanager
    def recording(self, progress: Progress) -> Iterator[None]:
        """What was recorded after `progress` is taken back, since it will happen again."""
        self._progress, log = progress, self._run.log
        log.touch()
        written = log.read_bytes()
        kept = b"".join(_whole_lines(written[: progress.log_bytes]))
        if written.startswith(kept):  # This takes no room on a full disk.
            os.truncate(log, len(kept))
        else:
            storage.write(log, [kept])
        self._board = SummaryWriter(self._run.path / "tensorboard", purge_step=progress.step + 1)
        with self._board, self._display.showing_bar():
            yield

    def log(self, **record: float) -> None:
        with self._run.log.open("a", encoding="utf-8") as log:
            print(json.dumps(record), file=log)

    def trained(self, loss: float, rate: float, spent: float) -> None:
        progress = self._progress
        tokens, seconds = progress.target_tokens, progress.train_seconds
        self.log(
            step=progress.step, loss=loss, rate=rate, target_tokens=tokens, train_seconds=seconds
        )
        self._plot("train", loss=loss, rate=rate, tokens_per_second=tokens / seconds)
        status = f"step {progress.step:,}  loss {loss:.3f}  {tokens / seconds:,.0f} tokens/s"
        self._display.advance(spent, status)
        self._status = f"{min(spent, 1):4.0%}  {status}  "

    def validated(self, loss: float) -> None:
        self._display.say(f"{self._status}validation loss {loss:.3f}")
        self.log(valid_step=self._progress.step, valid_loss=loss)
        self._plot("valid", loss=loss)
        if time.monotonic() > self._next_look:
            self._look()

    def finished(self) -> None:
        self._look()
        self._display.say(
            f"{self._run.path} holds {self._progress.best_origin}, "
            f"with validation loss {self._progress.best_loss:.3f}"
        )

    def _plot(self, group: str, **values: float) -> None:
        for name, value in values.items():
            self._board.add_scalar(f"{group}/{name}", value, self._progress.step)

    def _look(self) -> None:
        """Translate with the best weights so far, and draw the curve."""
        started, translator = time.monotonic(), Translator.load(self._run.path, self._device)
        sources, references = zip(*self._pairs, strict=True)
        translations = translator.translate(sources, beam=1, say=lambda _: None)
        bleu = Scorer(quiet=True)(translations, [references]).bleu
        self._display.say(f"      greedy BLEU {bleu:.2f} on {len(sources):,} validation sentences")
        for source, translation in zip(sources[:_SHOWN], translations, strict=False):
            self._display.say(f"      {shown(source)}\n   -> {shown(translation)}")
        self.log(bleu_step=self._progress.step, valid_bleu=bleu)
        self._plot("valid", bleu=bleu)
        storage.write(self._run.path / "curve.png", [_curve(self._run.log.read_bytes())])
        now = time.monotonic()
        self._next_look = now + max(_LEAST_PAUSE, _PAUSE_FACTOR * (now - started))


def _whole_lines(log: bytes) -> Iterator[bytes]:
    """A crash of the machine can tear any line, or fill it with NUL."""
    for line in io.BytesIO(log):
        try:
            record = json.loads(line.decode())
        except (ValueError, RecursionError):
            continue
        if isinstance(record, dict) and line.endswith(b"\n"):
            yield line


def _curve(log: bytes) -> bytes:
    records = [json.loads(line) for line in _whole_lines(log)]
    figure = Figure(figsize=(10, 4), layout="constrained")
    losses, scores = figure.subplots(1, 2, sharex=True)
    for axes, step, name, style, label in (
        (losses, "step", "loss", "-", "training, smoothed"),
        (losses, "valid_step", "valid_loss", ".-", "validation"),
        (scores, "bleu_step", "valid_bleu", ".-", "best weights so far, greedy"),
    ):
        points = [record for record in records if step in record and name in record]
        axes.plot([p[step] for p in points], [p[name] for p in points], style, label=label)
    for axes, title in ((losses, "loss per token"), (scores, "validation BLEU")):
        axes.set(title=title, xlabel="update")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(picture := io.BytesIO(), format="png", dpi=100)
    return picture.getvalue()
