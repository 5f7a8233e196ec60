"""The record of one pass through a model: where the input entered, and its last products."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from transformer_conformance.watching.recording.calls import Call, Site, Snapshot, source_line
from transformer_conformance.watching.recording.tape import Tape

_FEWEST_TOKENS = 8


@dataclass(frozen=True)
class Chance:
    """How far a run has got in its use of random numbers."""

    state: bytes
    dropouts: int
    idle_dropouts: int
    """Calls of a dropout that has a rate, and is switched off."""


@dataclass(eq=False, kw_only=True)
class Entry:
    """The input meets a weight: `ids` are looked up in `table`, or else it is multiplied by it."""

    number: int
    table: Tensor
    ids: Tensor | None
    holds_positions: bool
    calls: list[Call]
    site: Site
    chance: Chance
    has_gradients: bool
    in_training_mode: bool
    autocast: torch.dtype | None
    snapshot: Snapshot | None = None
    edge: GradientEdge | None = None
    """Where the gradient of the looked-up vectors can be read."""
    companions: list[Tensor] = field(default_factory=list)
    """The other integers and booleans in the shape of `ids`, such as masks and positions."""
    is_spent: bool = False
    """Whether a backward pass has been through it."""

    @property
    def line(self) -> str:
        """Where the script calls the model."""
        forwards = [call for call in self.calls if call.is_forward]
        return source_line(forwards[0].callers if len(forwards) > 1 else self.site)

    @property
    def learns(self) -> bool:
        """Whether a gradient can reach a parameter of the model that it enters."""
        parameters = self.calls[0].module.parameters() if self.calls else [self.table]
        return self.has_gradients and any(parameter.requires_grad for parameter in parameters)

    @property
    def is_sharded(self) -> bool:
        """If so, a pass that is not the script's would make its processes talk out of turn."""
        kinds = [kind for call in self.calls for kind in type(call.module).__mro__]
        libraries = ("torch.distributed.fsdp", "torch.distributed.tensor", "deepspeed")
        return any(kind.__module__.startswith(libraries) for kind in (*kinds, type(self.table)))


@dataclass(eq=False, kw_only=True)
class Product:
    """The input times a weight. The last one of a pass is its head, and gives the logits."""

    number: int
    weight_bits: int
    """The parameters that it depends on, as in `Weights.bit`."""
    own_bits: int
    """Those of them that its weight is made of."""
    entries: frozenset[Entry]
    chance: Chance
    operand: Tensor
    trail: list[Tensor]
    """Its result, and what was computed from that and has the same width."""
    states: dict[torch.Size, Tensor]
    """For each shape of ids, the last tensor before it that had one vector for each id."""
    mixers: frozenset[str]
    """As in `Trace`."""
    calls: list[Call]
    calls_between: list[list[Call]]
    """Those at earlier products since the latest entry, where the script itself calls the parts."""
    tape: Tape | None = None
    """Only for a product that is as wide as a vocabulary."""
    is_scored: bool = False
    """Whether it was reduced to one number, as by a loss."""

    @property
    def output(self) -> Tensor:
        return self.trail[0]

    @property
    def lookups(self) -> list[Entry]:
        """In the order in which they happened."""
        found = [e for e in self.entries if e.ids is not None and not e.is_spent]
        return sorted(found, key=lambda entry: entry.number)

    def release(self) -> None:
        """Its tensors refer back to it through their traces, so nothing else would free them."""
        self.operand, self.trail, self.states, self.tape = torch.empty(0), [], {}, None
        self.calls, self.calls_between = [], []


def vocabularies(entries: Iterable[Entry], width: int) -> list[Entry]:
    """Those whose tokens a head of this width could predict. Positions and segments are none."""
    lookups = [entry for entry in entries if entry.ids is not None]
    lookups = [entry for entry in lookups if not entry.holds_positions] or lookups
    fewest = min(_FEWEST_TOKENS, max((len(entry.table) for entry in lookups), default=0))
    found = []
    for entry in lookups:
        rows, features = entry.table.shape
        spare = 0 if width == features else rows // 16  # Such as a start or a mask token.
        found += [entry] if rows >= fewest and 0 <= rows - width <= spare else []
    return found


def token_entry(entries: list[Entry], width: int) -> Entry:
    """The one whose tokens a head of this width predicts: a decoder's comes after an encoder's."""
    if predicted := vocabularies(entries, width):
        return max(predicted, key=lambda e: (len(e.table) == width, e.number))
    return max(entries, key=lambda e: (not e.holds_positions, len(e.table), e.number))


def is_random(entry: Entry, head: Product) -> bool:
    """Whether dropout was at work between the two."""
    drew = head.chance.state != entry.chance.state
    return drew and (entry.in_training_mode or head.chance.dropouts > entry.chance.dropouts)


def is_copy(value: object, of: Tensor) -> bool:
    if not isinstance(value, Tensor) or (value.dtype, value.device) != (of.dtype, of.device):
        return False
    return torch.equal(value, of)


def matching_rows(rows: Tensor, among: Tensor) -> Tensor:
    """For each of `rows`, the index of its only copy `among` the others, or −1."""
    rows, among = (x.detach().reshape(-1, x.shape[-1])[:, :16].float() for x in (rows, among))
    if rows.shape[1] != among.shape[1]:
        return torch.full((len(rows),), -1)
    kinds = torch.unique(torch.cat([among, rows]).cpu(), dim=0, return_inverse=True)[1]
    theirs, ours = kinds[: len(among)], kinds[len(among) :]
    index = torch.full((len(kinds),), -1).scatter(0, theirs, torch.arange(len(among)))
    return torch.where(theirs.bincount(minlength=len(kinds))[ours] == 1, index[ours], -1)
