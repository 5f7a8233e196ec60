"""What the example did not reach: parameters, arguments and methods."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from transformer_conformance.observing.calls import Call
from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.anatomy import Anatomy
from transformer_conformance.observing.tracing.graph import Graph, Place, ancestors
from transformer_conformance.observing.tracing.taps import is_mask
from transformer_conformance.reporting.results import Unjudged

_LIBRARIES = ("torch", "transformers")


def account_for_parameters(model: nn.Module, anatomy: Anatomy, ledger: Ledger) -> None:
    graph = anatomy.cut.graph
    read = {node.parameter for node in graph.nodes}
    names = [name for name, _ in model.named_parameters()]
    ran = {node.step.place.module for node in graph.nodes if node.step}
    parts = (*anatomy.attentions.values(), *anatomy.activations.values(), *anatomy.norms.values())
    judged = {part.place.module: part.place for part in parts}
    expert_taps = (tap for experts in anatomy.experts.values() for tap in experts.writers)
    of_experts = {_numberless(tap.step.place.module).rpartition("#")[0] for tap in expert_taps} - {
        ""
    }

    unrun: dict[str, list[str]] = defaultdict(list)
    for name in (name for name in names if name not in read):
        owner = name.rpartition(".")[0]
        if owner in judged and owner:
            message = f"its parameter {name.rpartition('.')[2]} is never used"
            ledger.differs("GEN-7", message, judged[owner], choice=("unused_parts", "present"))
        elif owner in ran:
            ledger.unjudged.append(
                Unjudged(name=name, kind="parameter", reason="the example does not use it")
            )
        else:
            unrun[_outermost_unrun(owner, ran)].append(name)
    for module in unrun:
        if any(_numberless(module).startswith(prefix) for prefix in of_experts):
            ledger.unjudged.append(
                Unjudged(name=module, kind="module", reason="no token chose this expert")
            )
        elif _is_skipped(module, ran):
            message = "this module is never called, although its twins in other layers are"
            choice, place = ("unused_parts", "present"), Place(module, "", 0)
            ledger.differs("GEN-7", message, place, "sublayer-unused", choice=choice)
        else:
            reason = (
                "it did not run; give an example that reaches it, or --expect unused_parts=present"
            )
            blocks = not ledger.is_declared("unused_parts", "present") and not ledger.is_published
            ledger.unjudged.append(
                Unjudged(name=module, kind="module", reason=reason, blocks=blocks)
            )
    listed = {name for item in ledger.unjudged for name in item.name.split(", ")}
    lawful = [name for name in names if name in read and name not in ledger.compared | listed]
    for name in dict.fromkeys(_numberless(name).replace("#", "*") for name in lawful):
        ledger.unjudged.append(
            Unjudged(name=name, kind="parameter", reason="only the laws reach it")
        )


def account_for_arguments(
    model: nn.Module, given: Call, graphs: list[Graph], ledger: Ledger
) -> None:
    results = (view.node for graph in graphs for view in graph.results if view)
    used = {node.argument for node in ancestors(results)}
    for name, x in given.tensors.items():
        if name in used:
            continue
        hides_keys = is_mask(x) and x.ndim == 2 and not (x == x[:, :1]).all()
        if hides_keys and not ledger.passes.keys() & {"MSK-1", "MSK-2"}:
            message = f"the argument {name} marks some positions, and has no effect"
            ledger.differs("MSK-2", message, None, "mask-ignored")
        else:
            ledger.unjudged.append(
                Unjudged(name=name, kind="argument", reason="it has no effect on this call")
            )
    for name, declared in inspect.signature(model.forward).parameters.items():
        if name not in given.names and declared.default is not declared.empty:
            ledger.unjudged.append(
                Unjudged(name=name, kind="argument", reason="the example does not pass it")
            )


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
    return re.sub(r"\d+(?=\.|$)", "#", path)


def _outermost_unrun(module: str, ran: set[str]) -> str:
    parts = module.split(".")
    prefixes = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
    return next((p for p in prefixes if not any(f"{r}.".startswith(f"{p}.") for r in ran)), module)


def _is_skipped(module: str, ran: set[str]) -> bool:
    return any(f"{_numberless(other)}.".startswith(f"{_numberless(module)}.") for other in ran)
