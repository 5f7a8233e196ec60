"""The checks, one module for each chapter of the spec."""

from types import ModuleType

from transformer_conformance.checks import (
    alignment,
    attention,
    beam,
    bleu,
    cells,
    checkpoint,
    dropout,
    embeddings,
    experts,
    layers,
    model,
    modern,
    optimising,
    positions,
    recurrent,
    sampling,
    softmax,
    training,
)
from transformer_spec.protocols import PROTOCOLS

_CHAPTERS: tuple[ModuleType, ...] = (
    *(softmax, attention, layers, embeddings, model, dropout, training, beam, bleu),
    *(cells, alignment, recurrent, modern, positions, experts, sampling, optimising, checkpoint),
)
_BY_NAME = {component.name: component for chapter in _CHAPTERS for component in chapter.COMPONENTS}

COMPONENTS = {name: _BY_NAME[name] for name in PROTOCOLS}
