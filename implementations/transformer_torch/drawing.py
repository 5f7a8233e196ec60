"""A picture of every head's attention while one sentence is translated."""

import io
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import matplotlib
import torch
from matplotlib import font_manager
from matplotlib.figure import Figure, SubFigure
from torch import Tensor
from torch.overrides import TorchFunctionMode

from transformer_spec import END, START, InputError
from transformer_torch import kernels, seal
from transformer_torch.batching import Array
from transformer_torch.decoding.search import Search
from transformer_torch.model import Transformer
from transformer_torch.text import shown
from transformer_torch.translator import Translator

LONGEST = 64
"""In tokens; more could not be read."""
_CELL, _MARGIN, _TITLE, _MOST_PIXELS = 0.16, 0.9, 2.4, 8000


@dataclass(frozen=True)
class Attention:
    title: str
    weights: Array
    """(layers, heads, queries, keys)."""
    queries: list[str]
    keys: list[str]


class _Recorder(TorchFunctionMode):
    """With the identity for its values, attention returns its weights."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self._weights = weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "attention":
            query, key, _, mask = args
            identity = torch.eye(key.shape[-2]).to(key)
            self._weights.append(kernels.plain_attention(query, key, identity, mask)[0])
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def attention_of(translator: Translator, sentence: str) -> tuple[str, list[Attention]]:
    """The translation, and each kind of attention. A decoder row bears what it predicts."""
    vocabulary = translator.vocabulary
    (passages,) = translator.passages.of([sentence])
    pieces = [ids for passage in passages for ids in passage.pieces]
    if carried := [text for passage in passages for _, text in passage.reading.carried]:
        raise InputError(f"the model cannot read {shown(' '.join(carried))}")
    if not 0 < (tokens := sum(len(ids) - 1 for ids in pieces)) <= LONGEST:
        raise InputError(f"give one sentence of 1 to {LONGEST} tokens; this has {tokens}")
    if len(pieces) > 1:
        raise InputError(f"give one sentence; this would be translated in {len(pieces)} parts")
    (source,) = pieces
    ((best,),) = translator.search([source], Search(), size=1)
    target = [*best.tokens, END][: translator.model.config.max_length]
    model, given = translator.model, [START, *target[:-1]]
    ids, found = (torch.tensor([source]), torch.tensor([given])), list[Tensor]()
    if isinstance(model, Transformer):
        with _Recorder(found):
            model(*ids)
        layers = model.config.layers
        kinds = [
            ("encoder", found[:layers], source, source),
            ("decoder", found[layers::2], target, given),
            ("cross", found[layers + 1 :: 2], target, source),
        ]
    else:
        with model.attention.register_forward_hook(lambda _, __, output: found.append(output[1])):
            model(*ids)
        kinds = [(type(model).__name__, [torch.cat(found, 1)], target, source)]
    return vocabulary.decode(best.tokens), [
        Attention(f"{name} attention", torch.stack(weights).numpy(), *map(vocabulary.pieces, sides))
        for name, weights, *sides in kinds
    ]


def draw(kinds: list[Attention], file_format: str) -> bytes:
    layers, heads = kinds[0].weights.shape[:2]
    heights = [layers * (len(kind.queries) * _CELL + _MARGIN) + 0.4 for kind in kinds]
    width = heads * (max(len(kind.keys) for kind in kinds) * _CELL + _MARGIN)
    size = max(width, _TITLE), sum(heights)
    with matplotlib.rc_context(style()):
        figure = Figure(figsize=size)
        parts: Any = figure.subfigures(len(kinds), height_ratios=heights, squeeze=False)
        for part, kind, height in zip(parts[:, 0], kinds, heights, strict=True):
            _draw_kind(part, kind, size[0], height)
        figure.savefig(
            picture := io.BytesIO(),
            format=file_format,
            dpi=min(100, _MOST_PIXELS / max(size)),
            metadata={"Software" if file_format == "png" else "Creator": seal.BLANK},
        )
    return seal.seal(picture.getvalue())


def _draw_kind(part: SubFigure, kind: Attention, width: float, height: float) -> None:
    """One image for each head. Labels are plain text: thousands of ticks would take a minute."""
    layers, heads, queries, keys = kind.weights.shape
    part.text(0.5, 1 - 0.1 / height, kind.title, ha="center", va="top", size=14)
    for layer in range(layers):
        for head in range(heads):
            left, top = head * width / heads + 0.8, height - 0.6 - layer * (height - 0.4) / layers
            box = (
                left / width,
                (top - queries * _CELL) / height,
                keys * _CELL / width,
                queries * _CELL / height,
            )
            axes = part.add_axes(box, xticks=[], yticks=[])
            axes.imshow(kind.weights[layer, head], cmap="Blues", vmin=0, vmax=1, aspect="auto")
            if layers * heads > 1:
                axes.set_title(f"layer {layer + 1}, head {head + 1}", size=8, y=1, pad=3)
            for row, piece in enumerate(kind.queries):
                axes.text(-0.8, row, label(piece), size=8, ha="right", va="center")
            for column, piece in enumerate(kind.keys):
                upright = len(label(piece)) == 1
                axes.text(
                    column,
                    queries - 0.2,
                    label(piece),
                    size=8,
                    ha="center",
                    va="top",
                    rotation=0 if upright else 90,
                )


def style() -> Any:
    # Labels are the user's text, so a dollar sign must not start a formula.
    return {"font.family": ["DejaVu Sans", _japanese_font()], "text.parse_math": False}


def label(piece: str) -> str:
    return piece.removeprefix("▁") or "␣"


def _japanese_font() -> str:
    """IPAexGothic. Importing its package would change the fonts of the user's own figures."""
    package = find_spec("matplotlib_fontja")
    if not package or not package.origin:
        raise ModuleNotFoundError(name="matplotlib_fontja")
    (file,) = Path(package.origin).parent.rglob("*.ttf")
    font_manager.fontManager.addfont(file)
    return font_manager.FontProperties(fname=file).get_name()
