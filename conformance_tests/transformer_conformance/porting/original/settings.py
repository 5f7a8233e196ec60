"""The measured settings of a stage, such as its heads or its eps, in the port and the original."""

from collections.abc import Iterator
from typing import NamedTuple

from transformer_conformance.observing.parts.attention import Attention
from transformer_conformance.observing.tracing.graph import in_order
from transformer_conformance.porting.original.side import Side, Stage


class Setting(NamedTuple):
    name: str
    value: object
    is_decisive: bool = True
    """Whether no change of the weights could make up for another value."""


def differing_settings(
    port: Side, ours: Stage, original: Side, theirs: Stage
) -> Iterator[tuple[str, bool]]:
    """Each difference in words, and whether it is decisive."""
    wanted = {setting.name: setting.value for setting in _settings(original, theirs)}
    for name, value, is_decisive in _settings(port, ours):
        if wanted.get(name, value) != value:
            yield f"{name} is {value}, and the original's is {wanted[name]}", is_decisive


def _settings(side: Side, stage: Stage) -> Iterator[Setting]:
    anatomy, nodes = side.anatomy, in_order(stage.nodes)
    roles = dict.fromkeys(sublayer.role for sublayer in stage.sublayers)
    yield Setting("the sub-layer", " and ".join(roles) or "absent", False)
    norms = [anatomy.norms[node] for node in nodes if node in anatomy.norms]
    yield Setting("the number of norms", len(norms), False)
    for sublayer in stage.sublayers:
        yield Setting("the wiring", sublayer.placement, False)
        yield Setting("the residual multiplier", f"{sublayer.multiplier:.4g}", False)
    if norms:
        yield Setting("the kind of norm", ", ".join(sorted({x.kind for x in norms})), False)
        yield Setting("eps", ", ".join(sorted({f"{x.eps:.3g}" for x in norms})))
    if activations := {str(anatomy.activations[n]) for n in nodes if n in anatomy.activations}:
        yield Setting("the activation", ", ".join(sorted(activations)))
    for node in nodes:
        if node in anatomy.experts:
            yield Setting("the routing", str(anatomy.experts[node]), False)
        if node in anatomy.attentions and anatomy.attentions[node].is_sound:
            yield from _of_attention(side, anatomy.attentions[node])


def _of_attention(side: Side, attention: Attention) -> Iterator[Setting]:
    form, rotary = attention.form, attention.rotary
    yield Setting("the number of heads", form.columns.heads)
    yield Setting(
        "the factor on the scores, beside 1 / √d_k,", f"{attention.score_multiplier:.3g}", False
    )
    yield Setting("the rotation", str(rotary).partition(", ")[2] if rotary else "absent", False)
    yield Setting("the cap on the scores", form.cap or "absent")
    yield Setting("the bias on the scores", attention.bias or "absent", False)
    for stack in side.architecture.stacks.values():
        if attention in stack.sights:
            yield Setting("the mask", str(stack.sights[attention]))
