"""How each preset is trained, and the settings that a user changes."""

import math
import tomllib
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from transformer_spec import PRESETS, Config, InputError
from transformer_spec.config import require_choice, require_count, require_flag


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are the paper's for its base model. docs/training.md describes each field."""

    batch_tokens: int = 25_000
    max_steps: int | None = 100_000
    max_minutes: float | None = None
    optimiser: str = "adam"
    schedule: str = "paper"
    warmup: int = 4000
    peak_rate: float | None = None
    weight_decay: float = 0.0
    dropout_ramp_epochs: int = 0
    checkpoint_steps: int = 1500
    average: int = 5
    longest: int = 256
    precision: str = "auto"
    compile: bool = False
    cuda_graphs: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("batch_tokens", "warmup", "checkpoint_steps", "average", "longest"):
            require_count(name, getattr(self, name))
        for name in ("dropout_ramp_epochs", "seed"):
            require_count(name, getattr(self, name), least=0)
        if self.max_steps is not None or self.max_minutes is None:
            require_count("max_steps", self.max_steps)
        for name, value in vars(self).items():
            if isinstance(value, int) and value >= 2**64:
                raise InputError(f"{name} must be below 2⁶⁴, got {value}")
        for name in ("max_minutes", "peak_rate"):
            value = getattr(self, name)
            if value is not None and not (type(value) in (int, float) and 0 < value < math.inf):
                raise InputError(f"{name} must be a positive number, got {value!r}")
        if not (type(self.weight_decay) in (int, float) and 0 <= self.weight_decay <= 1):
            raise InputError(f"weight_decay must be from 0 to 1, got {self.weight_decay!r}")
        for name in ("compile", "cuda_graphs"):
            require_flag(name, getattr(self, name))
        for name, choices in _CHOICES.items():
            require_choice(name, getattr(self, name), choices)


def peak_rate(recipe: Recipe, d_model: int) -> float:
    """By default, the height of equation 3."""
    return float(recipe.peak_rate or (d_model * recipe.warmup) ** -0.5)


BUDGET = frozenset({"max_steps", "max_minutes"})
_CHOICES = {
    "optimiser": ("adam", "muon"),
    "schedule": ("paper", "linear"),
    "precision": ("auto", "float32", "bfloat16"),
}

RECIPES = {
    "tiny": Recipe(
        batch_tokens=4096,
        max_steps=5500,
        optimiser="muon",
        schedule="linear",
        warmup=200,
        peak_rate=4e-3,
        weight_decay=0.1,
        dropout_ramp_epochs=15,
    ),
    "small": Recipe(
        batch_tokens=2048,
        max_steps=10_000,
        schedule="linear",
        warmup=400,
        peak_rate=1.5e-3,
        checkpoint_steps=500,
    ),
    "base": Recipe(compile=True),
    "big": Recipe(max_steps=300_000, checkpoint_steps=600, average=20, compile=True),
}

_RECURRENT_LAYERS = {"tiny": 1, "small": 1, "base": 2, "big": 4}
_RECURRENT_SMALL = replace(RECIPES["small"], optimiser="muon", warmup=50, peak_rate=6e-3)
_ONLY_FOR_A_TRANSFORMER = ("compile", "cuda_graphs")


class Request(NamedTuple):
    config: Config
    recipe: Recipe
    given: frozenset[str]
    """The fields of the recipe that the user chose, and did not leave to the preset."""


def resolve(preset: str, file: Path | None = None, **options: Any) -> Request:
    """The preset, changed by a TOML file, and then by those `options` that are not None."""
    if preset not in RECIPES:
        raise InputError(f"no preset {preset!r}; choose from {', '.join(RECIPES)}")
    tables = _read_tables(file) if file else {}
    model, recipe = tables.get("model", {}), tables.get("recipe", {})
    for name, value in options.items():
        if value is not None:
            (model if name in Config.__dataclass_fields__ else recipe)[name] = value
    given = frozenset(recipe)
    if given & BUDGET:
        # The user's budget replaces the preset's, and the rate must come down within it.
        recipe = {"max_steps": None, "schedule": "linear"} | recipe
    config = _change(PRESETS[preset], model, "model")
    unused, defaults = config.inapplicable(), RECIPES[preset]
    if config.architecture == "transformer":
        width = max(1, config.d_model // config.heads)
        config = replace(config, d_k=model.get("d_k", width), d_v=model.get("d_v", width))
    else:
        unused |= dict.fromkeys(_ONLY_FOR_A_TRANSFORMER, "the architecture transformer")
        config = replace(config, layers=model.get("layers", _RECURRENT_LAYERS[preset]))
        defaults = _RECURRENT_SMALL if preset == "small" else defaults
        defaults = replace(defaults, compile=False, cuda_graphs=False)
    for name in (*model, *recipe):
        if name in unused:
            raise InputError(f"{name} applies only to {unused[name]}; leave it out")
    return Request(config, _change(defaults, recipe, "recipe"), given)


def _read_tables(file: Path) -> dict[str, Any]:
    try:
        tables = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML: {error}") from error
    for name, table in tables.items():
        if name not in ("model", "recipe") or not isinstance(table, dict):
            raise InputError(f"{file}: expected the tables [model] and [recipe], found {name!r}")
    return tables


_Settings = TypeVar("_Settings", Config, Recipe)


def _change(settings: _Settings, changes: dict[str, Any], table: str) -> _Settings:
    known = [field.name for field in fields(settings)]
    for name in changes:
        if name not in known:
            raise InputError(f"[{table}] has no setting {name!r}; it has {', '.join(known)}")
    return replace(settings, **changes)
