"""Giving each group of parameters the name that the spec has for its place."""

import itertools
import re
from collections.abc import Sequence

from transformer_conformance.binding import hints
from transformer_conformance.binding.grouping import Group, Mismatch

Slots = dict[str, Group]

_LAYERS = {
    "AF": ("self_attention", "feed_forward"),
    "AAF": ("self_attention", "cross_attention", "feed_forward"),
}
_ALONE = {
    "multi_head_attention": "A",
    "feed_forward": "F",
    "layer_norm": "",
    "rms_norm": "",
    "dropout": "",
    "embedding": "T",
    "positional_encoding": "P?",
}
_SPOKEN = {"A": "attention", "F": "feed-forward", "T": "tokens", "P": "positions", "N": "norm"}


def pattern(groups: Sequence[Group]) -> str:
    """The kinds in order, without the norms."""
    return "".join(group.kind for group in groups if group.kind != "N")


def common_owner(names: Sequence[str]) -> list[str]:
    """The path of the innermost module that holds all these parameters."""
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return [same[0] for same in itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)]


def name_slots(component: str, groups: Sequence[Group]) -> Slots:
    norms = [group for group in groups if group.kind == "N"]
    others = [group for group in groups if group.kind != "N"]
    if component == "transformer":
        return _model(groups)
    if component in _ALONE:
        most = component in ("multi_head_attention", "feed_forward", "layer_norm", "rms_norm")
        if not re.fullmatch(_ALONE[component], pattern(groups)) or len(norms) > most:
            raise _unlike(groups)
        return dict(zip(("", "norm"), [*others, *norms], strict=False))
    if pattern(groups) != ("AF" if component == "encoder_layer" else "AAF"):
        raise _unlike(groups)
    names = _LAYERS[pattern(groups)]
    slots = dict(zip(names, others, strict=True))
    if len(norms) == len(names):
        return slots | {f"{name}_norm": norm for name, norm in zip(names, norms, strict=True)}
    return slots | _norms(groups, names, edges={})


def _unlike(groups: Sequence[Group]) -> Mismatch:
    found = ", ".join(_SPOKEN[group.kind] for group in groups[:12]) or "nothing"
    return Mismatch(f"its parameters form {found}")


def _model(groups: Sequence[Group]) -> Slots:
    sublayers = [group for group in groups if group.kind in "AF"]
    found = re.fullmatch("((?:AF)+)((?:AAF)*)", pattern(sublayers))
    if not found:
        raise _unlike(groups)
    last = max(place for place, group in enumerate(groups) if group.kind == "F")
    output = [group for group in groups[last:] if group.kind == "T"]
    first = "encoder" if found[2] or not output else "decoder"
    names = [f"{first}.{i}.{name}" for i in range(len(found[1]) // 2) for name in _LAYERS["AF"]]
    edges = {0: (None, first), len(names): (first, "decoder" if found[2] else None)}
    if found[2]:
        names += [f"decoder.{i}.{n}" for i in range(len(found[2]) // 3) for n in _LAYERS["AAF"]]
        edges[len(names)] = ("decoder", None)
    slots = dict(zip(names, sublayers, strict=True)) | _norms(groups, names, edges)

    for kind, name in (("T", "embedding"), ("P", "positions")):
        tables = list(dict.fromkeys(group for group in groups[:last] if group.kind == kind))
        tables.sort(key=lambda table: not hints.matches(hints.SOURCE, table.names[0]))
        if len(tables) > 1 + bool(found[2]) or (kind == "T" and not tables):
            raise _unlike(groups)
        slots |= zip((name, f"source_{name}"), reversed(tables), strict=False)
    if len(output) > 1 or (found[2] and not output):
        raise _unlike(groups)
    return slots | dict(zip(["output"], output, strict=False))


def _norms(
    groups: Sequence[Group], names: Sequence[str], edges: dict[int, tuple[str | None, str | None]]
) -> Slots:
    """Each sub-layer takes the norm before it or the one after it, as the others of its kind do.

    `edges` gives the stacks that end and begin before a sub-layer. Further norms belong there.
    """
    gaps: list[list[Group]] = [[]]
    for group in groups:
        if group.kind in "AF":
            gaps.append([])
        elif group.kind == "N":
            gaps[-1].append(group)
    sublayers = [group for group in groups if group.kind in "AF"]
    options = []
    for placed in ("AF", "", "A", "F"):  # The kinds whose norms come first.
        left, slots, kinship = [list(gap) for gap in gaps], Slots(), 0
        for place, (name, sublayer) in enumerate(zip(names, sublayers, strict=True)):
            before = sublayer.kind in placed
            if gap := left[place + (not before)]:
                norm = slots[f"{name}_norm"] = gap.pop(-1 if before else 0)
                kinship += len(common_owner([norm.names[0], sublayer.names[0]]))
        owned = len(slots)
        for place, (ends, begins) in edges.items():
            gap = left[place]
            if gap and begins and (not ends or f"{ends}_input_norm" in slots):
                slots[f"{begins}_input_norm"] = gap.pop()
            if gap and ends:
                slots[f"{ends}_norm"] = gap.pop(0)
        if not any(left):
            # Where most sub-layers have no norm, one at the stack's end is not the last one's.
            options.append(
                (owned if 2 * owned >= len(names) else 0, kinship, len(placed) != 1, -owned, slots)
            )
    if not options:
        raise _unlike(groups)
    return max(options, key=lambda option: option[:-1])[-1]
