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


def _gated(prefix):
    return {f"{prefix}.w_g": (6, 3), f"{prefix}.w_u": (6, 3), f"{prefix}.w_d": (3, 6)}


LATENT = {"w_dq": (6, 5), "q_norm.gain": (5,), "w_uq": (5, 6), "w_qr": (5, 4), "w_dkv": (6, 3)}
LATENT |= {"kv_norm.gain": (3,), "w_kr": (6, 2), "w_uk": (3, 6), "w_uv": (3, 8), "w_o": (8, 6)}
EXPERTS = {"w_r": (6, 3), "w_s": (6, 1), "choice_bias": (3,), **_gated("shared")}
EXPERTS |= _gated("experts.0") | _gated("experts.1") | _gated("experts.2")
LATER_PARTS = {
    "rotate": (
        {},
        lambda ref, w, x: ref.rotate(x, np.arange(4), ref.yarn_frequencies(4, 9, 2, 30)),
    ),
    "sinks": ({"s": (2,)}, lambda ref, w, x: ref.kernel_attention(x, x, x, sinks=w["s"], window=2)),
    "across heads": ({"gain": (12,)}, lambda ref, w, x: ref.norm_across_heads(w, x)),
    "gates": ({}, lambda ref, w, x: ref.gate_output(ref.clamped_swiglu(5 * x, 6 * x), x[..., :1])),
    "bias": ({"t": (8, 2)}, lambda ref, w, x: ref.relative_bias(w["t"], ref.distances(3, 9))),
    "block": ({}, lambda ref, w, x: ref.parallel_block(x, ref.squared_relu, ref.quick_gelu)),
    "latent": (LATENT, lambda ref, w, x: ref.latent_attention(w, x, heads=2)),
    "absorbed": (LATENT, lambda ref, w, x: ref.absorbed_latent_attention(w, x, heads=2)),
    "experts": (EXPERTS, lambda ref, w, x: ref.mixture_of_experts(w, x, 2)),
    "groups": ({}, lambda ref, w, x: ref.route(x, 2, lambda s: ref.within_best_groups(s, 3, 2, 2))),
    "balance": ({}, lambda ref, w, x: ref.balancing_loss(x.reshape(8, 6), 2)),
    "sampling": ({}, lambda ref, w, x: ref.sampling_distribution(x, top_k=5, top_p=0.8, min_p=0.1)),
}


@pytest.mark.parametrize("part", LATER_PARTS)
def test_the_later_parts_have_budgets_and_gradients(part):
    (shapes, function), rng = LATER_PARTS[part], np.random.default_rng(0)
    weights = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    case = Case({"x": rng.normal(size=(2, 4, 6))}, {"x": ("a", "b", "c")}, weights=weights)
    oracle = Oracle(lambda ref, case, _: function(ref, case.weights, case["x"]), {})
    budget = oracle.output_budget(case, DTYPES["float32"])
    exact = budget.exact[OUTPUT]
    assert not budget.rejects({OUTPUT: exact.astype(np.float32)})
    assert budget.rejects({OUTPUT: 1.001 * exact})
    upstream = rng.normal(size=exact.shape)
    gradients = oracle.gradient_budget(case, upstream, DTYPES["float32"])
    assert gradients.rejects({name: 1.01 * x for name, x in gradients.exact.items()})
    for name, x in case.leaves().items():
        step = 1e-6 * rng.normal(size=x.shape)
        up, down = (
            np.sum(upstream * oracle.output(case.changed({name: x + s}))) for s in (step, -step)
        )
        assert np.sum(gradients.exact[name] * step) == pytest.approx(
            (up - down) / 2, rel=1e-4, abs=1e-12
        )


def test_rounding_to_bfloat16_is_that_of_ml_dtypes():
    bfloat16 = DTYPES["bfloat16"]
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    lower = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    every = (upper | lower).view(np.float32)
    values = np.append(every[~np.isnan(every)], [np.nan, 1e300]).astype(np.float64)
    with np.errstate(over="ignore"):
        for x in (values, np.nextafter(values, np.inf), np.array(0.1)):
            expected = x.astype(bfloat16.numpy).astype(np.float64)
            np.testing.assert_array_equal(bfloat16.round(x), expected, strict=True)
