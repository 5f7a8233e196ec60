"""The unit of work that a run shares among its workers, and what comes of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from transformer_conformance.diagnosis.fault_search import Diagnosis
from transformer_conformance.harness.component import Component
from transformer_conformance.reporting.results import ComponentReport, Unjudged


@dataclass(frozen=True)
class Outcome:
    """All that other components use of an examination, so that another process can do it."""

    report: ComponentReport
    diagnosis: Diagnosis | None
    unjudged: tuple[Unjudged, ...] = ()


class Task(Protocol):
    """The judging of one component, which a run may hand to any of its workers."""

    component: Component
    label: str
    outcome: Outcome | None

    def examine(self) -> Outcome: ...


Finish = Callable[[Sequence[Task], Sequence[Task]], None]
"""Gives an outcome to each task of the first list. While it waits for another process to finish
one, it may do those of the second."""


def finish_here(needed: Sequence[Task], spare: Sequence[Task]) -> None:
    for task in needed:
        task.examine()
