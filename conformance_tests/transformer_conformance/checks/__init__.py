"""The checks, one module for each chapter of the spec."""

from transformer_conformance.checks import (
    attention,
    beam,
    bleu,
    dropout,
    embeddings,
    layers,
    model,
    softmax,
    training,
)
from transformer_spec.protocols import PROTOCOLS

_CHAPTERS = (softmax, attention, layers, embeddings, model, dropout, training, beam, bleu)
_BY_NAME = {component.name: component for chapter in _CHAPTERS for component in chapter.COMPONENTS}

COMPONENTS = {name: _BY_NAME[name] for name in PROTOCOLS}
