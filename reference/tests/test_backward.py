import numpy as np
import pytest
from numpy.testing import assert_allclose

from checked import ref

MASK = np.array([[True, False, True, True], [False] * 4, [True] * 4])


@pytest.mark.parametrize(
    ("name", "shapes", "rest"),
    [
        ("softmax", [(3, 4)], []),
        ("softmax", [(3, 4)], [MASK]),
        ("log_softmax", [(3, 4)], []),
        ("standardise", [(3, 5)], []),
        ("erf", [(2, 3)], []),
        ("attention", [(2, 3, 5), (2, 4, 5), (2, 4, 6)], [MASK]),
        ("attention", [(3, 5), (4, 5), (4, 6)], [np.where(MASK, np.arange(4.0), -np.inf)]),
    ],
)
def test_backward_formulas_equal_finite_differences(name, shapes, rest):
    rng, forward = np.random.default_rng(0), getattr(ref, name)
    inputs = [rng.normal(size=shape) for shape in shapes]
    upstream = rng.normal(size=forward(*inputs, *rest).shape)
    gradients = getattr(ref, f"{name}_backward")(upstream, *inputs, *rest)
    for x, gradient in zip(inputs, gradients, strict=True):
        numeric = np.zeros(x.shape)
        for index in np.ndindex(x.shape):
            for sign in (1, -1):
                x[index] += sign * 1e-6
                numeric[index] += sign * np.sum(upstream * forward(*inputs, *rest)) / 2e-6
                x[index] -= sign * 1e-6
        assert_allclose(gradient, numeric, atol=1e-7)
