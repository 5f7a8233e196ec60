"""The error that `tspec` reports as one line and exit status 2."""

from collections.abc import Iterator
from contextlib import contextmanager

_TORCH_EXTRA = {"torch", "sentencepiece", "sacrebleu"}


class InputError(ValueError):
    """The user asked for something that cannot be done; the message names the cause."""


@contextmanager
def torch_extra() -> Iterator[None]:
    """Turn a failed import of a package of the `[torch]` extra into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _TORCH_EXTRA:
            raise
        raise InputError(
            f"this needs {error.name}, which comes with the [torch] extra: "
            'run pip install ".[torch]" in a clone of transformer-spec'
        ) from error
