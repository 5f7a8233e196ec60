"""The catalogue of faults, one module for each family."""

from types import ModuleType

from transformer_conformance.faults import (
    attention,
    blocks,
    embeddings,
    experts,
    general,
    kernels,
    layers,
    masks,
    modern,
    optimising,
    positions,
    recurrent,
    sampling,
    scripts,
    search,
    training,
)
from transformer_conformance.faults.fault import Fault

_FAMILIES: tuple[ModuleType, ...] = (
    *(scripts, kernels, modern, positions, blocks, experts, sampling, optimising),
    *(general, layers, attention, masks, embeddings, training, search, recurrent),
)
"""Where the signs of two faults fit one finding, the earlier fault is the narrower."""

FAULTS: dict[str, Fault] = {fault.id: fault for family in _FAMILIES for fault in family.FAULTS}

MAY_BE_MEANT = frozenset(
    {
        *("scale-missing", "scale-d-k", "gain-missing", "mean-kept", "rms-centred"),
        *("positions-missing", "frequency-base", "cosine-first", "output-projection-missing"),
        *(
            "adam-default-beta",
            "adam-default-eps",
            "stops-early",
            "clipped-apart",
            "tokens-compete",
        ),
    }
)
"""The mistakes that published models also make on purpose. Code that has only these `differs`."""
