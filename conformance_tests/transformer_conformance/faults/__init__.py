"""The catalogue of faults, one module for each family."""

from transformer_conformance.faults import (
    attention,
    embeddings,
    general,
    layers,
    masks,
    modern,
    recurrent,
    scripts,
    search,
    training,
)

_FAMILIES = (
    scripts,
    modern,
    general,
    layers,
    attention,
    masks,
    embeddings,
    training,
    search,
    recurrent,
)
"""Where the signs of two faults fit one finding, the earlier fault is the narrower."""

FAULTS = {fault.id: fault for family in _FAMILIES for fault in family.FAULTS}
