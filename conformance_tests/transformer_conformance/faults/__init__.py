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

MAY_BE_MEANT = frozenset(
    {
        *("scale-missing", "scale-d-k", "gain-missing", "mean-kept", "rms-centred"),
        *("positions-missing", "frequency-base", "cosine-first", "output-projection-missing"),
        *("adam-default-beta", "adam-default-eps"),
    }
)
"""The mistakes that published models also make on purpose. Code that has only these `differs`."""
