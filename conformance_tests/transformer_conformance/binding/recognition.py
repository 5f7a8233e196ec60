"""What a definition is, by how it behaves on arrays. No test here reads a name.

The tests are loose on purpose: code with a fault must still be recognised, so that it is judged.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from transformer_conformance.binding.attempts import Attempt, Failures, attempts
from transformer_conformance.binding.attending import attending_inputs
from transformer_conformance.binding.bench import FIRST_WORD, LENGTH, Bench
from transformer_conformance.binding.call import SEQUENCES, Call
from transformer_conformance.binding.grouping import Mismatch
from transformer_conformance.binding.lone.kinds import LONE_PROBES
from transformer_conformance.binding.model import join_stages
from transformer_conformance.binding.modern import is_gated
from transformer_conformance.binding.positions import shows_causal_mask, shows_positions
from transformer_conformance.binding.recipe import Subject
from transformer_conformance.binding.slots import pattern
from transformer_conformance.binding.weights import groups_of
from transformer_conformance.discovery.kinds import ATTENDING
from transformer_conformance.records.dtypes import Array
from transformer_conformance.records.exceptions import Raised, Unverifiable, Violation

_MOST_RUNNING = 4

Test = Callable[[Call, Bench], str | None]
"""The kind that a call which goes through shows, if any."""


def recognise(subject_as: Callable[[str], Subject], suggested: str | None) -> str | None:
    """`subject_as` gives the definition, to be built and called as one of a kind would be."""
    first = "layer_norm" if suggested == "rms_norm" else suggested
    obstacle = None
    for kind in sorted(_PROBES, key=lambda kind: kind != first):
        try:
            if found := _PROBES[kind](Failures(subject_as(kind))):
                return found
        except Raised as error:
            if error.is_fatal:
                raise
        except Unverifiable as error:
            obstacle = obstacle or error
        except Violation:
            continue
    if obstacle:
        raise obstacle
    return None


def _first(found: Iterator[tuple[Attempt, Bench]], test: Test) -> str | None:
    running = itertools.islice(found, _MOST_RUNNING)
    return next(filter(None, (test(attempt.call, bench) for attempt, bench in running)), None)


def _parts(call: Call, bench: Bench) -> str | None:
    """What its parameters form, by their shapes and their order of use."""
    with suppress(Mismatch):
        return pattern(groups_of(bench, call))
    return None


def _mixes_positions(call: Call, bench: Bench, role: str = "query") -> bool:
    reach = bench.influence(call, role)
    return reach is not None and bool((reach & ~np.eye(reach.shape[1], LENGTH, dtype=bool)).any())


def _attention(call: Call, bench: Bench) -> str | None:
    if bench.inputs != "heads":
        layers = re.fullmatch("(A+F?)+", _parts(call, bench) or "")
        widths = {1, bench.config.d_k, bench.config.d_model}
        convolves = any(w.ndim > 2 and w.shape[-1] not in widths for w in bench.initial.values())
        return ATTENDING if layers and not convolves and _mixes_positions(call, bench) else None
    if not all(map(call.takes, SEQUENCES)):
        return None
    # It is linear in the values, and weighs them by both the queries and the keys.
    arrays = {role: bench.draw(LENGTH) for role in SEQUENCES}
    output = bench.run(call, arrays)
    doubled = bench.run(call, {**arrays, "value": 2 * arrays["value"]})
    if output is None or not bench.same(2 * output, doubled):
        return None
    for role in SEQUENCES[:2]:
        other = bench.run(call, {**arrays, role: 2 * arrays[role]})
        if bench.same(output, other) or bench.same(2 * output, other):
            return None
    bench.cross = True
    return ATTENDING if _mixes_positions(call, bench, "key") else None


def _feed_forward(call: Call, bench: Bench) -> str | None:
    output = bench.run(call)
    if output is None or output.shape != bench.arrays["query"].shape:
        return None
    shaped = _parts(call, bench) == "F" or is_gated(bench, call)
    return "feed_forward" if shaped and not _mixes_positions(call, bench) else None


def _norm(call: Call, bench: Bench) -> str | None:
    """As it is built, it shifts and scales each row by amounts that depend on the row."""
    if _parts(call, bench) != "":
        return None
    x = 3 * bench.rng.standard_normal(bench.arrays["query"].shape) + 1
    with bench.loaded({name: np.nan_to_num(w, nan=1) for name, w in bench.initial.items()}):
        output, shifted, tripled = (bench.run(call, {"query": y}) for y in (x, x + 1, 3 * x))
    if output is None or shifted is None or tripled is None or output.shape != x.shape:
        return None
    if not (_correlation(x, output) > 0.999).all():
        return None
    centres = np.allclose(shifted, output, atol=1e-3)
    gains = [name for name in bench.uses(call) if bench.initial[name].size == x.shape[-1]]
    rescales = not np.allclose(tripled, 3 * output, rtol=1e-2, atol=1e-2)
    has_unit_size = np.allclose([np.mean(output**2), np.mean(tripled**2)], 1, atol=0.2)
    if not (has_unit_size or (gains and (centres or rescales))):
        return None
    return "layer_norm" if centres or len(set(gains)) > 1 else "rms_norm"


def _correlation(x: Array, y: Array) -> Array:
    x, y = (z - z.mean(-1, keepdims=True) for z in (x, y))
    correlation: Array = (x * y).sum(-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1))
    return correlation


def _softmax(call: Call, bench: Bench) -> str | None:
    """Along the last axis or the one before, weights in proportion to exp(x), of 1 at most."""
    output, x = bench.run(call), bench.arrays["query"]
    if output is None or output.shape != x.shape or bench.initial or not (output > 0).all():
        return None
    for axis in (-1, -2):
        if np.ptp(np.log(output) - x, axis=axis).max() < 1e-3 and output.sum(axis).max() < 1.01:
            return "softmax"
    return None


def _model(call: Call, bench: Bench) -> str | None:
    matrices = [name for name in bench.uses(call) if bench.initial[name].ndim > 1]
    attends = "A" in (_parts(call, bench) or "")
    return "transformer" if matrices and attends and _mixes_positions(call, bench) else None


def _embedding(call: Call, bench: Bench) -> str | None:
    """A scaled lookup. A bare one could be a table of anything."""
    if _parts(call, bench) != "T":
        return None
    output = bench.run(call, {"query": np.full_like(bench.arrays["query"], FIRST_WORD)})
    if output is None or not np.allclose(output, output[0, 0]):
        return None
    rows = (table[FIRST_WORD] for table in bench.weights.values() if table.ndim == 2)
    row = next((row for row in rows if row.shape == output.shape[-1:]), None)
    if row is None or np.allclose(row, output[0, 0], atol=1e-4):
        return None
    return "embedding" if _correlation(row, output[0, 0]) > 0.999 else None


def _on_states(test: Test) -> Callable[[Failures], str | None]:
    return lambda failures: _first(attempts(failures, lambda _: "states"), test)


_PROBES: dict[str, Callable[[Failures], str | None]] = {
    **LONE_PROBES,
    ATTENDING: lambda failures: _first(attempts(failures, attending_inputs, 3), _attention),
    "feed_forward": _on_states(_feed_forward),
    "layer_norm": _on_states(_norm),
    "softmax": _on_states(_softmax),
    "transformer": lambda failures: (
        _first(attempts(failures, lambda _: "ids", 2, join_stages), _model)
        if failures.subject.definition.is_class
        else None
    ),
    "embedding": lambda failures: _first(attempts(failures, lambda _: "ids"), _embedding),
    "positional_encoding": lambda f: "positional_encoding" if shows_positions(f) else None,
    "causal_mask": lambda failures: "causal_mask" if shows_causal_mask(failures) else None,
}
RECOGNISED = (*_PROBES, "rms_norm")
"""The other kinds take no plain arrays. Their binders' own probes accept or refuse them."""
