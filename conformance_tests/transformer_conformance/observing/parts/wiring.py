"""How each sub-layer is joined to the residual stream, and where its norms are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.comparing import tidy
from transformer_conformance.observing.parts.sums import Sums, Terms
from transformer_conformance.observing.tracing.cutting import Cut
from transformer_conformance.observing.tracing.graph import Node, Place, View, ancestors


@dataclass(eq=False)
class Sublayer:
    role: str
    """self-attention, cross-attention, feed-forward or experts."""
    reads: View
    written: Node
    """The part whose output it hands to the stream."""
    place: Place
    part: object
    stack: int = 0

    stream: Terms = field(default_factory=dict)
    """The state of the stream that it reads. The fields from here on are found by `connect`."""
    norms: dict[str, Node] = field(default_factory=dict)
    """Those on its input, on its output and on the sum, by those three words."""
    total: Terms = field(default_factory=dict)
    """The sum that its output enters."""
    multiplier: float = 1.0
    carried: float = 1.0
    """The factor on the stream in that sum."""
    has_residual: bool = False
    is_parallel: bool = False
    reads_a_norm: bool = False
    """Whether the stream itself has just been normalised."""

    @property
    def requirement(self) -> str:
        return "DEC-1" if self.role == "cross-attention" else "ENC-1"

    @property
    def placement(self) -> str:
        names = {"input": "pre-norm", "output": "output-norm", "sum": "post-norm"}
        if self.norms.keys() >= {"input", "output"}:
            return "sandwich norms"
        return " and ".join(names[where] for where in self.norms) or "no norm"


class Wiring:
    def __init__(self, cut: Cut, sums: Sums, sublayers: Sequence[Sublayer]) -> None:
        self._cut, self._sums, self.sublayers = cut, sums, sublayers
        self._written = {sublayer.written for sublayer in sublayers}
        entries = {
            node: sums.terms(norm.inputs[0])
            for node, norm in cut.norms.items()
            if cut.is_in_stream(node)
        }
        self._entries: Mapping[Node, Terms] = entries
        views = [*(tap.input for tap in cut.taps.values()), *cut.outputs, *cut.read_by_cores]
        views += [cut.norms[node].inputs[0] for node in entries]
        self._states = [sums.terms(view) for view in sorted(views, key=lambda v: v.node.order)]

    def connect(self) -> None:
        for sublayer in self.sublayers:
            self._connect(sublayer)

    def upstream(self, view: View) -> list[tuple[Terms, Node | None]]:
        """What `view` is, and then what that is made from, for as long as it is one part alone.

        Each state comes with the last norm that lies between it and `view`.
        """
        chain: list[tuple[Terms, Node | None]] = [(self._sums.terms(view), None)]
        while len(chain[-1][0]) == 1:
            (node,), norm = chain[-1]
            if node in self._entries:
                chain.append((self._entries[node], node))
            elif node in self._cut.taps and node not in self._written:
                chain.append((self._sums.terms(self._cut.taps[node].input), norm))
            elif (
                node not in self._written
                and node in self._cut.cores
                and len(self._cut.cores[node].inputs) == 1
            ):
                chain.append((self._sums.terms(self._cut.cores[node].inputs[0]), norm))
            else:
                break
        return chain

    def norm_of(self, state: Terms) -> Node | None:
        """The norm of this state, if nothing else reads the state."""
        norms = [node for node, entry in self._entries.items() if entry == state]
        readers = [other for other in self._states if state.keys() <= other.keys()]
        return norms[0] if len(norms) == 1 == len(readers) else None

    def _connect(self, sublayer: Sublayer) -> None:
        written = sublayer.written
        total = self.first_state_with(written)
        # Routed and shared experts are added up before they are normalised.
        if total.keys() <= self._written and (norm := self.norm_of(total)):
            beyond = self.first_state_with(norm)
            if self._carries(beyond, norm, sublayer):
                written, total, sublayer.norms["output"] = norm, beyond, norm
        sublayer.total = total
        chain = self.upstream(sublayer.reads)
        sublayer.stream, norm = chain[-1]
        for state, norm_on_the_way in chain:
            if state and state.keys() <= total.keys() - {written}:
                sublayer.has_residual, sublayer.stream, norm = True, state, norm_on_the_way
                # Earlier terms may also come by a long skip connection.
                latest = max(state, key=lambda node: node.order)
                carried = total[latest] / state[latest]
                sublayer.multiplier = tidy(total[written] / carried, 1e-6)
                sublayer.carried = tidy(carried, 1e-6)
                break
        sublayer.reads_a_norm = sublayer.stream.keys() <= self._entries.keys()
        sublayer.norms = ({"input": norm} if norm else {}) | sublayer.norms
        if norm := self.norm_of(total):
            sublayer.norms["sum"] = norm

    def first_state_with(self, node: Node) -> Terms:
        return next((state for state in self._states if node in state), {})

    def _carries(self, state: Terms, norm: Node, sublayer: Sublayer) -> bool:
        """Whether `state` adds the norm's output to something from before the sub-layer."""
        before = ancestors([sublayer.reads.node])
        return not before.isdisjoint(state.keys() - {norm})


