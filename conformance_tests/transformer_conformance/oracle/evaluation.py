"""Running the reference on a case: exactly, with noise, and with gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from transformer_conformance.oracle.budget import GRADIENT_UNITS, OUTPUT_UNITS, Arrays, Budget
from transformer_conformance.oracle.noise import Arithmetic
from transformer_conformance.oracle.tape import PRIMITIVES, Tape, Taped
from transformer_conformance.oracle.wrapper import plain
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import Array, DType
from transformer_reference.substitution import Reference, Replacement
from transformer_reference.variants import reference_for
from transformer_spec.variants import Choices

Formula = Callable[[Reference, Case, Choices], Any]
"""Calls the reference with a case's arrays."""

OUTPUT = "output"


class Oracle:
    """One component of the reference, under a set of variants and, for a diagnosis, of faults."""

    def __init__(
        self, formula: Formula, choices: Choices, faults: Sequence[Replacement] = ()
    ) -> None:
        self.choices, self.reference = choices, reference_for(choices, faults)
        self._formula, self.faults = formula, faults

    def output(self, case: Case) -> Array:
        return self._output(self.reference, case)

    def output_budget(self, case: Case, dtype: DType) -> Budget:
        arithmetic, reference, noisy = self._with_noise(case, dtype)
        return Budget(
            {OUTPUT: self.output(case)},
            lambda: {OUTPUT: self._output(reference, noisy)},
            arithmetic,
            OUTPUT_UNITS,
        )

    def gradient_budget(self, case: Case, upstream: Array, dtype: DType) -> Budget:
        """For the gradient of Σ(output · upstream), by the name of each input and parameter."""
        arithmetic, reference, noisy = self._with_noise(case, dtype)
        reference, exact = reference.replacing(PRIMITIVES), Tape()
        return Budget(
            self._gradients(self.reference.replacing(PRIMITIVES), case, upstream, exact),
            lambda: self._gradients(reference, noisy, arithmetic.exactly(upstream), Tape(exact)),
            arithmetic,
            GRADIENT_UNITS,
        )

    def _with_noise(self, case: Case, dtype: DType) -> tuple[Arithmetic, Reference, Case]:
        arithmetic = Arithmetic(dtype, tf32=self.choices.get("matmul_precision") == "tf32")
        noisy = case.changed({name: arithmetic.exactly(x) for name, x in case.leaves().items()})
        return arithmetic, self.reference.replacing(arithmetic.replacements()), noisy

    def _output(self, reference: Reference, case: Case) -> Array:
        return case.judged(np.asarray(plain(self._formula(reference, case, self.choices)), float))

    def _gradients(self, reference: Reference, case: Case, upstream: Any, tape: Tape) -> Arrays:
        leaves = {name: Taped(x, tape) for name, x in case.leaves().items()}
        tape.backward(self._formula(reference, case.changed(leaves), self.choices), upstream)
        return {
            name: np.zeros(leaf.shape) if leaf.gradient is None else plain(leaf.gradient)
            for name, leaf in leaves.items()
        }
