import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings, strategies
from numpy.testing import assert_allclose

from checked import ref
from transformer_spec import PAD, Config, parameter_shapes

SIZES = strategies.integers(1, 6)
EVERY_KEY = np.ones((1, 5), bool)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(SIZES, SIZES, SIZES, strategies.integers(0, 99))
def test_one_head_with_identity_projections_is_dot_attention_with_a_scaled_query(d, n, keys, seed):
    rng = np.random.default_rng(seed)
    query, memory = rng.normal(size=(2, n, d)), rng.normal(size=(2, keys, d))
    real = rng.random((2, 1, keys)) < 0.7
    identities = {f"w_{role}": np.eye(d) for role in "qkvo"}
    assert_allclose(
        ref.multi_head_attention(identities, query, memory, memory, real, heads=1),
        ref.luong_attention({}, query / math.sqrt(d), memory, real, Config(score="dot")),
        atol=1e-12,
    )


def test_an_lstm_with_no_weights_halves_its_cell():
    weights = {"w_x": np.zeros((1, 4)), "w_h": np.zeros((1, 4)), "b_x": np.zeros(4)}
    hidden, cell = ref.lstm_cell(weights, np.ones(1), (np.ones(1), np.array([2.0])))
    assert_allclose([hidden, cell], [[math.tanh(1) / 2], [1]])


def test_local_p_weights_are_not_normalised_again():
    """Equal scores and S = 5 put the centre at 2.5; a radius of 1 leaves positions 2 and 3."""
    weights = {"w_p": np.zeros((5, 1)), "w_u": np.zeros((1, 1))}
    config = Config(score="dot", window="local-p", window_radius=1)
    found = ref.luong_attention(weights, np.zeros((1, 5)), np.eye(5), EVERY_KEY, config)
    assert_allclose(found, np.array([[0, 0, 1, 1, 0]]) * math.exp(-0.5) / 2)


def test_local_m_stays_at_the_last_position():
    config = Config(score="dot", window="local-m", window_radius=1)
    found = ref.luong_attention({}, np.zeros((3, 5)), np.eye(5), EVERY_KEY, config, 3)
    assert_allclose(found, [[0, 0, 1 / 3, 1 / 3, 1 / 3], *[[0, 0, 0, 0.5, 0.5]] * 2])


@pytest.mark.parametrize(
    "changes",
    [
        {"architecture": "bahdanau"},
        {"score": "concat", "window": "local-p"},
        {"score": "general", "window": "local-m", "input_feeding": False},
    ],
)
def test_a_padded_sentence_gives_what_it_gives_alone(changes):
    config = replace(Config(architecture="luong", layers=2, d_model=3, vocab_size=9), **changes)
    rng, model = np.random.default_rng(0), getattr(ref, config.architecture)
    weights = {name: rng.normal(size=shape) for name, shape in parameter_shapes(config).items()}
    alone = model(weights, np.array([4, 5]), np.array([2, 6, 7]), config)
    padded = model(weights, np.array([[4, 5, PAD]]), np.array([[2, 6, 7]]), config)
    assert_allclose(padded, alone[None])
