from dataclasses import replace

import numpy as np
import pytest

from transformer_conformance.checks import COMPONENTS
from transformer_conformance.oracle.evaluation import OUTPUT, Oracle
from transformer_conformance.oracle.noise import Arithmetic
from transformer_conformance.records.cases import Case
from transformer_conformance.records.dtypes import DTYPES
from transformer_spec import PAD, Config
from transformer_spec.parameters import parameters

CONFIG = Config(layers=2, d_model=6, d_ff=5, heads=2, d_k=4, d_v=3, vocab_size=9, max_length=4)
CONFIG = replace(CONFIG, window="local-p", window_radius=1)
EVERY_PART = {
    "norm_placement": "pre",
    "final_norm": "present",
    "attention_bias": "present",
    "embedding_tying": "untied",
    "output_bias": "present",
    "positions": "learned",
    "loss_form": "kl",
}


GRU = {"cell": "gru", "gru_reset": "product", "cell_bias": "both", "attention_bias": "present"}


@pytest.mark.parametrize(
    ("model", "choices"),
    [
        *((model, {}) for model in ("transformer", "bahdanau", "luong")),
        *(("transformer", {**EVERY_PART, "activation": f}) for f in ("gelu", "gelu_tanh", "silu")),
        ("luong", GRU),
    ],
)
def test_the_whole_models_gradients_equal_finite_differences(model, choices):
    rng, oracle = np.random.default_rng(0), Oracle(COMPONENTS[model].formula, choices)
    every = parameters(model, CONFIG, choices.get("cell", "lstm"))
    wanted = {name: p for name, p in every.items() if p.default or choices}
    ids = {"source": np.array([[4, 5, 6], [7, 8, PAD]]), "target": np.array([[5, 4], [6, PAD]])}
    weights = {name: 0.5 * rng.normal(size=p.shape) for name, p in wanted.items()}
    case = Case({**ids, "smoothing": 0.1}, config=CONFIG, weights=weights)
    gradients = oracle.gradient_budget(case, np.array(1.0), DTYPES["float64"]).exact
    for name, weight in weights.items():
        step = 1e-6 * rng.normal(size=weight.shape)
        up, down = (oracle.output(case.changed({name: weight + s})) for s in (step, -step))
        assert np.sum(gradients[name] * step) == pytest.approx((up - down) / 2, rel=1e-5, abs=1e-14)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16"])
def test_the_budget_scales_with_the_dtype(name):
    dtype = DTYPES[name]
    case = Case({"x": dtype.round(np.linspace(1, 2, 50))}, {"x": ("n",)})
    budget = Oracle(lambda ref, case, _: case["x"] * 3, {}).output_budget(case, dtype)
    exact = budget.exact[OUTPUT]
    assert budget.worst({OUTPUT: dtype.round(exact)}).units <= 1
    assert budget.worst({OUTPUT: exact * (1 + 40 * dtype.roundoff)}).units > budget.allowed
    assert budget.worst({OUTPUT: exact * np.nan}).units == np.inf


def test_noise_cannot_be_lost_silently():
    noisy = Arithmetic(DTYPES["float32"]).exactly(np.ones((2, 2)))
    for escape in (np.asarray, np.cumsum, lambda x: np.einsum("ij->i", x)):
        with pytest.raises(TypeError):
            escape(noisy)
