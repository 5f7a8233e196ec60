"""The model's sizes, the presets and the rows of the paper's Table 3."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformer_spec.errors import InputError

PAD, UNKNOWN, START, END = range(4)
"""The reserved token ids."""

CHOICES = {
    "architecture": ("transformer", "bahdanau", "luong"),
    "score": ("dot", "general", "concat"),
    "window": ("global", "local-m", "local-p"),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """A model's hyperparameters. The defaults are the paper's base Transformer.

    `d_k` and `d_v` are independent of `d_model / heads`, as rows B of Table 3 need.
    """

    layers: int = 6
    d_model: int = 512
    d_ff: int = 2048
    heads: int = 8
    d_k: int = 64
    d_v: int = 64
    dropout: float = 0.1
    smoothing: float = 0.1
    vocab_size: int = 37_000
    learned_positions: bool = False
    max_length: int = 1024
    architecture: str = "transformer"
    score: str = "general"
    window: str = "global"
    window_radius: int = 10
    input_feeding: bool = True
    kv_heads: int | None = None

    def __post_init__(self) -> None:
        sizes = ("layers", "d_model", "d_ff", "heads", "d_k", "d_v", "vocab_size", "max_length")
        for name in (*sizes, "window_radius"):
            require_count(name, getattr(self, name))
        require_count("kv_heads", self.kv_heads or 1)
        for name in ("dropout", "smoothing"):
            value = getattr(self, name)
            if type(value) not in (int, float) or not 0 <= value < 1:
                raise InputError(f"{name} must be at least 0 and below 1, got {value!r}")
        for name in ("learned_positions", "input_feeding"):
            require_flag(name, getattr(self, name))
        for name, choices in CHOICES.items():
            require_choice(name, getattr(self, name), choices)

    def of_attention(self) -> "Config":
        """A recurrent model's attention has keys of width `d_k`, and `d_ff` hidden units."""
        own = replace(self, d_k=self.d_model, d_ff=self.d_model)
        if self.architecture == "bahdanau":
            return replace(own, d_k=2 * self.d_model, score="concat", window="global")
        return own

    def inapplicable(self) -> dict[str, str]:
        """The fields that have no effect on this model, and where they have one."""
        owners = {
            "transformer": ("d_ff", "heads", "d_k", "d_v", "learned_positions"),
            "luong": ("score", "window", "window_radius", "input_feeding"),
        }
        unused = {"window_radius": "a local window"} if self.window == "global" else {}
        unused["kv_heads"] = "the suite's rotary_decoder"
        return unused | {
            name: f"the architecture {owner}"
            for owner, names in owners.items()
            for name in names
            if owner != self.architecture
        }


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, got {value!r}")


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def require_count(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise InputError(f"{name} must be a whole number, at least {least}, got {value!r}")


PRESETS = {
    "tiny": Config(
        layers=4, d_model=128, d_ff=256, heads=4, d_k=32, d_v=32, dropout=0.3, vocab_size=10_000
    ),
    "small": Config(layers=3, d_model=256, d_ff=1024, heads=4, vocab_size=8_000),
    "base": Config(),
    "big": Config(d_model=1024, d_ff=4096, heads=16, dropout=0.3),
}


@dataclass(frozen=True)
class Row:
    """A row of Table 3, with the paper's results on English-German newstest2013."""

    group: str
    config: Config
    perplexity: float
    bleu: float
    million_parameters: int | None = None
    steps: int = 100_000


def _base(**changes: Any) -> Config:
    return replace(PRESETS["base"], **changes)


TABLE_3 = (
    Row("base", _base(), 4.92, 25.8, 65),
    Row("A", _base(heads=1, d_k=512, d_v=512), 5.29, 24.9),
    Row("A", _base(heads=4, d_k=128, d_v=128), 5.00, 25.5),
    Row("A", _base(heads=16, d_k=32, d_v=32), 4.91, 25.8),
    Row("A", _base(heads=32, d_k=16, d_v=16), 5.01, 25.4),
    Row("B", _base(d_k=16), 5.16, 25.1, 58),
    Row("B", _base(d_k=32), 5.01, 25.4, 60),
    Row("C", _base(layers=2), 6.11, 23.7, 36),
    Row("C", _base(layers=4), 5.19, 25.3, 50),
    Row("C", _base(layers=8), 4.88, 25.5, 80),
    Row("C", _base(d_model=256, d_k=32, d_v=32), 5.75, 24.5, 28),
    Row("C", _base(d_model=1024, d_k=128, d_v=128), 4.66, 26.0, 168),
    Row("C", _base(d_ff=1024), 5.12, 25.4, 53),
    Row("C", _base(d_ff=4096), 4.75, 26.2, 90),
    Row("D", _base(dropout=0.0), 5.77, 24.6),
    Row("D", _base(dropout=0.2), 4.95, 25.5),
    Row("D", _base(smoothing=0.0), 4.67, 25.3),
    Row("D", _base(smoothing=0.2), 5.47, 25.7),
    Row("E", _base(learned_positions=True), 4.92, 25.7),
    Row("big", PRESETS["big"], 4.33, 26.4, 213, steps=300_000),
)