def judge_wiring(stack: Sequence[Sublayer], ledger: Ledger) -> None:
    """Of the sub-layers of one stack, in the order in which they ran."""
    for previous, sublayer in pairwise(stack):
        sublayer.is_parallel = (
            previous.stream == sublayer.stream and previous.total == sublayer.total
        )
    # The last sum of a pre-norm stack has a norm too, which is the final norm.
    for sublayer in stack:
        is_last = sublayer.total == stack[-1].total
        if is_last and len(sublayer.norms) > 1 and "sum" in sublayer.norms:
            del sublayer.norms["sum"]
            ledger.chooses("final_norm", "present")
    written = {sublayer.written for sublayer in stack}
    for index, sublayer in enumerate(stack):
        fault, message = _fault(sublayer, stack[:index])
        message = f"the {sublayer.role} {message}"
        if fault == "residual-missing" and not sublayer.total.keys() <= written:
            ledger.cannot_judge("a residual connection through other parts", sublayer.place)
        elif fault and ledger.unknown_parts:
            ledger.not_run[sublayer.requirement] = "the stream passes a part of no known kind"
        elif fault == "norm-missing":
            choice = "sublayer_norms", "absent"
            ledger.differs(sublayer.requirement, message, sublayer.place, fault, choice=choice)
        elif fault:
            ledger.breaks(sublayer.requirement, message, sublayer.place, fault)
        else:
            ledger.holds(sublayer.requirement)
        if sublayer.has_residual:
            _judge_multiplier(sublayer, ledger)


def _judge_multiplier(sublayer: Sublayer, ledger: Ledger) -> None:
    requirement, multiplier, place = sublayer.requirement, sublayer.multiplier, sublayer.place
    if multiplier < 0:
        ledger.differs(requirement, f"the {sublayer.role} is subtracted from the stream", place)
    elif sublayer.is_parallel and (sublayer.carried, multiplier) == (2, 0.5):
        message = "a parallel block adds the stream to itself"
        ledger.breaks(requirement, message, place, "stream-added-twice")
    elif multiplier == 1:
        ledger.chooses("residual_multiplier", multiplier)
    else:
        message = f"the residual multiplier of the {sublayer.role} is {multiplier:.4g}"
        choice = "residual_multiplier", multiplier
        ledger.differs(requirement, message, place, choice=choice, constant=multiplier)


def _fault(sublayer: Sublayer, earlier: Sequence[Sublayer]) -> tuple[str, str]:
    if not sublayer.has_residual:
        if earlier and earlier[-1].stream and earlier[-1].stream.keys() <= sublayer.total.keys():
            return "residual-stale", "is added to the stream as it was one sub-layer before"
        return "residual-missing", "replaces the stream, and is not added to it"
    # The norm of the embeddings can serve as the first sub-layer's.
    if sublayer.norms or (sublayer.reads_a_norm and not earlier):
        return "", ""
    # Its input may be a norm's output. Is that norm the one that follows an earlier sum?
    state = sublayer.stream
    for other in reversed(earlier):
        if state.keys() != {other.norms.get("sum")} or "input" in other.norms:
            break
        state = other.stream
    is_spare = any(x.norms.keys() >= {"input", "sum"} and x.norms["sum"] in state for x in earlier)
    if len(state) == 1 and is_spare:
        return "residual-after-norm", "is added to its normalised input, and not to the stream"
    return "norm-missing", "has no norm on its input, its output or its sum"
