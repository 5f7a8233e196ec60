"""The weights of a stage by their roles, whatever their layout, and how the port's depart."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from transformer_conformance.observing.parts.activations import Activation
from transformer_conformance.observing.parts.attention import Attention
from transformer_conformance.observing.parts.wiring import Sublayer
from transformer_conformance.observing.tracing.graph import Node, View, in_order
from transformer_conformance.observing.tracing.stretch import between
from transformer_conformance.observing.tracing.taps import Tap
from transformer_conformance.porting.original.side import Side, Stage


class Weight(NamedTuple):
    value: Tensor
    """A matrix is (inputs, outputs). Its columns are in the order in which they are used."""
    stored_as: str
    unpermuted: Tensor | None = None
    """Of rotated queries and keys: with the features of each head in their stored order."""


def differing_weights(port: Side, ours: Stage, original: Side, theirs: Stage) -> Iterator[str]:
    tolerance = max(1e-5, *(torch.finfo(side.dtype).eps for side in (port, original)))
    found, wanted = dict(_weights(port, ours)), dict(_weights(original, theirs))
    for role, expected in wanted.items():
        got = found.get(role)
        if got is None:
            if role.endswith(("gain", "bias")) and not _is_neutral(role, expected.value):
                yield f"{role} is missing; the original has {expected.stored_as}"
        elif not _same(got.value, expected.value, tolerance):
            how = _how(got, expected, wanted, original, tolerance)
            yield f"{role} ({got.stored_as}) {how}" if got.stored_as else f"{role} {how}"


def unmatched_parameters(port: Side, ours: Stage, original: Side, theirs: Stage) -> Iterator[str]:
    """For weights that have no role, such as tables and experts: as they are stored, by shape."""
    tolerance = max(1e-5, *(torch.finfo(side.dtype).eps for side in (port, original)))
    found, wanted = _stored(ours), _stored(theirs)

    def without_a_twin(own: list[Weight], others: list[Weight]) -> list[Weight]:
        return [x for x in own if not any(_same(x.value, y.value, tolerance) for y in others)]

    spare = without_a_twin(wanted, found)
    for got in without_a_twin(found, wanted):
        if alike := [x for x in spare if x.value.shape == got.value.shape]:
            spare = [x for x in spare if x is not alike[0]]
            yield f"{got.stored_as} {_how(got, alike[0], {}, original, tolerance)}"


def _stored(stage: Stage) -> list[Weight]:
    read = {p for node in stage.nodes for operand in node.operands for p in operand.parameters}
    return [Weight(_plain(x.value), x.parameter) for x in in_order(read)]


def _plain(x: Tensor) -> Tensor:
    return x.detach().float().cpu()


def _how(
    got: Weight, expected: Weight, others: dict[str, Weight], original: Side, tolerance: float
) -> str:
    x, y = (w.value if w.unpermuted is None else w.unpermuted for w in (got, expected))
    if not got.stored_as:
        return f"is missing; the original has {expected.stored_as}"
    if _same(x, y, tolerance):
        return "is not permuted for the other rotary pairing, which the port uses"
    if x.ndim == 2 and _same(x, y.T, tolerance):
        return "is the original's, transposed"
    for role, other in others.items():
        if _same(x, other.value if other.unpermuted is None else other.unpermuted, tolerance):
            return f"is swapped: it holds {role} of the original"
    for name, stored in original.model.named_parameters():
        layouts = [stored, stored.T] if stored.ndim == 2 else [stored]
        if any(z.shape == x.shape and _same(x, _plain(z), tolerance) for z in layouts):
            return f"is swapped: it holds the original's {name}"
    if x.numel() == y.numel() and _same(
        x.flatten().sort().values, y.flatten().sort().values, tolerance
    ):
        return "has the original's values in another order"
    if x.shape != y.shape:
        return f"has the shape {tuple(x.shape)}, and the original's {tuple(y.shape)}"
    if x.ndim == 1 and any(_same(x, y + shift, tolerance) for shift in (1, -1)):
        return "differs from the original's by 1: only one of the two norms adds 1 to its gain"
    factor = float((x * y).sum() / y.square().sum())
    if factor and _same(x, factor * y, tolerance):
        return f"is the original's times {factor:.4g}"
    centred = torch.stack([x.flatten() - x.mean(), y.flatten() - y.mean()])
    if torch.cosine_similarity(centred[0], centred[1], dim=0) < 0.2:
        return (
            f"was never loaded: it has nothing in common with the original's {expected.stored_as}"
        )
    return f"differs from the original's {expected.stored_as} by up to {(x - y).abs().max():.3g}"


def _same(x: Tensor, y: Tensor, tolerance: float) -> bool:
    if x.shape != y.shape:
        return False
    # Most pairs differ at once, and a whole table of embeddings is slow to compare.
    parts = [(x[:2], y[:2]), (x, y)]
    return all(bool((a - b).norm() <= tolerance * b.norm()) for a, b in parts)


def _is_neutral(role: str, x: Tensor) -> bool:
    return bool((x == float(role.endswith("gain"))).all())


def _weights(side: Side, stage: Stage) -> Iterator[tuple[str, Weight]]:
    cut, nodes = side.cut, in_order(stage.nodes)
    used: set[Node] = set()
    for sublayer in stage.sublayers:
        yield from _of_sublayer(side, sublayer, used)
    norms = [node for node in nodes if node in side.anatomy.norms]
    for index, node in enumerate(norms):
        norm, stored = side.anatomy.norms[node], cut.norms[node].parameters
        label = "the norm's" if len(norms) == 1 else f"norm {index + 1}'s"
        for role, place, shift in (("gain", norm.gain, norm.adds_one), ("bias", norm.bias, False)):
            if place is not None:
                value = _plain(stored[place].value) + float(shift)
                yield f"{label} {role}", Weight(value, stored[place].parameter)
    taps = [cut.taps[node] for node in nodes if node in cut.taps and node not in used]
    for index, tap in enumerate(taps):
        label = "the" if len(taps) == 1 else f"product {index + 1}'s"
        yield from _of_taps(label, [tap])
    lookups = [cut.lookups[node] for node in nodes if node in cut.lookups]
    for lookup in sorted(lookups, key=lambda x: -x.table.shape[0])[:1]:
        table = lookup.table
        yield (
            "the table of tokens",
            Weight(_plain(table.value), table.node.parameter),
        )


def _of_sublayer(side: Side, sublayer: Sublayer, used: set[Node]) -> Iterator[tuple[str, Weight]]:
    part, taps = sublayer.part, side.cut.taps
    roles: dict[str, Tensor] = {}
    inputs: Sequence[View] = ()
    order = None
    if isinstance(part, Attention) and not part.is_latent:
        columns, inputs = part.form.columns, part.core.stretch.inputs
        roles = {"queries'": columns.query, "keys'": columns.key, "values'": columns.value}
        if rotation := part.form.rotation:
            turned = 2 * len(rotation.frequencies)
            pairs = np.arange(turned).reshape(2, -1).T.flatten()
            first = rotation.order[pairs if rotation.pairs == "halves" else slice(turned)]
            order = torch.tensor([*first, *rotation.order[turned:]])
    elif isinstance(part, Activation) and part.columns:
        inputs = next(
            side.cut.cores[n] for n, x in side.anatomy.activations.items() if x is part
        ).inputs
        names = ("gate's", "up-projection's") if part.is_gated else ("up-projection's",)
        roles = {name: x[None] for name, x in zip(names, part.columns, strict=True)}
    firsts = [taps[view.node] for view in inputs if view.node in taps]
    if roles and len(firsts) == len(inputs) and len({x.input.width for x in firsts}) == 1:
        used.update(tap.output.node for tap in firsts)
        for role, own in roles.items():
            is_rotated = order is not None and role != "values'"
            yield from _of_taps(
                f"the {role}", firsts, torch.unique(own, dim=0), order if is_rotated else None
            )
    if sublayer.written in taps:
        used.add(sublayer.written)
        label = (
            "the output projection's" if isinstance(part, Attention) else "the down-projection's"
        )
        yield from _of_taps(label, [taps[sublayer.written]])


def _of_taps(
    label: str, taps: Sequence[Tap], columns: Tensor | None = None, order: Tensor | None = None
) -> Iterator[tuple[str, Weight]]:
    """The matrix and the bias that give `columns`, which count through all of the taps' outputs."""
    if any(
        tap.weight.size != tap.input.width * tap.output.width or tap.mixes_positions for tap in taps
    ):
        return
    owners = torch.tensor([n for n, tap in enumerate(taps) for _ in range(tap.output.width)])
    columns = torch.arange(len(owners))[None] if columns is None else columns
    owner = taps[int(owners[columns[0, 0]])]
    parts = (
        ("matrix", torch.cat([_matrix(tap) for tap in taps], 1), owner.weight.node.parameters),
        ("bias", torch.cat([_bias(tap) for tap in taps]), owner.biases),
    )
    for kind, x, stored in parts:
        names, value = (
            ", ".join(sorted(node.parameter for node in stored)),
            x[..., columns.flatten()],
        )
        if order is None:
            yield f"{label} {kind}", Weight(value, names)
        else:
            yield f"{label} {kind}", Weight(x[..., columns[:, order].flatten()], names, value)


def _matrix(tap: Tap) -> Tensor:
    x = _plain(tap.weight.value)
    x = x.flatten(1) if tap.step.name == "convolution" else x.reshape(x.shape[-2:])
    reads = [view.node for view in tap.step.reads]
    is_on_the_right = reads.index(tap.weight.node) > reads.index(tap.input.node)
    return x if is_on_the_right and tap.step.name != "convolution" else x.T


def _bias(tap: Tap) -> Tensor:
    if not tap.biases:
        return torch.zeros(tap.output.width)
    zeros = torch.zeros(tap.input.rows, tap.input.width, dtype=torch.float64)
    return between(tap.input, tap.output)(zeros)[0].float()
