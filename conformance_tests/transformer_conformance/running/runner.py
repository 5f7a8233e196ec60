"""A whole run."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from transformer_conformance.assembling.models import WHOLE, Models
from transformer_conformance.binding.binder import Binder
from transformer_conformance.binding.pins import advice
from transformer_conformance.binding.unbound import unbound
from transformer_conformance.checks import COMPONENTS
from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.discovery.execution import Event, was_run
from transformer_conformance.discovery.kinds import KIND_OF
from transformer_conformance.libraries import load_library
from transformer_conformance.records.settings import Settings
from transformer_conformance.records.target_component import TargetComponent, TargetModel
from transformer_conformance.reporting.report import Report
from transformer_conformance.reporting.results import ComponentReport, Unjudged
from transformer_conformance.running import accounting, overlap
from transformer_conformance.running.examination import Examination
from transformer_conformance.running.found_models import FoundModel
from transformer_conformance.running.observed import Observed
from transformer_conformance.running.targets import Target, load_target
from transformer_conformance.running.tasks import Finish, Task, finish_here
from transformer_spec import Adapter

_UNKNOWN = "the suite never passes it; docs/adapters.md lists the names that it knows"
_NONE_APPLIES = "no check that was asked for applies to this target"


class Run:
    def __init__(
        self,
        target: object,
        settings: Settings,
        finish: Finish = finish_here,
        matches_models: bool = False,
    ) -> None:
        """`target` is what `verify` takes, or a `Target` that is loaded already.

        If it `matches_models`, a PyTorch model has its weights matched, and is not observed.
        """
        self.target = target if isinstance(target, Target) else load_target(target)
        self.settings, self._finish = settings, finish
        self._wanted = [name for name in COMPONENTS if name in (settings.components or COMPONENTS)]
        self._binder = Binder(self.target.context, settings, matches_models)
        self._bound: dict[Definition, Examination | None] = {}
        self._whole = Models(self._binder, self.target.context, self.target.files)
        self._found_models = [] if matches_models else list(self._find_models())
        found = [e for member in self.target.adapters.items() for e in self._from_adapter(*member)]
        found += self._from_definitions()
        observed = [Observed(entry, self.target, settings) for entry in self._models()]
        observed += self._found_models
        everything: list[Task] = [*observed, *found]
        self._has = list(dict.fromkeys(task.component.name for task in everything))
        found.sort(key=lambda examination: list(COMPONENTS).index(examination.component.name))
        self.examinations = [e for e in found if e.component.name in self._wanted and e.jobs()]
        for examination in self.examinations:
            examination.shown = not settings.checks
        self.observed = [model for model in observed if model.component.name in self._wanted]
        self.tasks: list[Task] = [*self.observed, *self.examinations]
        """In the order of the report, which opens with what was measured."""

    @property
    def why_empty(self) -> str:
        if self.tasks:
            return ""
        if self.target.adapters or self._has:
            has = ", ".join(self._has) or "no components"
            return f"no check that was asked for applies to this target, which has {has}"
        line = advice(
            next((d.name for d in self.target.definitions), "NAME"), "component", "attention"
        )
        return f"nothing in it could be checked as a component; if something is one, {line}"

    def report(self, on_component: Callable[[ComponentReport], None] = lambda _: None) -> Report:
        components, shown = [], []
        for task in self.tasks:
            if component := self._told(task):
                components.append(component)
                shown.append(task)
                on_component(component)
        # The parts come first, so that the innermost that ran a definition is named.
        inner_first = sorted(components, key=lambda component: bool(component.measured))
        executed = {c.name: c.executed for c in inner_first}
        unjudged = self.unjudged(frozenset().union(*(c.executed for c in components)))
        examined = [d for d, e in self._bound.items() if e in shown] + self._observed_definitions
        skipped = self._run_through(executed, examined)
        return Report(
            target=self.target.name,
            device=self.settings.device or "cpu",
            profile=self.settings.profile,
            seed=self.settings.seed,
            strict=self.settings.strict,
            components=tuple(components),
            absent=() if skipped else self._absent(components, unjudged),
            skipped=skipped,
            unjudged=tuple(unjudged),
            reason=self.why_empty or ("" if components else _NONE_APPLIES),
            known=self.settings.known,
            partial=self.settings.is_partial,
        )

    def models_around(self, examination: Task) -> list[ComponentReport]:
        """The reports of the observed models whose call ran this part."""
        own = [d for d, other in self._bound.items() if other is examination]
        models = [model for model in self._found_models if any(map(model.found.runs, own))]
        models = [model for model in models if model in self.tasks]
        self._finish(models, self.tasks)
        return [model.report() for model in models]

    def _told(self, task: Task) -> ComponentReport | None:
        """Its report, without what another says better."""
        self._finish([task], self.tasks)
        report = task.examine().report
        if not isinstance(task, FoundModel):
            return overlap.part_beside(report, self.models_around(task), self.settings.known)
        if report.findings:
            own = [e for d, e in self._bound.items() if task.found.runs(d)]
            parts = [examination for examination in self.examinations if examination in own]
            self._finish(parts, self.tasks)
            report = overlap.model_beside(report, [part.report() for part in parts])
        return report if report.checks else None

    def unjudged(self, events: Collection[Event]) -> list[Unjudged]:
        """What these calls have not reached. What the user left out does not count."""
        target, settings, examined = self.target, self.settings, self._examined_definitions
        found = [
            Unjudged(
                name=piece.place, kind=piece.kind, reason=piece.reason, blocks=piece.may_define
            )
            for piece in target.unread
        ]
        found += [
            Unjudged(name=name, kind="component", reason="none was found", blocks=True)
            for name in settings.components
            if name not in self._has
        ]
        for examination in self.examinations:
            for keyword in examination.ignored_keywords:
                name = f"{examination.component.name}({keyword})"
                found.append(Unjudged(name=name, kind="keyword", reason=_UNKNOWN, blocks=True))
        found += [item for model in self.observed for item in model.examine().unjudged]
        found += accounting.unused_pins(target, self._binder, examined)
        if not (settings.components or settings.checks):
            left_out = accounting.left_out(target, self._binder)
            definitions = [d for d in target.definitions if d not in left_out]
            found += accounting.unreached(definitions, examined, self._binder, events)
        return found

    @property
    def _examined_definitions(self) -> list[Definition]:
        alone = [d for d, examination in self._bound.items() if examination in self.examinations]
        return alone + self._observed_definitions

    @property
    def _observed_definitions(self) -> list[Definition]:
        return [model.found.definition for model in self._found_models]

    def _run_through(
        self, executed: Mapping[str, Collection[Event]], examined: Collection[Definition]
    ) -> dict[str, str]:
        """For each definition that has no checks of its own, the innermost whose checks ran it."""
        found = {}
        for definition in (d for d in self.target.definitions if d not in examined):
            wholes = (name for name, own in executed.items() if was_run(definition, own))
            if whole := next(wholes, ""):
                found[definition.label] = f"run by the checks of {whole}"
        return found

    def _absent(
        self, components: Sequence[ComponentReport], unjudged: Sequence[Unjudged]
    ) -> tuple[str, ...]:
        """Only the components that can be nowhere in the target, not even inside another."""
        missing = [name for name in self._wanted if name not in self._has]
        if self.observed:
            return ()
        if self.target.adapters:
            return tuple(missing)
        in_doubt = any(item.kind != "argument" for item in unjudged)
        if in_doubt or self.target.named or self.settings.is_partial:
            return ()
        inside = {part for name in self._has for part in COMPONENTS[name].parts}
        certain = not any(component.reason for component in components)
        return tuple(name for name in missing if certain and name not in inside)

    def _models(self) -> Iterator[TargetModel]:
        yield from self.target.models
        for label, adapter in self.target.adapters.items():
            for component, model in adapter.models.items():
                yield TargetModel(model=model, target=label, component=component)

    def _find_models(self) -> Iterator[FoundModel]:
        settings, target = self.settings, self.target
        asked = [name for name in WHOLE if name in settings.components]
        own_checks = {check.requirement for name in WHOLE for check in COMPONENTS[name].checks}
        is_chosen = target.named or not settings.checks or own_checks & set(settings.checks)
        if asked or (is_chosen and not settings.components):
            left_out = accounting.left_out(target, self._binder)
            self._whole.search([d for d in target.definitions if d not in left_out])
        for found in self._whole.found:
            if found.component in WHOLE and asked and found.component not in asked:
                found = replace(found, component=asked[0])
            yield FoundModel(found, target, settings)

    def _examination(self, entry: TargetComponent) -> Examination:
        device = None if isinstance(entry.make, Exception) else self.settings.device
        library = entry.host or load_library(entry.library, device)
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
        for definition, error in self._whole.failures():
            entry = unbound(definition, "transformer", None, error)
            self._bound[definition] = examination = self._examination(entry)
            yield examination
        for definition in self.target.definitions:
            if binder.kind(definition) not in kinds or self._whole.has_failed(definition):
                continue
            is_chosen = self.target.named or self.settings.components
            is_inside = (
                self._whole.runs(definition) and definition not in self._observed_definitions
            )
            is_left = is_inside and binder.is_doubtful(definition)
            if is_chosen or not (is_left or binder.is_left_to_a_user(definition)):
                yield from filter(None, [self._examined(definition)])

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
        component, kind = examination.component, self._binder.kind
        givers = {name for names in component.inherits.values() for name in names}
        users = self._binder.users(definition)
        around = [*users, *(part for user in users for part in user.uses)] or self.target.context
        related = [*definition.uses, *self._binder.parts_given(definition)]
        related = [d for d in related if kind(d) in {KIND_OF.get(n, n) for n in component.parts}]
        found: dict[str, Examination] = {}
        for other in (*related, *(d for d in around if givers and kind(d) in givers)):
            if (sibling := self._examined(other)) and not isinstance(sibling.entry.make, Exception):
                found.setdefault(sibling.component.name, sibling)
        return found


def verify(target: object = None, *, example: object = None, **settings: Any) -> Report:
    """Check what `tspec verify` takes, or a live object. `settings` as in `Settings`.

    With an `example`, a tuple of arguments or a dict of keywords, `target` is a PyTorch model.
    """
    return Run(load_target(target, example), Settings(**settings)).report()
