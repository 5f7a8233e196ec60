"""A whole run."""

from collections.abc import Callable, Iterator
from typing import Any

from transformer_conformance.binding.binder import Binder
from transformer_conformance.binding.pins import advice
from transformer_conformance.checks import COMPONENTS
from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.discovery.kinds import KIND_OF
from transformer_conformance.libraries import load_library
from transformer_conformance.records.settings import Settings
from transformer_conformance.records.target_component import TargetComponent
from transformer_conformance.reporting.report import Report
from transformer_conformance.reporting.results import ComponentReport, Unjudged
from transformer_conformance.running.examination import Examination, Finish, finish_here
from transformer_conformance.running.targets import Target, load_target
from transformer_spec import Adapter


class Run:
    def __init__(self, target: object, settings: Settings, finish: Finish = finish_here) -> None:
        """`target` is what `verify` takes, or a `Target` that is loaded already."""
        self.target = target if isinstance(target, Target) else load_target(target)
        self.settings, self._finish = settings, finish
        self.skipped = dict(self.target.unreadable)
        self.unjudged: list[Unjudged] = []
        self._wanted = [name for name in COMPONENTS if name in (settings.components or COMPONENTS)]
        self._binder = Binder(self.target.context, settings)
        self._bound: dict[Definition, Examination | None] = {}
        found = [e for member in self.target.adapters.items() for e in self._from_adapter(*member)]
        found += self._from_definitions()
        self._has = list(dict.fromkeys(examination.component.name for examination in found))
        found.sort(key=lambda examination: list(COMPONENTS).index(examination.component.name))
        self.examinations = [e for e in found if e.component.name in self._wanted and e.jobs()]
        for examination in self.examinations:
            examination.shown = not settings.checks

    @property
    def why_empty(self) -> str:
        if self.examinations:
            return ""
        if self.target.adapters or self._has:
            has = ", ".join(self._has) or "no components"
            return f"no check that was asked for applies to this target, which has {has}"
        if self.skipped:
            return "all that looks like a component was skipped"
        line = advice(
            next((d.name for d in self.target.definitions), "NAME"), "component", "attention"
        )
        return f"nothing in it has the name or the form of a component; if something is one, {line}"

    def report(self, on_component: Callable[[ComponentReport], None] = lambda _: None) -> Report:
        components = []
        for examination in self.examinations:
            self._finish([examination], self.examinations)
            components.append(examination.report())
            on_component(components[-1])
        return Report(
            target=self.target.name,
            device=self.settings.device or "cpu",
            profile=self.settings.profile,
            seed=self.settings.seed,
            strict=self.settings.strict,
            components=tuple(components),
            absent=tuple(name for name in self._wanted if name not in self._has),
            skipped=self.skipped,
            unjudged=tuple(self.unjudged),
            reason=self.why_empty,
            known=self.settings.known,
            partial=self.settings.is_partial,
        )

    def _examination(self, entry: TargetComponent) -> Examination:
        device = None if isinstance(entry.make, Exception) else self.settings.device
        library = load_library(entry.library, device)
        return Examination(entry, self.target, library, self.settings, self._finish)

    def _from_adapter(self, label: str, adapter: Adapter) -> list[Examination]:
        found = dict[str, Examination]()
        for name, make in adapter.components.items():
            entry = TargetComponent(
                component=name,
                target=label,
                library=adapter.library,
                make=make,
                dtypes=adapter.dtypes,
            )
            found[name] = self._examination(entry)
            found[name].siblings = found
        return list(found.values())

    def _from_definitions(self) -> Iterator[Examination]:
        binder, kinds = self._binder, {KIND_OF.get(name, name) for name in self._wanted}
        for definition in self.target.definitions:
            alone = len(self.target.definitions) == 1
            if binder.kinds.get(definition) in kinds and (
                alone or not binder.is_incidental(definition)
            ):
                if examination := self._examined(definition):
                    yield examination
                else:
                    self.skipped[definition.label] = str(binder.entry(definition))

    def _examined(self, definition: Definition) -> Examination | None:
        if definition not in self._bound:
            entry = self._binder.entry(definition)
            found = self._bound[definition] = (
                self._examination(entry) if isinstance(entry, TargetComponent) else None
            )
            if found:
                found.siblings = self._siblings(definition, found)
        return self._bound[definition]

    def _siblings(self, definition: Definition, examination: Examination) -> dict[str, Examination]:
        """Its own parts, and those parts of the models around it that it inherits variants from."""
        component, kinds = examination.component, self._binder.kinds
        givers = {name for names in component.inherits.values() for name in names}
        users = self._binder.users(definition)
        around = [*users, *(part for user in users for part in user.uses)] or list(kinds)
        related = [*definition.uses, *self._binder.parts_given(definition)]
        related = [
            d for d in related if kinds.get(d) in {KIND_OF.get(n, n) for n in component.parts}
        ]
        found: dict[str, Examination] = {}
        for other in (*related, *(d for d in around if kinds.get(d) in givers)):
            if (sibling := self._examined(other)) and not isinstance(sibling.entry.make, Exception):
                found.setdefault(sibling.component.name, sibling)
        return found


def verify(target: object = None, **settings: Any) -> Report:
    """Check what `tspec verify` takes, or a live object. `settings` as in `Settings`."""
    return Run(target, Settings(**settings)).report()
