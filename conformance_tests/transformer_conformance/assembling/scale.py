"""Making a model's own sizes small, without changing what it computes.

The number of heads and the widths are divided by one factor. So each head keeps its width, and
every ratio that the author relies on still holds. All that is no size stays as it is.
"""

from collections.abc import Mapping
from typing import Any

from transformer_conformance.binding import hints
from transformer_spec import Config

ROOM = 48
"""The fewest positions that a model is built for."""

_USUAL = Config(
    layers=3,
    d_model=64,
    d_ff=112,
    heads=4,
    d_k=16,
    d_v=16,
    vocab_size=101,
    max_length=56,
    dropout=0,
)
_MOST_LAYERS, _MOST_POSITIONS, _MOST_WORDS, _WIDEST_KEPT = 6, 256, 1000, 128
_NOT_SCALED = r".*\b(image|img|patch|window|kernel|chunk|batch|orig\w*|rope|rotary|mask)\b.*"
_LENGTH = r".*(seq|ctx|context|block|pos|len).*"


def role_of(name: str) -> str:
    """The size that the name suggests first, or nothing."""
    roles = hints.size_roles(name, "transformer")
    is_other = hints.matches(_NOT_SCALED, name) or hints.usual_values(name)
    return roles[0] if roles and (not is_other or roles[0] in ("pad", "dropout")) else ""


class Scale:
    """This one changes nothing. `config` has the sizes that the author has left open."""

    def __init__(self, own: Mapping[str, Any]) -> None:
        """`own` holds the author's values, by name."""
        self._counts = {n: x for n, x in own.items() if type(x) is int and x > 0}
        heads = max(self._of("heads"), default=0)
        widths = [x for x in self._of("d_model") if heads and x % heads == 0 and x >= 4 * heads]
        self._heads, self._width = heads, next(iter(widths), 0)
        self._factor = self._choose_factor()
        heads = heads // self._factor or _USUAL.heads
        d_k = self._width // self._heads if widths else next(iter(self._of("d_k")), _USUAL.d_k)
        sizes = {"heads": heads, "d_k": d_k, "d_v": d_k, "d_model": heads * d_k}
        sizes["kv_heads"] = 2 if heads % 2 == 0 and heads > 2 else heads
        self.config = Config(**{**vars(_USUAL), **sizes, "d_ff": heads * d_k * 7 // 4})

    def __call__(self, name: str, value: Any) -> Any:
        return value

    def _choose_factor(self) -> int:
        return 1

    def _of(self, role: str) -> list[int]:
        return [value for name, value in self._counts.items() if role_of(name) == role]


class Proportional(Scale):
    def _choose_factor(self) -> int:
        if self._width <= _WIDEST_KEPT:
            return 1
        is_grouped = any(count < self._heads for count in self._of("kv_heads"))
        fewest = (n for n in range(3 + is_grouped, self._heads) if self._heads % n == 0)
        return self._heads // next(fewest, self._heads)

    def __call__(self, name: str, value: Any) -> Any:
        role, config = role_of(name), self.config
        if type(value) is not int:
            return value
        is_few = value < 0 or (value < ROOM and "voc" in name.lower())
        if role == "vocab_size" and (is_few or value > _MOST_WORDS):
            return config.vocab_size
        if role in ("pad", "start", "end") and value >= _MOST_WORDS:
            return 0
        if role == "layers" and value > 0:
            is_shallow = max(self._of("layers"), default=value) < config.layers
            return config.layers if is_shallow else min(value, _MOST_LAYERS)
        if role == "max_length" and value > 0 and hints.matches(_LENGTH, name):
            return min(max(value, ROOM), _MOST_POSITIONS)
        if role == "kv_heads" and 1 < value < self._heads and self._factor > 1:
            return next(n for n in range(2, config.heads + 1) if config.heads % n == 0)
        is_wide = role in ("d_model", "d_ff") and value >= self._width
        is_all_heads = role in ("heads", "kv_heads") and value >= self._heads
        return value // self._factor if is_wide or is_all_heads else value


class Replacing(Scale):
    """For a model whose own sizes are too large even in proportion, or are left at None."""

    def __init__(self, own: Mapping[str, Any]) -> None:
        super().__init__({})

    def __call__(self, name: str, value: Any) -> Any:
        role = role_of(name).replace("kv_", "")
        is_size = value is None or (type(value) is int and value > 3)
        return vars(self.config).get(role, value) if is_size and role != "dropout" else value


SCALES = (Proportional, Replacing, Scale)
"""In the order in which they are tried."""
