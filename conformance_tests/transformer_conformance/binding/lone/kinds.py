"""Each kind of lone part. A definition is of a kind if some way of calling it behaves as one."""

from collections.abc import Callable, Iterator
from functools import partial

from transformer_conformance.binding.attempts import Binding, Failures, best
from transformer_conformance.binding.lone.experts import experts_bindings
from transformer_conformance.binding.lone.optimising import adam_bindings, clipping_bindings
from transformer_conformance.binding.lone.rotary import rotary_bindings
from transformer_conformance.binding.lone.sampler import sampler_bindings
from transformer_conformance.binding.lone.schedule import schedule_bindings
from transformer_conformance.binding.recipe import Subject
from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.harness.target_code import target_code

_BINDINGS: dict[str, Callable[[Failures], Iterator[Binding]]] = {
    "rotary": rotary_bindings,
    "sampler": sampler_bindings,
    "rate_schedule": schedule_bindings,
    "gradient_clipping": clipping_bindings,
    "adam": adam_bindings,
    "mixture_of_experts": experts_bindings,
}


def _shown(kind: str, failures: Failures) -> str | None:
    with target_code():  # A result of no expected form ends this probe, and not the others.
        return kind if next(_BINDINGS[kind](failures), None) else None


def _bind(subject: Subject) -> Binding:
    failures = Failures(subject)
    return best(failures, _BINDINGS[subject.kind](failures))


LONE_PROBES = {kind: partial(_shown, kind) for kind in _BINDINGS}
LONE_BINDERS = dict.fromkeys(_BINDINGS, _bind)


def is_stepped(definition: Definition) -> bool:
    """An optimiser or a scheduler. It takes no input, and its `step` does no training."""
    names = definition.all_mentions
    return (
        definition.is_class
        and bool(names & {"param_groups", "base_lrs", "grad"})
        and (not names & {"backward", "save", "open"})
    )
