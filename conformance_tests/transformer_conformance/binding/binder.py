"""Binding all the definitions of a target."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from transformer_conformance.binding import hints
from transformer_conformance.binding.arrangement import Arrangement
from transformer_conformance.binding.attempts import Binding, Failures, NoComponent, builds
from transformer_conformance.binding.attending import attending_inputs, bind_attending
from transformer_conformance.binding.hints import Fixed
from transformer_conformance.binding.lone.kinds import LONE_BINDERS, is_stepped
from transformer_conformance.binding.loss import bind_loss
from transformer_conformance.binding.model import bind_model
from transformer_conformance.binding.others import bind_average, bind_bleu
from transformer_conformance.binding.pins import SKIP, Pin, read_pin
from transformer_conformance.binding.pointwise import WITHIN_A_MODEL, bind_pointwise
from transformer_conformance.binding.positions import bind_causal_mask, bind_positions
from transformer_conformance.binding.recipe import Recipe, Subject
from transformer_conformance.binding.recognition import RECOGNISED, recognise
from transformer_conformance.binding.recurrent.attention import bind_alignment
from transformer_conformance.binding.recurrent.cell import bind_cell
from transformer_conformance.binding.recurrent.decoder import bind_decoder
from transformer_conformance.binding.recurrent.encoder import bind_encoder
from transformer_conformance.binding.schedule import bind_schedule
from transformer_conformance.binding.search import bind_search
from transformer_conformance.binding.softmax import bind_softmax
from transformer_conformance.binding.unbound import unbound
from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.discovery.effects import first_effect
from transformer_conformance.discovery.kernels import (
    is_autograd_function,
    kernel_tools,
    part_of_a_kernel,
)
from transformer_conformance.discovery.kinds import (
    ALIGNING,
    ATTENDING,
    KIND_OF,
    RECURRENT,
    suggested_kind,
)
from transformer_conformance.harness.target_code import quiet, step
from transformer_conformance.libraries import load_library
from transformer_conformance.libraries.base import Library
from transformer_conformance.records.exceptions import Unverifiable, Violation
from transformer_conformance.records.settings import Settings
from transformer_conformance.records.target_component import TargetComponent
from transformer_spec import InputError

_BINDERS: dict[str, Callable[[Subject], Binding]] = {
    "softmax": bind_softmax,
    "layer_norm": bind_pointwise,
    "rms_norm": bind_pointwise,
    "feed_forward": bind_pointwise,
    "embedding": bind_pointwise,
    "dropout": bind_pointwise,
    "positional_encoding": bind_positions,
    "causal_mask": bind_causal_mask,
    ATTENDING: bind_attending,
    "transformer": bind_model,
    "label_smoothed_loss": bind_loss,
    "learning_rate": bind_schedule,
    "beam_search": bind_search,
    "checkpoint_average": bind_average,
    "bleu": bind_bleu,
    "lstm_cell": bind_cell,
    "bidirectional_encoder": bind_encoder,
    ALIGNING: bind_alignment,
    "bahdanau": bind_decoder,
    "luong": bind_decoder,
    **LONE_BINDERS,
}

_OBSERVED = "no call of it was found"
"""Of a PyTorch model. A report has this only where it was not observed."""
_OTHER_LIBRARIES = {"tensorflow", "haiku", "equinox", "mxnet", "paddle", "mlx"}
_ON_JAX = {"jax", "flax", "keras"}
_INVERSION = r"~|logical_not|== *(0|False)|\b1(\.0?)? *- |masked_fill|where|\bnot\b|\.eq\(0"


class Binder:
    """Recognises and binds a definition on first use, and once."""

    def __init__(
        self, definitions: Sequence[Definition], settings: Settings, matches_models: bool = False
    ) -> None:
        """`definitions` are all that the target has, whether asked for or not.

        A whole PyTorch model is left to be observed, unless it `matches_models`.
        """
        self._matches_models = matches_models
        self._all, self._device, self._held = definitions, settings.device, settings.held
        self.pins = {name: read_pin(name, table) for name, table in settings.bind.items()}
        self._arrangements: dict[tuple[str, ...], Arrangement] = {}
        self._kinds: dict[Definition, str | None] = {}
        self._outcomes: dict[Definition, Binding | TargetComponent | str] = {}
        self._presumed: set[Definition] = set()
        """Those that only their name or their code suggests to be of their kind."""
        self._kernels: dict[tuple[Definition, str], Subject] = {}
        self._why_not: dict[Definition, str] = {}
        self._effects: dict[Definition, str] = {}

    def kind(self, definition: Definition) -> str | None:
        """What a pin says, or else what its behaviour shows, or else what its name suggests."""
        if definition not in self._kinds:
            self._kinds[definition] = None  # It may be built from itself.
            self._kinds[definition] = self._find_kind(definition)
        return self._kinds[definition]

    def entry(self, definition: Definition) -> TargetComponent | str:
        """Or why it is no component."""
        if not self.kind(definition):
            return self._why_not.get(definition, "no probe showed it to be a component")
        outcome = self._outcome(definition)
        if isinstance(outcome, Binding):
            return self._agreeing(definition, outcome)
        if isinstance(outcome, TargetComponent) and isinstance(outcome.make, Unverifiable):
            inner = self._of_kind("transformer", definition.direct_uses)
            for binding in self._bound(inner) if outcome.component == "transformer" else ():
                if binding.entry.settled.get("stacks") != "encoder_only":
                    return f"a wrapper around {binding.entry.name}, which cannot be called itself"
        return outcome

    def is_doubtful(self, definition: Definition) -> bool:
        """Alone it would be unverified, and no pin asks for it."""
        outcome = self._outcome(definition)
        if isinstance(outcome, TargetComponent):
            doubtful = isinstance(outcome.make, Unverifiable)
        else:
            doubtful = isinstance(outcome, Binding) and bool(outcome.beyond)
        return doubtful and not self._pin(definition).component

    def is_left_to_a_user(self, definition: Definition) -> bool:
        """It is doubtful, and one that contains it is compared as a whole."""
        wholes = self._bound(self.users(definition)) if self.is_doubtful(definition) else []
        return any(not (whole.entry.unmatched or whole.beyond) for whole in wholes)

    def as_a_model(self, definition: Definition) -> Subject | None:
        """None unless it is in PyTorch, and could be more than a part that is compared alone."""
        pinned = self._pin(definition).component
        if KIND_OF.get(pinned or "", pinned) not in (None, "transformer"):
            return None
        if not self._is_in_torch(definition) or is_autograd_function(definition):
            return None
        suggested = [suggested_kind(d, self._all) for d in (definition, *definition.uses)]
        if not pinned and suggested[0] != "transformer":
            if set(suggested) & set(RECURRENT) or self._is_a_part(definition):
                return None
            if not suggested[0] and self._effect(definition):
                return None
        return self._subject(definition, "transformer")

    def seems_a_model(self, definition: Definition) -> bool:
        kind = self.kind(definition)
        is_a_stack = kind == ATTENDING and isinstance(self._outcome(definition), str)
        return kind == "transformer" or (is_a_stack and definition.is_class)

    def heading(self, definition: Definition, is_deep: bool) -> str:
        """The component under which the observation of it is reported."""
        if pinned := self._pin(definition).component:
            return pinned
        if is_deep or not self.kind(definition):
            self._kinds[definition] = "transformer"
            self._outcomes[definition] = _OBSERVED
            return "transformer"
        outcome = self._outcome(definition)
        entry = outcome.entry if isinstance(outcome, Binding) else outcome
        return "transformer" if isinstance(entry, str) else entry.component

    def _is_a_part(self, definition: Definition) -> bool:
        kind = self.kind(definition) if definition.is_class else None
        if kind in (None, "transformer"):
            return False
        outcome = self._outcome(definition)
        if isinstance(outcome, Binding):
            return bool(outcome.entry.flaw) or not (outcome.entry.unmatched or outcome.beyond)
        return isinstance(outcome, TargetComponent) and isinstance(outcome.make, Violation)

    def _is_in_torch(self, definition: Definition) -> bool:
        with suppress(Unverifiable):
            return self._library(definition).name == "torch"
        return False

    def has_parameters(self, definition: Definition) -> bool:
        """A module that cannot be built is taken to have some."""
        if not definition.is_module:
            return False
        if definition in self._why_not:
            return True
        with suppress(Exception), step(definition.label), quiet():
            subject = self._subject(definition, ATTENDING)
            return attending_inputs(next(builds(Failures(subject)))) == "states"
        return True

    def users(self, definition: Definition) -> list[Definition]:
        return [other for other in self._all if definition in other.uses]

    def parts_given(self, definition: Definition) -> list[Definition]:
        """The parts that its constructor takes ready-made."""
        outcome = self._outcome(definition)
        values = outcome.recipe.arguments.values() if isinstance(outcome, Binding) else ()
        parts = [value.subject.definition for value in values if isinstance(value, Recipe)]
        classes = {
            getattr(value.value, "__name__", "") for value in values if isinstance(value, Fixed)
        }
        parts += [other for other in self._all if other.name in classes]
        return [*parts, *(inner for part in parts for inner in part.uses)]

    def _effect(self, definition: Definition) -> str:
        if definition not in self._effects:
            self._effects[definition] = first_effect(definition, _is_setting)
        return self._effects[definition]

    def _pin(self, definition: Definition) -> Pin:
        return self.pins.get(definition.name, Pin())

    def _of_kind(self, kind: str, definitions: Iterable[Definition]) -> list[Definition]:
        return [definition for definition in definitions if self.kind(definition) == kind]

    def _find_kind(self, definition: Definition) -> str | None:
        if pinned := self._pin(definition).component:
            return None if pinned == SKIP else KIND_OF.get(pinned, pinned)
        if reason := part_of_a_kernel(definition, self.users(definition)):
            self._why_not[definition] = reason
            return None
        suggested = suggested_kind(definition, self._all)
        if suggested and suggested not in RECOGNISED:
            return suggested
        if not suggested and not (definition.takes_input or is_stepped(definition)):
            self._why_not[definition] = "no check ran it"
            return None
        if not suggested and (effect := self._effect(definition)):
            self._why_not[definition] = f"it was not tried, since it uses {effect}"
            return None
        shown = None
        try:
            with step(definition.label), quiet(), self._library(definition).seeded(0):
                shown = recognise(partial(self._subject, definition), suggested)
        except InputError:
            raise
        except Exception as error:  # If it is bound all the same, its binder meets this again.
            self._why_not[definition] = f"it could not be tried: {error}"
        if suggested and not shown:
            self._presumed.add(definition)
        return shown or suggested

    def _outcome(self, definition: Definition) -> Binding | TargetComponent | str:
        if definition not in self._outcomes:
            self._outcomes[definition] = "it is built from itself"
            self._outcomes[definition] = self._bind(definition)
        return self._outcomes[definition]

    def _bound(self, definitions: Iterable[Definition]) -> list[Binding]:
        outcomes = [self._outcome(d) for d in definitions if self.kind(d)]
        return [outcome for outcome in outcomes if isinstance(outcome, Binding)]

    def _bind(self, definition: Definition) -> Binding | TargetComponent | str:
        kind, pinned = self.kind(definition), self._pin(definition).component
        assert kind
        if kind == "transformer" and not self._matches_models and self._is_in_torch(definition):
            return _OBSERVED
        if not pinned and (reason := self._left_out(definition, kind)):
            return reason
        if kind not in _BINDERS:
            raise InputError(f"{definition.name}: a {kind} is checked only through an adapter")
        try:
            with step(definition.label), quiet():
                subject = self._subject(definition, kind)
            subject = replace(
                subject,
                presumed=definition in self._presumed,
                beyond=self._beyond(definition, kind),
            )
            with step(definition.label), quiet(), subject.library.seeded(0):
                binding: Binding = subject.finished(_BINDERS[kind](subject))
                return binding
        except NoComponent as reason:
            return str(reason)
        except InputError:
            raise
        except Exception as error:
            return unbound(definition, kind, pinned, error)

    def _left_out(self, definition: Definition, kind: str) -> str:
        """Why it needs no binding of its own, if so."""
        if kind == "embedding" and self._of_kind("positional_encoding", definition.uses):
            return WITHIN_A_MODEL
        if kind == "transformer":
            whole = self._covering(definition)
        elif kind in ("bleu", "beam_search") or is_autograd_function(definition):
            callers = self._bound(self._of_kind(kind, self.users(definition)))
            whole = next((binding.entry.name for binding in callers), "")
        else:
            return ""
        return whole and f"{whole} is checked in its place"

    def _covering(self, definition: Definition) -> str:
        """A bound model that contains it or, for a function that builds one, the class itself."""
        if definition.is_class:
            wholes = [user for user in self.users(definition) if user.is_class]
        else:
            wholes = definition.direct_uses
        bound = self._bound(self._of_kind("transformer", wholes))
        found = [binding.entry for binding in bound if not binding.entry.unmatched]
        both = [
            e for e in found if definition.is_class or e.settled.get("stacks") != "encoder_only"
        ]
        return both[0].name if both else ""

    def _beyond(self, definition: Definition, kind: str) -> str:
        """A part of it that the paper's layers and model have no place for."""
        if kind not in (ATTENDING, "transformer") or kernel_tools(definition) is not None:
            return ""
        if norms := self._of_kind("rms_norm", definition.uses):
            return f"{norms[0].name}, an RMS norm"
        # Binding the parts first also shows best which weight is which.
        parts = self._bound(self._of_kind(ATTENDING, reversed(definition.uses)))
        return next((part.beyond for part in parts if part.beyond), "")

    def _subject(self, definition: Definition, kind: str) -> Subject:
        subject, tools = self._plain_subject(definition, kind), kernel_tools(definition)
        if tools is None or kind == "transformer":
            return subject
        if (definition, kind) not in self._kernels:
            from transformer_conformance.binding.kernels import as_kernel  # It imports PyTorch.

            self._kernels[definition, kind] = as_kernel(subject, tools, self._device)
        return self._kernels[definition, kind]

    def _plain_subject(self, definition: Definition, kind: str) -> Subject:
        beside = [d for d in self._all if d.file == definition.file and d is not definition]
        return Subject(
            definition,
            kind,
            self._library(definition),
            self._pin(definition),
            parts=partial(self._parts_beside, definition) if kind == ATTENDING else dict,
            configs=[d for d in self._all if d.is_configuration],
            users=[d for d in self.users(definition) if d.is_class or d.takes_input],
            neighbours=[d for d in beside if d.takes_input and not self._effect(d)],
            held=self._held,
            arrangements=self._arrangements,
        )

    def _parts_beside(self, definition: Definition) -> dict[str, list[Recipe]]:
        """By component, for a constructor that takes ready-made parts."""
        folder = definition.file and definition.file.parent
        beside = [
            other
            for other in self._all
            if other.is_class and other.file and other.file.parent == folder
            if other is not definition and definition not in other.uses
            if self.kind(other) in (ATTENDING, "feed_forward", "layer_norm")
        ]
        parts = defaultdict(list)
        for binding in self._bound(beside):
            parts[binding.entry.component].append(binding.recipe)
        return parts

    def _library(self, definition: Definition) -> Library:
        packages, around = definition.all_packages, self.users(definition) or self._all
        if other := _OTHER_LIBRARIES & packages:
            raise Unverifiable(
                f"it is written in {min(other)}; NumPy, PyTorch, JAX, Flax and Keras 3 are "
                "supported"
            )
        source = definition.source
        beside = {p for d in around for p in d.all_packages} or (
            {*map(source.package_of, source.binders)} if source else set()
        )
        in_torch = "torch" in packages or ("numpy" not in packages and "torch" in beside)
        name = "jax" if packages & _ON_JAX else "torch" if in_torch else "numpy"
        try:
            return load_library(name, self._device)
        except InputError as error:
            if name == "torch":
                raise
            # The target's other code can still be judged.
            raise Unverifiable(str(error)) from error

    def _agreeing(self, definition: Definition, binding: Binding) -> TargetComponent:
        """A causal mask has to be in the encoding that the target's attention takes."""
        entry = binding.entry
        if entry.component != "causal_mask":
            return entry
        attending = self._bound(self._of_kind(ATTENDING, self._all))
        taken = {e.replace("1 ", "true ") for b in attending for e in b.mask_encodings}
        callers = [d.code for d in self._all if definition in d.direct_uses]
        (own,) = binding.mask_encodings
        if not taken or own in taken or any(re.search(_INVERSION, code) for code in callers):
            return entry
        message = f"its encoding is '{own}', but the attention beside it takes '{min(taken)}'"
        return replace(entry, make=Violation(message, fault="mask-inverted"))


def _is_setting(name: str) -> bool:
    """A global that takes the size of each case, so that its own statement never runs."""
    return bool(hints.size_roles(name, ATTENDING)) and not hints.usual_values(name)
