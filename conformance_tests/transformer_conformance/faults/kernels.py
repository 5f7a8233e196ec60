"""Mistakes of kernels, in how they use memory."""

from transformer_conformance.faults.fault import Evidence, Fault, seen_in

_COMPARING = ("ATT-1", "SMX-1", "GEN-4")


def _is_a_kernel(seen: Evidence) -> bool:
    return seen.candidate.library.runs_kernels


def _only_across_tiles(seen: Evidence) -> bool:
    def at(length: int) -> bool:
        sizes = {axis: [length] for axis in ("length", "queries", "keys")}
        return seen.passes(
            {**sizes, "batch": [1], "heads": [1], "scores": ["ordinary"], "mean value": [0]}
        )

    return _is_a_kernel(seen) and "length" not in seen.candidate.held and at(16) and not at(256)


FAULTS = (
    Fault(
        "out-of-bounds",
        "attention",
        "a load or a store reaches outside its array, as a partial tile does with no mask",
        "mask every load and store by the true sizes, or refuse the sizes that are not whole tiles",
    ),
    Fault(
        "output-unwritten",
        "attention",
        "some of a buffer from torch.empty is used, and no program has written it",
        "round the grid up, store every row, and start an accumulator from torch.zeros",
        signs=seen_in(
            *_COMPARING,
            saying="holds NaN",
            when=lambda seen: _is_a_kernel(seen) and not seen.holds("KER-10"),
        ),
    ),
    Fault(
        "strides-ignored",
        "attention",
        "an array is read as if it were contiguous, or with the strides of another",
        "pass each array's own strides, or call .contiguous() first, or refuse other layouts",
        signs=seen_in(
            *_COMPARING[:2],
            when=lambda seen: "strided" in seen.picks and seen.passes({"strided": [False]}),
        ),
    ),
    Fault(
        "tiles-joined-wrongly",
        "attention",
        "one tile of keys is right, and several are not",
        "when the running maximum rises, rescale both the sum and the output; visit every tile",
        signs=seen_in("ATT-1", when=_only_across_tiles),
    ),
    Fault(
        "programs-race",
        "attention",
        "several programs store to one place, so on a GPU the result depends on their timing",
        "give each place to one program, or add with tl.atomic_add",
    ),
    Fault(
        "state-kept",
        "attention",
        "a buffer or a random state outlives the call, so one call changes another's result",
        "allocate and clear the buffers in each call",
    ),
)
