"""The folder that training writes and translation reads."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
from torch import Tensor

from transformer_spec import Config, InputError
from transformer_torch.model import Transformer
from transformer_torch.recipe import Recipe
from transformer_torch.vocabulary import Vocabulary

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._config = path / "config.json"
        self._tokenizer = path / "tokenizer.model"
        self._model = path / "model.safetensors"
        self._checkpoints = path / "checkpoints"

    def require_vacant(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise InputError(f"{self.path} exists and is not an empty folder; choose another --out")

    def create(self, config: Config, recipe: Recipe, vocabulary: Vocabulary) -> None:
        self.require_vacant()
        self._checkpoints.mkdir(parents=True)  # Fails if another process got here first.
        settings = {
            "format_version": FORMAT_VERSION,
            "model": asdict(config),
            "recipe": asdict(recipe),
        }
        _write(self._config, json.dumps(settings, indent=2).encode() + b"\n")
        _write(self._tokenizer, vocabulary.serialised)

    def log(self, **record: object) -> None:
        with (self.path / "log.jsonl").open("a", encoding="utf-8") as log:
            print(json.dumps(record), file=log)

    def save_model(self, weights: Mapping[str, Tensor]) -> None:
        _write(self._model, safetensors.torch.save(dict(weights)))

    def save_checkpoint(self, step: int, weights: Mapping[str, Tensor], keep: int) -> None:
        path = self._checkpoints / f"step-{step:08}.safetensors"
        _write(path, safetensors.torch.save(dict(weights)))
        for old in self.checkpoints()[:-keep]:
            old.unlink()

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(self._checkpoints.glob("step-*.safetensors"))

    def load(self) -> tuple[Transformer, Vocabulary]:
        if not self.path.is_dir():
            raise InputError(f"{self.path} is not a run folder: there is no such folder")
        for file in (self._config, self._tokenizer, self._model):
            if not file.is_file():
                raise InputError(f"{self.path} is not a run folder: it has no {file.name}")
        with _reading(self._config):
            settings = json.loads(self._config.read_bytes())
            if settings["format_version"] != FORMAT_VERSION:
                raise ValueError(
                    f"its format is version {settings['format_version']}, "
                    f"and this release reads version {FORMAT_VERSION}"
                )
            model = Transformer(Config(**settings["model"]))
        with _reading(self._tokenizer):
            vocabulary = Vocabulary(self._tokenizer.read_bytes())
            if len(vocabulary) != model.config.vocab_size:
                raise ValueError(
                    f"it has {len(vocabulary)} pieces, and the model {model.config.vocab_size}"
                )
        with _reading(self._model):
            model.load_state_dict(safetensors.torch.load_file(self._model))
        return model, vocabulary


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InputError(f"{file} is not from a run of tspec train: it has no {error}") from error
    except (ValueError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot use {file}: {' '.join(str(error).split())[:300]}") from error


def _write(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)
