"""Judging the sub-layers of one stack together: their order, their masks and their likeness."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise

from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.activations import Activation
from transformer_conformance.observing.parts.attention import Attention
from transformer_conformance.observing.parts.experts import Experts
from transformer_conformance.observing.parts.norms import Norm
from transformer_conformance.observing.parts.siblings import judge_siblings
from transformer_conformance.observing.parts.stacks import Stacks
from transformer_conformance.observing.parts.wiring import Sublayer
from transformer_conformance.observing.tracing.graph import Node, Place

_ATTENTION_TRAITS: dict[str, Callable[[Attention], Hashable]] = {
    "the cap on the scores": lambda attention: attention.form.cap or "absent",
    "the sink": lambda attention: "absent" if attention.form.sinks is None else "present",
    "the output gate": lambda x: "absent" if x.form.columns.gate is None else "present",
    "the bias on the scores": lambda attention: attention.bias or "absent",
}


def judge_order(stack: Sequence[Sublayer], stacks: Stacks, ledger: Ledger) -> None:
    """What each sub-layer reads, and what follows its last product."""
    crosses = any(sublayer.role == "cross-attention" for sublayer in stack)
    for previous, sublayer in pairwise(stack):
        if crosses and previous.role == sublayer.role == "self-attention":
            message = "a second self-attention stands where other layers attend to the encoder"
            ledger.breaks("DEC-1", message, sublayer.place, "memory-unread")
    for sublayer in stack:
        part, place = sublayer.part, sublayer.place
        if part is None:
            message = "nothing lies between the two products of the feed-forward network"
            ledger.breaks("FFN-1", message, place, "activation-missing")
        if last := stacks.anatomy.activations.get(sublayer.written):
            message = f"{last} follows the last product of the {sublayer.role}"
            if last.is_gated:
                choice = "other_activation", "present"
                ledger.differs(sublayer.requirement, message, last.place, choice=choice)
            elif isinstance(part, Attention):
                ledger.breaks("MHA-1", message, last.place, "projections-rectified")
            else:
                ledger.breaks("FFN-1", message, last.place, "activation-last")
        if isinstance(part, Attention):
            _judge_projections(sublayer, part, stacks, ledger)


def _judge_projections(
    sublayer: Sublayer, attention: Attention, stacks: Stacks, ledger: Ledger
) -> None:
    columns, place = attention.form.columns, attention.place
    if sublayer.written in stacks.anatomy.attentions and columns.heads > 1:
        choice, fault = ("output_projection", "elsewhere"), "output-projection-missing"
        ledger.differs("MHA-1", "no product follows the heads", place, fault, choice=choice)
    keys = stacks.sums.terms(stacks.read_by(attention.source(columns.key)))
    if sublayer.role == "self-attention" and "input" in sublayer.norms and keys == sublayer.stream:
        message = "the queries come from the norm, and the keys from its input"
        ledger.breaks("ENC-1", message, place, "queries-normed-only")


def judge_likeness(
    stack: Sequence[Sublayer], norms: Sequence[Norm], stacks: Stacks, ledger: Ledger
) -> None:
    """`norms` are those of the sub-layers, and the final one."""
    kinds = {"RMS": "mean-kept", "layer": "rms-centred"}
    by_kind = [(norm.kind, norm.place) for norm in norms]
    judge_siblings("the kind of norm", by_kind, ledger, lambda odd, usual: kinds[str(odd)])
    judge_siblings("eps", [(norm.eps, norm.place) for norm in norms], ledger)
    judge_siblings("the gain", [("1 + g" if n.adds_one else "g", n.place) for n in norms], ledger)
    if not (ledger.is_broken("ENC-1", "DEC-1") or ledger.unknown_parts):
        wired = [x for x in stack if x.has_residual]
        placements = [(x.placement, x.place) for x in wired]
        judge_siblings("the wiring", placements, ledger, _wiring_fault, ends_may_differ=True)
        judge_siblings("the residual multiplier", [(x.multiplier, x.place) for x in wired], ledger)
    activations = [x.part for x in stack if isinstance(x.part, Activation)]
    if not ledger.is_broken("FFN-1", "GLU-1"):
        judge_siblings("the activation", [(str(x), x.place) for x in activations], ledger)
    for role in ("self-attention", "cross-attention"):
        parts = (sublayer.part for sublayer in stack if sublayer.role == role)
        _judge_attentions([x for x in parts if isinstance(x, Attention) and x.is_sound], ledger)
    mixtures = [x.part for x in stack if isinstance(x.part, Experts)]
    judge_siblings("the weighting", [(x.weighting, x.place) for x in mixtures], ledger)
    judge_siblings("the number of chosen experts", [(x.active, x.place) for x in mixtures], ledger)
    _judge_sharing(stack, stacks, ledger)


def _wiring_fault(odd: Hashable, usual: Hashable) -> str:
    is_moved = (odd, usual) == ("pre-norm and post-norm", "sandwich norms")
    return "output-norm-after-sum" if is_moved else ""


def _judge_attentions(attentions: Sequence[Attention], ledger: Ledger) -> None:
    for trait, measure in _ATTENTION_TRAITS.items():
        judge_siblings(trait, [(measure(x), x.place) for x in attentions], ledger)
    judge_siblings(
        "the number of norms in attention",
        [(len(x.core.stretch.bypassed), x.place) for x in attentions],
        ledger,
        lambda odd, usual: "qk-norm-skipped" if odd in (0, 1) and usual == 2 else "",
    )
    judge_siblings(
        "the number of heads",
        [(x.form.columns.heads, x.place) for x in attentions],
        ledger,
        lambda odd, usual: "heads-not-split" if odd == 1 else "",
        ends_may_differ=True,
    )
    judge_siblings(
        "the rotation",
        [(f"({x.rotary})" if x.rotary else "absent", x.place) for x in attentions],
        ledger,
        lambda odd, usual: "rotary-one-sided" if odd == "absent" else "",
        ends_may_differ=True,
    )


def _judge_sharing(stack: Sequence[Sublayer], stacks: Stacks, ledger: Ledger) -> None:
    """One matrix or one norm in two places of a stack."""
    uses: list[tuple[Hashable, Place]] = []
    taps = stacks.cut.taps
    for sublayer in stack:
        own = [sublayer.written]
        if isinstance(sublayer.part, Attention):
            own += [view.node for view in sublayer.part.core.stretch.inputs]
        for tap in (
            taps[node] for node in own if node in taps and taps[node].weight.node.parameter
        ):
            uses.append(((tap.weight.node, tap.weight.offset), tap.step.place))
    norms: dict[Node, None] = dict.fromkeys(n for x in stack for n in x.norms.values())
    for stretch in (stacks.cut.norms[node] for node in norms):
        uses += [(node, stretch.place) for node in stretch.parameters[:1]]
    counts = Counter(key for key, _ in uses)
    for place in dict.fromkeys(place for key, place in uses if counts[key] > 1):
        message, choice = "one parameter serves in several places", ("layers", "shared")
        ledger.differs("GEN-7", message, place, "parameters-shared", choice=choice)
