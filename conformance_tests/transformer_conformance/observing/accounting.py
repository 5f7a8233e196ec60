"""What the example did not reach: parameters, arguments and methods."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor, nn

from transformer_conformance.observing.axes import is_triangle
from transformer_conformance.observing.calls import Call
from transformer_conformance.observing.example import Example
from transformer_conformance.observing.laws.outputs import Outputs
from transformer_conformance.observing.laws.paths import changes_the_output
from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.anatomy import Anatomy
from transformer_conformance.observing.tracing.graph import Graph, Node, Place, ancestors
from transformer_conformance.observing.tracing.taps import is_mask
from transformer_conformance.reporting.results import Unjudged

_LIBRARIES = ("torch", "transformers")
_UNUSED = "unused_parts", "present"


def account_for_parameters(anatomy: Anatomy, outputs: Outputs, example: Example) -> None:
    graph, ledger = anatomy.cut.graph, anatomy.ledger
    names = [name for name, _ in outputs.subject.model.named_parameters()]
    read = {node.parameter for node in graph.nodes}
    used = {node.parameter for node in ancestors(view.node for view in graph.results if view)}
    _account_for_unread([name for name in names if name not in read], anatomy)
    _account_for_dropped([n for n in names if n in read - used], anatomy, outputs, example)

    ledger.compared -= _beside_unknown_cores(anatomy)
    listed = {name for item in ledger.unjudged for name in item.name.split(", ")}
    lawful = [name for name in names if name in used and name not in ledger.compared | listed]
    for name in dict.fromkeys(_numberless(name).replace("#", "*") for name in lawful):
        _list(ledger, name, "parameter", "only the laws reach it")


def _account_for_unread(names: list[str], anatomy: Anatomy) -> None:
    ledger = anatomy.ledger
    ran = {node.step.place.module for node in anatomy.cut.graph.nodes if node.step}
    places = [x.place for x in anatomy.attentions.values()]
    places += [x.place for x in anatomy.activations.values()]
    places += [x.place for x in anatomy.norms.values()]
    judged = {place.module: place for place in places if place.module}
    routed = [tap for tap in anatomy.cut.taps.values() if anatomy.cut.sum_at(tap.input).is_routed]
    of_experts = {_numberless(tap.step.place.module).rpartition("#")[0] for tap in routed} - {""}

    unrun: dict[str, list[str]] = defaultdict(list)
    for name in names:
        owner, _, own = name.rpartition(".")
        if owner in judged:
            message = f"its parameter {own} is never used"
            ledger.differs("GEN-7", message, judged[owner], choice=_UNUSED)
        elif owner in ran:
            _list(ledger, name, "parameter", "the example does not use it")
        else:
            unrun[_outermost_unrun(owner, ran)].append(name)
    for module in unrun:
        if any(_numberless(module).startswith(prefix) for prefix in of_experts):
            _list(ledger, module, "module", "no token chose this expert")
        elif _is_skipped(module, ran):
            message = "this module is never called, although its twins in other layers are"
            faults, place = _faults_of_dropping(module, anatomy), Place(module, "", 0)
            ledger.differs("GEN-7", message, place, *faults, choice=_UNUSED)
        else:
            reason = (
                "it did not run; give an example that reaches it, or --expect unused_parts=present"
            )
            _list(ledger, module, "module", reason, blocks=not ledger.is_declared(*_UNUSED))


def _account_for_dropped(
    names: list[str], anatomy: Anatomy, outputs: Outputs, example: Example
) -> None:
    """The graph says that what these parameters give goes nowhere."""
    ledger, cut = anatomy.ledger, anatomy.cut
    readers = {
        operand.parameter: node for node in reversed(cut.graph.nodes) for operand in node.operands
    }
    last_layer = max((node.order for node in anatomy.attentions), default=0)
    for module, name in {name.rpartition(".")[0]: name for name in reversed(names)}.items():
        node = readers.get(name)
        if not node or _is_a_head(node, last_layer) or ledger.unknown_parts:
            _list(ledger, module or name, "module", "the result does not depend on it")
        elif changes_the_output(name, -2, outputs, example):
            ledger.cannot_judge("code that runs outside PyTorch's operations", node.place)
        else:
            message = "what this module computes is never used"
            faults, place = _faults_of_dropping(module, anatomy), node.place
            ledger.differs("GEN-7", message, place, *faults, choice=_UNUSED, must_be_declared=True)


def _is_a_head(node: Node, last_layer: int) -> bool:
    """It reads one pooled vector, or runs after the last attention and outside any layer."""
    is_in_a_layer = "#" in _numberless(node.place.module)
    return node.view.rows == 1 or (node.order > last_layer and not is_in_a_layer)


def _faults_of_dropping(module: str, anatomy: Anatomy) -> list[str]:
    """By the kind of part that the module belongs to, and by what its twins in other layers are."""
    twin, owner = _numberless(module), module.rpartition(".")[0]
    is_norm = any(_numberless(norm.place.module) == twin for norm in anatomy.norms.values())
    for attention in anatomy.attentions.values():
        if attention.place.module == owner and is_norm:
            if attention.is_latent:
                return ["latent-unnormalised"]
            has_both = len(attention.core.stretch.bypassed) > 1
            return ["qk-norm-confused" if has_both else "qk-norm-skipped"]
    routers = (experts.router.step.place.module for experts in anatomy.experts.values())
    beside_experts = (router.rpartition(".")[0] for router in routers)
    if any(module.startswith(f"{parent}.") for parent in beside_experts if parent):
        return ["shared-expert-lost"]
    return [] if is_norm else ["sublayer-unused"]


def _beside_unknown_cores(anatomy: Anatomy) -> set[str]:
    """The matrices before and after a part of no known kind belong to that part."""
    cores, taps = anatomy.unknown_cores, anatomy.cut.taps
    made = {core.output.node for core in cores}
    beside = [taps[view.node] for core in cores for view in core.inputs if view.node in taps]
    beside += [tap for tap in taps.values() if tap.input.node in made]
    return {node.parameter for tap in beside for node in tap.parameters}


def _list(ledger: Ledger, name: str, kind: str, reason: str, blocks: bool = False) -> None:
    ledger.unjudged.append(Unjudged(name=name, kind=kind, reason=reason, blocks=blocks))


def account_for_arguments(
    model: nn.Module, given: Call, graphs: list[Graph], ledger: Ledger
) -> None:
    results = (view.node for graph in graphs for view in graph.results if view)
    used = {node.argument for node in ancestors(results)}
    for name, x in given.tensors.items():
        if name in used:
            continue
        if _marks_keys(x, is_causal="MSK-1" in ledger.passes) and "MSK-2" not in ledger.passes:
            message = f"the argument {name} marks some positions, and has no effect"
            ledger.differs("MSK-2", message, None, "mask-ignored")
        else:
            _list(ledger, name, "argument", "it has no effect on this call")
    for name, declared in inspect.signature(model.forward).parameters.items():
        if name not in given.names and declared.default is not declared.empty:
            _list(ledger, name, "argument", "the example does not pass it")


def _marks_keys(x: Tensor, is_causal: bool) -> bool:
    """Whether it is a padding mask that matters. Under a causal mask, one on the right does not."""
    if not is_mask(x) or x.ndim != 2 or is_triangle(x):
        return False
    changes = x[:, 1:] != x[:, :-1]
    is_on_the_right = (x[:, 0] == x[0, 0]).all() and changes.sum(1).max() <= 1
    is_usual_first = (x == x[0, 0]).float().mean() >= 0.5
    return bool(changes.any() and not (is_causal and is_on_the_right and is_usual_first))


def methods_never_run(model: nn.Module, ran: set[object]) -> Iterator[Unjudged]:
    """The public methods that the authors of its modules wrote. `ran` holds code objects."""
    classes = dict.fromkeys(cls for module in model.modules() for cls in type(module).__mro__)
    for cls in classes:
        if issubclass(cls, nn.Module) and cls.__module__.partition(".")[0] not in _LIBRARIES:
            for name, value in vars(cls).items():
                code = getattr(inspect.unwrap(value), "__code__", None) if callable(value) else None
                if code and code not in ran and not name.startswith("_"):
                    yield Unjudged(
                        name=f"{cls.__name__}.{name}",
                        kind="function",
                        reason="the example never runs it",
                    )


def _numberless(path: str) -> str:
    return re.sub(r"\b\d+\b", "#", path)


def _outermost_unrun(module: str, ran: set[str]) -> str:
    parts = module.split(".")
    prefixes = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
    return next((p for p in prefixes if not any(f"{r}.".startswith(f"{p}.") for r in ran)), module)


def _is_skipped(module: str, ran: set[str]) -> bool:
    return any(f"{_numberless(other)}.".startswith(f"{_numberless(module)}.") for other in ran)
