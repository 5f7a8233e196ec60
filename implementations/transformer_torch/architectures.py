"""The model that a configuration names."""

from collections.abc import Callable

from transformer_spec import Config
from transformer_torch.model import Transformer
from transformer_torch.recurrent import Bahdanau, Luong, Recurrent

Model = Transformer | Recurrent

_CLASSES: dict[str, Callable[[Config], Model]] = {
    "transformer": Transformer,
    "bahdanau": Bahdanau,
    "luong": Luong,
}


def build(config: Config) -> Model:
    return _CLASSES[config.architecture](config)
