"""The error that `tspec` reports as one line and exit status 2."""

from collections.abc import Iterator
from contextlib import contextmanager

_EXTRAS = {
    **dict.fromkeys(("torch", "filelock", "sacrebleu", "sentencepiece", "tensorboard"), "torch"),
    **dict.fromkeys(("matplotlib", "matplotlib_fontja", "onnx", "onnxruntime"), "torch"),
    **dict.fromkeys(("regex", "sentencex"), "torch"),
    "ctranslate2": "export",
    "transformers": "huggingface",
    **{name: name for name in ("jax", "flax", "keras", "triton")},
}


class InputError(ValueError):
    """The user asked for something that cannot be done; the message names the cause."""


def require_device(name: str, gpus: int) -> None:
    """Refuse a PyTorch device that a machine with this many GPUs does not have."""
    available = ["cpu", "cuda", *(f"cuda:{index}" for index in range(gpus))] if gpus else ["cpu"]
    if name not in available:
        raise InputError(f"no device {name!r}; PyTorch finds {', '.join(available)}")


@contextmanager
def extras(own: str = "") -> Iterator[None]:
    """Turn a failed import into advice. `own` is an extra that brings all that is needed here."""
    try:
        yield
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get(error.name or "")):
            raise
        extra = own or extra
        raise InputError(
            f"this needs {error.name}, which comes with the [{extra}] extra: "
            f'run pip install ".[{extra}]" in a clone of transformer-spec'
        ) from error
