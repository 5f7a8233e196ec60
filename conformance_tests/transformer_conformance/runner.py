"""A whole run."""

from collections.abc import Callable
from typing import Any

from transformer_conformance.checks import COMPONENTS
from transformer_conformance.examination import Examination
from transformer_conformance.libraries import load_library
from transformer_conformance.report import ComponentReport, Report
from transformer_conformance.settings import Settings
from transformer_conformance.targets import NO_ADAPTER, TargetLike, load_target


class Run:
    def __init__(self, target: TargetLike, settings: Settings) -> None:
        self.target, self.settings = load_target(target), settings
        self.device = settings.device or "cpu"
        self._all: dict[str, Examination] = {}
        if adapter := self.target.adapter:
            library = load_library(adapter.library, settings.device)
            for name, component in COMPONENTS.items():
                if name in adapter.components:
                    self._all[name] = Examination(
                        component, self.target, library, settings, self._all
                    )
        wanted = [name for name in COMPONENTS if name in (settings.components or COMPONENTS)]
        self.absent = tuple(name for name in wanted if name not in self._all)
        self.examinations = [e for name, e in self._all.items() if name in wanted and e.jobs()]

    @property
    def why_empty(self) -> str:
        if self.examinations:
            return ""
        if not self.target.adapter:
            return NO_ADAPTER
        has = ", ".join(self._all) or "no components"
        return f"no check that was asked for applies to this target, which has {has}"

    def report(self, on_component: Callable[[ComponentReport], None] = lambda _: None) -> Report:
        components = []
        for examination in self.examinations:
            components.append(examination.report())
            on_component(components[-1])
        return Report(
            target=self.target.name,
            device=self.device,
            profile=self.settings.profile,
            seed=self.settings.seed,
            strict=self.settings.strict,
            components=tuple(components),
            absent=self.absent,
            reason=self.why_empty,
        )


def verify(target: TargetLike = None, **settings: Any) -> Report:
    """Check `target`: an adapter, or whatever `tspec verify` takes. `settings` as in `Settings`."""
    return Run(target, Settings(**settings)).report()
