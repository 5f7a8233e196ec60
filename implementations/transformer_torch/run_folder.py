"""The folder that training writes and translation reads."""

import json
import operator
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import filelock
from torch import Tensor

from transformer_spec import UNKNOWN, Config, InputError
from transformer_torch import capacity, storage
from transformer_torch.architectures import Model, build
from transformer_torch.recipe import Recipe
from transformer_torch.text import normalise
from transformer_torch.training.corpus import Corpus
from transformer_torch.training_lines import SAMPLE_LINES, TrainingLines
from transformer_torch.vocabulary import Vocabulary

FORMAT_VERSION = 3


@dataclass(frozen=True)
class Settings:
    """What `config.json` holds. Version 1 has only the first two, and cannot be continued."""

    model: Config
    recipe: Recipe
    requested_vocab_size: int | None = None
    texts: Mapping[str, str] | None = None
    """The SHA-256 of the training pairs and of the validation pairs."""
    tokenizer_sha256: str | None = None

    @property
    def longest(self) -> int:
        """The most tokens in a sentence that the model was trained on."""
        return min(self.recipe.longest, self.model.max_length)


class Series:
    """Files of tensors in one folder, numbered by their step."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}.safetensors"

    @staticmethod
    def step(path: Path) -> int:
        return int(path.stem.removeprefix("step-"))

    def paths(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob(f"step-{'[0-9]' * 8}.safetensors"))

    def save(
        self, step: int, tensors: Mapping[str, Tensor], keep: int, notes: object = None
    ) -> None:
        self.folder.mkdir(exist_ok=True)
        storage.save_tensors(self.path(step), tensors, notes)
        for old in self.paths()[:-keep]:
            old.unlink()

    def rewind(self, step: int) -> None:
        """Remove what was written after `step`, and what a killed process left unfinished."""
        later = [path for path in self.paths() if path > self.path(step)]
        for path in (*later, *self.folder.glob(".*.partial")):
            path.unlink()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.json"
        self.tokenizer = path / "tokenizer.model"
        self.weights = path / "model.safetensors"
        self.lines = path / "lines.json"
        self.log = path / "log.jsonl"
        self.diverged = path / ".diverged"
        """It exists from a loss that is not finite until the run has got going again."""
        self.corpus = path / "corpus"
        self.checkpoints = Series(path / "checkpoints")
        self.states = Series(path / "resume")

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Hold the folder against other trainers. One that never got its settings is cleared."""
        existed = self.path.exists()
        if self.config.exists():
            self.settings()
        elif existed and not self._is_vacant():
            raise InputError(f"{self.path} exists and is not an empty folder; choose another --out")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"another process is training in {self.path}") from None
        if not self.config.exists():
            (self.path / ".preparing").touch()
        try:
            yield
        finally:
            lock.release()
            if not self.config.exists():
                shutil.rmtree(self.corpus, ignore_errors=True)
                for name in (self.tokenizer.name, self.lines.name, ".lock", ".preparing"):
                    (self.path / name).unlink(missing_ok=True)
                if not existed:
                    self.path.rmdir()

    def _is_vacant(self) -> bool:
        """A process that was killed while it read the text leaves its mark."""
        names = {path.name for path in self.path.iterdir()} if self.path.is_dir() else {"a file"}
        return ".preparing" in names or names <= {".lock"}

    def save_settings(self, settings: Settings) -> None:
        record = {"format_version": FORMAT_VERSION, **asdict(settings)}
        storage.write(self.config, [json.dumps(record, indent=2).encode(), b"\n"])
        (self.path / ".preparing").unlink(missing_ok=True)

    def settings(self) -> Settings:
        with storage.reading(self.config):
            record = json.loads(self.config.read_bytes())
            if record["format_version"] not in range(1, FORMAT_VERSION + 1):
                raise ValueError(
                    f"its format is version {record['format_version']}, "
                    f"and this release reads up to version {FORMAT_VERSION}"
                )
            return Settings(
                Config(**record["model"]),
                Recipe(**record["recipe"]),
                record.get("requested_vocab_size"),
                dict(texts) if (texts := record.get("texts")) else None,
                record.get("tokenizer_sha256"),
            )

    def vocabulary(self, settings: Settings) -> Vocabulary:
        with storage.reading(self.tokenizer):
            vocabulary = Vocabulary(self.tokenizer.read_bytes())
            if len(vocabulary) != (size := settings.model.vocab_size):
                raise ValueError(f"it has {len(vocabulary)} pieces, and the model {size}")
            if not self._was_trained_with(vocabulary, settings):
                raise ValueError("it is not the tokenizer that this model was trained with")
        return vocabulary

    def _was_trained_with(self, vocabulary: Vocabulary, settings: Settings) -> bool:
        if settings.tokenizer_sha256:
            return vocabulary.sha256 == settings.tokenizer_sha256
        # Another tokenizer reads the stored ids as text that it would itself cut differently.
        stored = [ids for pair in self._sample(settings, 100) for ids in pair if UNKNOWN not in ids]
        again = vocabulary.encode(list(map(vocabulary.decode, stored)))
        return sum(map(operator.eq, stored, again)) >= 0.9 * len(stored)

    def training_lines(self, settings: Settings, vocabulary: Vocabulary) -> TrainingLines:
        """As recorded; a run from before the record was kept is measured on its tokenised text."""
        if not self.lines.exists():
            return self.measure_lines(settings, vocabulary)
        with storage.reading(self.lines):
            return TrainingLines.from_json(self.lines.read_bytes())

    def measure_lines(self, settings: Settings, vocabulary: Vocabulary) -> TrainingLines:
        pairs = self._sample(settings, SAMPLE_LINES)
        lines = [normalise(vocabulary.decode(source)) for source, _ in pairs]
        return TrainingLines.of(lines) if lines else TrainingLines()

    def _sample(self, settings: Settings, count: int) -> list[tuple[list[int], list[int]]]:
        folder = self.corpus / "train"
        return Corpus(folder, settings.longest).sample(count) if Corpus.is_whole(folder) else []

    def load(self) -> tuple[Model, Vocabulary]:
        if not self.path.is_dir():
            raise InputError(f"{self.path} is not a run folder: there is no such folder")
        for file in (self.config, self.tokenizer):
            if not file.is_file():
                raise InputError(f"{self.path} is not a run folder: it has no {file.name}")
        settings = self.settings()
        capacity.require_room_to_translate(settings.model)
        vocabulary = self.vocabulary(settings)
        try:
            return self.best_model(settings.model), vocabulary
        except InputError as error:
            if not self.states.paths():
                raise
            raise InputError(
                f"{error}; repeat the run's `tspec train` command to restore it"
            ) from error

    def best_model(self, config: Config) -> Model:
        weights, _ = storage.load_tensors(self.weights)
        with storage.reading(self.weights):
            model = build(config)
            model.load_state_dict(weights)
        return model.eval()
