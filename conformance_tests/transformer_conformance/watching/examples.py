"""From a recorded pass to the examples that its model can be verified on, the best first."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from transformer_conformance.observing.calls import Call, tensors_in
from transformer_conformance.observing.declarations import is_from_transformers
from transformer_conformance.watching.recording.chain import Chain, Link
from transformer_conformance.watching.recording.passes import Entry, is_copy

Example = tuple[nn.Module, object]
_LENGTH = 8


@dataclass(eq=False, kw_only=True)
class Recorded:
    """The best pass that has been seen of one model."""

    is_trained: bool
    merit: tuple[bool, int, int]
    weight_bits: int
    mixers: frozenset[str]
    entry: Entry
    source: Entry | None
    """An encoder's tokens."""
    links: list[Link]
    begins_cached_loop: bool = False


def examples(model: Recorded) -> Iterator[Example]:
    """A decoding step is a poor one: its cache, mask and positions cannot be made longer."""
    call, ids = model.links[-1].call, model.entry.ids
    if ids is None or ids.ndim != 2:
        yield _as_recorded(model.links)
        return
    if is_from_transformers(call.module):
        yield from _as_the_library_declares(call.module, model.entry, ids)
    is_one_call = len(model.links) == 1 and call.is_forward
    is_short = ids.numel() == 1 or (model.begins_cached_loop and ids.shape[1] == 1)
    if model.is_trained or not (is_short or any(map(_carries_state, model.links))):
        yield _as_recorded(model.links)
        return
    yield from _on_tokens_alone(call.module, model)
    if is_one_call and not is_short:
        yield _as_recorded(model.links)
    elif is_one_call and len([*tensors_in(call.values)]) == 1:
        prompt = _tokens(model.entry, (1, _LENGTH))
        values = [prompt if is_copy(value, ids) else value for value in call.values]
        yield _as_recorded([Link(call.with_values(values), {})])


def _as_recorded(links: list[Link]) -> Example:
    call = links[0].call
    if len(links) == 1 and call.is_forward:
        return call.module, Call.given(call.module, call.args, call.kwargs)
    chain = Chain(links)
    return chain, chain.example


def _carries_state(link: Link) -> bool:
    holders = [value for value in link.call.values if not isinstance(value, Tensor)]
    return any(x.is_floating_point() for _, x in tensors_in(holders))


def _as_the_library_declares(module: Any, entry: Entry, ids: Tensor) -> Iterator[Example]:
    """Transformers' models need no cache and no labels."""
    ids = ids if ids.shape[1] >= _LENGTH else _tokens(entry, (2, _LENGTH))
    example = {"input_ids": ids}
    if module.config.is_encoder_decoder:
        example["decoder_input_ids"] = ids[:, 1:]
    if module.main_input_name == "input_ids":
        yield module, example


def _on_tokens_alone(module: nn.Module, model: Recorded) -> Iterator[Example]:
    """They are square, so that either axis can be that of the positions."""
    if not model.source:
        yield module, (_tokens(model.entry, (_LENGTH, _LENGTH)),)
    elif len(inspect.signature(module.forward).parameters) == 2:  # No mask is left out.
        yield module, tuple(_tokens(e, (_LENGTH, _LENGTH)) for e in (model.source, model.entry))


def _tokens(entry: Entry, shape: tuple[int, int]) -> Tensor:
    """The first ids are left out where there are enough: they are often special."""
    assert entry.ids is not None
    rows, generator = len(entry.table), torch.Generator().manual_seed(entry.number)
    ids = torch.randint(4 if rows > 8 else 0, min(rows, 100), shape, generator=generator)
    return ids.to(entry.ids)
