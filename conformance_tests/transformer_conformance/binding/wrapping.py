"""Whether a sub-layer's module includes the residual connection or the norm."""

import numpy as np

from transformer_conformance.binding.bench import LENGTH, Bench
from transformer_conformance.binding.call import Call
from transformer_conformance.binding.grouping import Mismatch
from transformer_conformance.binding.weights import groups_of
from transformer_spec.variants import Choice


def wrapping(bench: Bench, call: Call) -> dict[str, Choice]:
    """With its matrices at zero, only a residual connection lets the input through."""
    try:
        groups = groups_of(bench, call)
    except Mismatch:
        return {}
    has_norm = any(group.kind == "N" for group in groups)
    with bench.loaded({n: 0 * bench.weights[n] for g in groups if g.kind != "N" for n in g.names}):
        output, other = bench.run(call), bench.run(call, {"query": bench.draw(LENGTH)})
    if output is None or output.shape != bench.arrays["query"].shape or bench.same(output, other):
        return {"wrapping": "norm_only"} if has_norm else {}
    if has_norm:
        return {"wrapping": "residual_and_norm"}
    if np.allclose(output, bench.arrays["query"], atol=1e-4):
        return {"wrapping": "residual_only"}
    return {"wrapping": "residual_and_norm", "norm_gain": "absent"}
