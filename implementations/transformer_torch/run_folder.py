"""The folder that training writes and translation reads."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import filelock
from torch import Tensor

from transformer_spec import Config, InputError
from transformer_torch import storage
from transformer_torch.architectures import Model, build
from transformer_torch.recipe import Recipe
from transformer_torch.vocabulary import Vocabulary

FORMAT_VERSION = 3


@dataclass(frozen=True)
class Settings:
    """What `config.json` holds. Version 1 has neither of the last two, and cannot be continued."""

    model: Config
    recipe: Recipe
    requested_vocab_size: int | None = None
    texts: Mapping[str, str] | None = None
    """The SHA-256 of the training pairs and of the validation pairs."""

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

    def paths(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob("step-*.safetensors"))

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
        self.log = path / "log.jsonl"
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
                for name in (self.tokenizer.name, ".lock", ".preparing"):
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
                record.get("texts"),
            )

    def vocabulary(self, config: Config) -> Vocabulary:
        with storage.reading(self.tokenizer):
            vocabulary = Vocabulary(self.tokenizer.read_bytes())
            if len(vocabulary) != config.vocab_size:
                raise ValueError(
                    f"it has {len(vocabulary)} pieces, and the model {config.vocab_size}"
                )
        return vocabulary

    def load(self) -> tuple[Model, Vocabulary]:
        if not self.path.is_dir():
            raise InputError(f"{self.path} is not a run folder: there is no such folder")
        for file in (self.config, self.tokenizer, self.weights):
            if not file.is_file():
                raise InputError(f"{self.path} is not a run folder: it has no {file.name}")
        config = self.settings().model
        vocabulary, (weights, _) = self.vocabulary(config), storage.load_tensors(self.weights)
        model = build(config)
        with storage.reading(self.weights):
            model.load_state_dict(weights)
        return model.eval(), vocabulary
