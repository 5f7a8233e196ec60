"""The Transformer in PyTorch, with its trainer and translator."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformer_torch.translator import Translator

__all__ = ["Translator"]


def __getattr__(name: str) -> object:
    # Imported on first use, so that `tspec --help` neither needs nor waits for PyTorch.
    if name == "Translator":
        from transformer_torch.translator import Translator

        return Translator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
