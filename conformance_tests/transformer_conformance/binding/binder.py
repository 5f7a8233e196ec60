"""Binding all the definitions of a target."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from transformer_conformance.binding.arrangement import Arrangement
from transformer_conformance.binding.attempts import Binding, NoComponent
from transformer_conformance.binding.attending import bind_attending
from transformer_conformance.binding.hints import Fixed
from transformer_conformance.binding.loss import bind_loss
from transformer_conformance.binding.model import bind_model
from transformer_conformance.binding.others import bind_adam, bind_average, bind_bleu
from transformer_conformance.binding.pins import SKIP, Pin, read_pin
from transformer_conformance.binding.pointwise import WITHIN_A_MODEL, bind_pointwise
from transformer_conformance.binding.positions import bind_causal_mask, bind_positions
from transformer_conformance.binding.recipe import Recipe, Subject
from transformer_conformance.binding.recurrent.attention import bind_alignment
from transformer_conformance.binding.recurrent.cell import bind_cell
from transformer_conformance.binding.recurrent.decoder import bind_decoder
from transformer_conformance.binding.recurrent.encoder import bind_encoder
from transformer_conformance.binding.schedule import bind_schedule
from transformer_conformance.binding.search import bind_search
from transformer_conformance.binding.softmax import bind_softmax
from transformer_conformance.binding.unbound import unbound
from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.discovery.kinds import (
    ALIGNING,
    ATTENDING,
    KIND_OF,
    is_beyond_the_spec,
    kind_of,
    says,
    words,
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
    "adam": bind_adam,
    "beam_search": bind_search,
    "checkpoint_average": bind_average,
    "bleu": bind_bleu,
    "lstm_cell": bind_cell,
    "bidirectional_encoder": bind_encoder,
    ALIGNING: bind_alignment,
    "bahdanau": bind_decoder,
    "luong": bind_decoder,
}

_OTHER_LIBRARIES = {"tensorflow", "haiku", "equinox", "mxnet", "paddle", "mlx"}
_ON_JAX = {"jax", "flax", "keras"}
_ROTARY = r"\b(rotary|rope|freqs|cos)\b"
_INVERSION = r"~|logical_not|== *(0|False)|\b1(\.0?)? *- |masked_fill|where|\bnot\b|\.eq\(0"


class Binder:
    """Binds a definition on first use, and once."""

    def __init__(self, definitions: Sequence[Definition], settings: Settings) -> None:
        """`definitions` are all that the target has, whether asked for or not."""
        self._all, self._device = definitions, settings.device
        self._pins = {name: read_pin(name, table) for name, table in settings.bind.items()}
        self._held = settings.held
        self._arrangements: dict[tuple[str, ...], Arrangement] = {}
        self._outcomes: dict[Definition, Binding | TargetComponent | str] = {}
        self.kinds = {d: kind for d in definitions if (kind := self._kind(d))}

    def entry(self, definition: Definition) -> TargetComponent | str:
        """Or why it is no component."""
        outcome = self._outcome(definition)
        if isinstance(outcome, Binding):
            return self._agreeing(definition, outcome)
        if isinstance(outcome, TargetComponent) and isinstance(outcome.make, Unverifiable):
            inner = [d for d in definition.direct_uses if self.kinds.get(d) == "transformer"]
            for binding in self._bound(inner) if outcome.component == "transformer" else ():
                if binding.entry.settled.get("stacks") != "encoder_only":
                    return f"a wrapper around {binding.entry.name}"
        return outcome

    def users(self, definition: Definition) -> list[Definition]:
        return [other for other in self.kinds if definition in other.uses]

    def parts_given(self, definition: Definition) -> list[Definition]:
        """The parts that its constructor takes ready-made."""
        outcome = self._outcome(definition)
        values = outcome.recipe.arguments.values() if isinstance(outcome, Binding) else ()
        parts = [value.subject.definition for value in values if isinstance(value, Recipe)]
        classes = {
            getattr(value.value, "__name__", "") for value in values if isinstance(value, Fixed)
        }
        parts += [other for other in self.kinds if other.name in classes]
        return [*parts, *(inner for part in parts for inner in part.uses)]

    def is_incidental(self, definition: Definition) -> bool:
        """An MLP or an embedding that lies apart from the target's Transformer, unused by it."""
        generic = re.search(r"mlp|embed|dropout", words(definition.name))
        cores = [d for d, kind in self.kinds.items() if kind in (ATTENDING, "transformer")]
        near = any(definition in core.uses or core.file == definition.file for core in cores)
        return bool(
            generic and cores and not near and self.kinds[definition] != "positional_encoding"
        )

    def _pin(self, definition: Definition) -> Pin:
        return self._pins.get(definition.name, Pin())

    def _kind(self, definition: Definition) -> str | None:
        if pinned := self._pin(definition).component:
            return None if pinned == SKIP else KIND_OF.get(pinned, pinned)
        return kind_of(definition, self._all)

    def _outcome(self, definition: Definition) -> Binding | TargetComponent | str:
        if definition not in self._outcomes:
            self._outcomes[definition] = "is built from itself"
            self._outcomes[definition] = self._bind(definition)
        return self._outcomes[definition]

    def _bound(self, definitions: Sequence[Definition]) -> list[Binding]:
        return [b for d in definitions if isinstance(b := self._outcome(d), Binding)]

    def _bind(self, definition: Definition) -> Binding | TargetComponent | str:
        kind, pinned = self.kinds[definition], self._pin(definition).component
        if not pinned and (reason := self._left_out(definition, kind)):
            return reason
        if kind not in _BINDERS:
            raise InputError(f"{definition.name}: a {kind} is checked only through an adapter")
        try:
            subject = self._subject(definition, kind)
            with step(definition.label), quiet(), subject.library.seeded(0):
                return _BINDERS[kind](subject)
        except NoComponent as reason:
            return str(reason)
        except InputError:
            raise
        except Exception as error:
            return unbound(definition, kind, pinned, error)

    def _left_out(self, definition: Definition, kind: str) -> str:
        """Why it needs no binding of its own, if so."""
        if whole := self._checked_through(definition, kind):
            return f"checked through {whole}"
        if kind == "embedding" and "positional_encoding" in map(self.kinds.get, definition.uses):
            return WITHIN_A_MODEL
        return "not in the spec" if is_beyond_the_spec(definition, kind) else ""

    def _checked_through(self, definition: Definition, kind: str) -> str:
        """The name of a bound definition whose checks cover this one."""
        if kind == "transformer":
            return self._covering(definition)
        users = self.users(definition)
        if kind in ("bleu", "beam_search"):
            callers = self._bound([d for d in users if self.kinds[d] == kind])
            return next((binding.entry.name for binding in callers), "")
        if kind in (ATTENDING, "positional_encoding") and says(_ROTARY, definition.all_mentions):
            models = self._bound([d for d in users if self.kinds[d] == "transformer"])
            return next((b.entry.name for b in models if b.entry.component == "rotary_decoder"), "")
        return ""

    def _covering(self, definition: Definition) -> str:
        """A bound model that contains it or, for a function that builds one, the class itself."""
        models = [d for d, kind in self.kinds.items() if kind == "transformer"]
        if definition.is_class:
            wholes = [d for d in models if definition in d.uses and d.is_class]
        else:
            wholes = [d for d in models if d in definition.direct_uses]
        found = [b.entry for b in self._bound(wholes) if not b.entry.unmatched]
        both = [
            e for e in found if definition.is_class or e.settled.get("stacks") != "encoder_only"
        ]
        return both[0].name if both else ""

    def _subject(self, definition: Definition, kind: str) -> Subject:
        users, library = self.users(definition), self._library(definition)
        parts: dict[str, list[Recipe]] = defaultdict(list)
        if kind == ATTENDING and re.search("layer|block|coder", words(definition.name)):
            simpler = [
                d
                for d, k in self.kinds.items()
                if d.is_class
                and d.file
                and definition.file
                and d.file.parent == definition.file.parent
                and (
                    k in ("feed_forward", "layer_norm")
                    or (k == ATTENDING and says("att|mha", [d.name]))
                )
            ]
            for binding in self._bound(simpler):
                parts[binding.entry.component].append(binding.recipe)
        rotary = says(r"\b(rotary|rope)\b", definition.all_mentions)
        if kind == "transformer" and not rotary:  # The parts show best which weight is which.
            self._bound([d for d in reversed(definition.uses) if self.kinds.get(d) == ATTENDING])
        configs = [d for d in self._all if d.is_configuration]
        around = parts, configs, users, self._held, self._arrangements
        return Subject(definition, kind, library, self._pin(definition), *around)

    def _library(self, definition: Definition) -> Library:
        packages, around = definition.all_packages, self.users(definition) or self._all
        if other := _OTHER_LIBRARIES & packages:
            raise Unverifiable(
                f"it is written in {min(other)}; NumPy, PyTorch, JAX, Flax and Keras 3 are "
                "supported"
            )
        in_torch = "torch" in packages or (
            "numpy" not in packages and any("torch" in d.all_packages for d in around)
        )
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
        attending = self._bound([d for d, kind in self.kinds.items() if kind == ATTENDING])
        taken = {e.replace("1 ", "true ") for b in attending for e in b.mask_encodings}
        callers = [d.code for d in self._all if definition in d.direct_uses]
        (own,) = binding.mask_encodings
        if not taken or own in taken or any(re.search(_INVERSION, code) for code in callers):
            return entry
        message = f"its encoding is '{own}', but the attention beside it takes '{min(taken)}'"
        return replace(entry, make=Violation(message, fault="mask-inverted"))
