"""Answers that can be worked out on paper."""

import math

import numpy as np
import pytest
from jaxtyping import TypeCheckError
from numpy.testing import assert_allclose, assert_array_equal

from checked import FUNCTIONS, ref
from transformer_reference import layers
from transformer_reference.substitution import Reference
from transformer_reference.variants import reference_for
from transformer_spec import PAD, START, Config, parameter_shapes


def a(*rows):
    return np.array(rows, float)


def plain_norm(width):
    return {"gain": np.ones(width), "bias": np.zeros(width)}


def test_softmax():
    assert_allclose(ref.softmax(a(0, math.log(3))), [0.25, 0.75])
    assert_allclose(ref.softmax(a(1e4, 1e4)), [0.5, 0.5])
    assert_array_equal(ref.softmax(a(0, 99), np.array([True, False])), [1, 0])
    assert_array_equal(ref.softmax(a(1, 2), np.array([False, False])), [0, 0])
    assert_allclose(ref.softmax(a(0, 0, 0), a(0, math.log(3), -np.inf)), [0.25, 0.75, 0])


def test_attention_divides_by_the_root_of_d_k():
    query, key = a([1, 1, 0, 0]), a([0, 0, 0, 0], [1, 1, 0, 0])
    assert_allclose(ref.attention(query, key, a([0], [1])), [[math.e / (1 + math.e)]])


def test_one_causal_query_is_aligned_with_the_last_key():
    arrays = a([1]), a([1], [1]), a([0], [1])
    top_left = reference_for({"causal_alignment": "top_left"})
    assert_allclose(ref.attention(*arrays, ref.causal_mask(1, 2)), [[0.5]])
    assert_allclose(ref.attention(*arrays, top_left.causal_mask(1, 2)), [[0]])
    assert_array_equal(ref.causal_mask(3, 3), np.tri(3))


def test_each_head_attends_with_its_own_columns():
    # d_k is 1 and d_v is 2. Head 0 weighs the keys 1 : 3, and head 1 weighs them 3 : 1.
    weights = {
        "w_q": a([1, -1]),
        "w_k": a([math.log(3), math.log(3)]),
        "w_v": a([1, 10, 100, 1000]),
        "w_o": a([1], [1], [1], [1]),
    }
    memory = a([0], [1])
    got = ref.multi_head_attention(weights, a([1]), memory, memory, heads=2)
    assert_allclose(got, [[0.75 * 11 + 0.25 * 1100]])


def test_layer_norm():
    assert_allclose(reference_for({"norm_eps": 0.0}).standardise(a(0, 1)), [-1, 1])
    assert_allclose(ref.standardise(a(-0.001, 0.001)), [-(0.5**0.5), 0.5**0.5])
    got = ref.layer_norm(plain_norm(4), 40_000 + a(0, 1, 2, 3))
    assert_allclose(got, a(-3, -1, 1, 3) / 5**0.5, rtol=1e-6)
    weights = {"gain": np.full(256, 2.0), "bias": np.arange(256.0)}
    assert_array_equal(ref.layer_norm(weights, np.full(256, 1234.0)), weights["bias"])


def test_feed_forward():
    weights = {"w_1": a([1, -1]), "b_1": a(1, 1), "w_2": a([10], [100]), "b_2": a(0.5)}
    assert_allclose(ref.feed_forward(weights, a([2], [-3])), [[30.5], [400.5]])


def test_the_norm_follows_the_sum_and_dropout_precedes_it():
    got = ref.residual(
        plain_norm(3), a([0, 0, 3]), lambda x: a([3, 5, 0]), lambda x: x * a(1, 0, 1)
    )
    assert_allclose(got, a([1, -2, 1]) / 2**0.5, rtol=1e-6)


def test_dropout():
    dropped = ref.dropout(np.ones(100_000), 0.2, np.random.default_rng(0))
    assert set(dropped) == {0, 1.25}
    assert dropped.mean() == pytest.approx(1, abs=0.01)


def test_embeddings_are_scaled_on_the_way_in_only():
    weights = {"table": a([1, 0, 0, 0], [0, 3, 0, 0])}
    assert_array_equal(ref.embed(weights, np.array([1])), [[0, 6, 0, 0]])
    assert_array_equal(ref.to_logits(weights, a([1, 1, 1, 1])), [[1, 3]])


def test_positions():
    expected = [[0, 1, 0, 1], [math.sin(1), math.cos(1), math.sin(0.01), math.cos(0.01)]]
    assert_allclose(ref.positional_encoding({}, np.zeros((2, 4))), expected)
    assert_array_equal(
        ref.positional_encoding({"table": a([1], [2], [3])}, a([10], [10])), [[11], [12]]
    )
    t2t = reference_for({"positions": "concatenated_t2t"}).sinusoids(np.array([1]), 4)
    assert_allclose(t2t, [[math.sin(1), math.sin(1e-4), math.cos(1), math.cos(1e-4)]])


def test_the_model_reads_neither_the_future_nor_padding():
    config = Config(layers=2, d_model=6, d_ff=5, heads=2, d_k=4, d_v=1, vocab_size=9)
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=shape) for name, shape in parameter_shapes(config).items()}

    def logits(source, target):
        return ref.transformer(weights, np.array(source), ref.shift_right(np.array(target)), config)

    assert_array_equal(ref.shift_right(np.array([4, 5, 6])), [START, 4, 5])
    before, after = logits([4, 5], [6, 7, 8]), logits([4, 5, PAD], [6, 4, 8])
    assert_allclose(after[:2], before[:2])
    assert not np.allclose(after[2], before[2])
    assert not np.allclose(logits([5, 4], [6, 7, 8]), before)


def test_loss():
    logits, target = np.log(a([1, 1, 2], [5, 1, 1])), np.array([2, PAD])
    expected = 0.8 * math.log(2) + 0.2 * math.log(4)
    assert ref.label_smoothed_loss(logits[:1], target[:1], 0.3) == pytest.approx(expected)
    assert ref.label_smoothed_loss(logits, target, 0.3) == pytest.approx(expected)


def test_learning_rate():
    assert ref.learning_rate(2, 512) == pytest.approx(2 * ref.learning_rate(1, 512))
    assert ref.learning_rate(4000, 512) == pytest.approx(6.988e-4, rel=1e-4)
    assert ref.learning_rate(16_000, 1024) == pytest.approx(4.941e-4 / 2, rel=1e-4)


def test_adam():
    assert_allclose(ref.adam(a(1, 1, 1), [a(5, -0.1, 1e-9)], [0.1]), [0.9, 1.1, 0.95])
    second = (0.09 / 0.19) / math.sqrt(0.0196 / 0.0396)
    assert_allclose(ref.adam(a(0), [a(1), a(0)], [1.0, 1.0]), [-1 - second])


def test_checkpoint_average():
    assert ref.checkpoint_average([{"w": a(1)}, {"w": a(2)}, {"w": a(6)}]) == {"w": a(3)}


def test_shapes_are_checked_in_these_tests():
    with pytest.raises(TypeCheckError):
        ref.attention(np.ones((1, 2)), np.ones((3, 2)), np.ones((4, 2)))


def test_a_substitution_leaves_the_modules_alone():
    assert len(set(FUNCTIONS)) == len(FUNCTIONS)
    assert reference_for({"activation": "silu"}).relu(a(-1)) < 0
    assert layers.relu(a(-1)) == 0


def test_a_substitution_refuses_a_name_that_does_not_exist():
    with pytest.raises(
        ValueError, match="no function or constant 'sofmax'; did you mean 'softmax'"
    ):
        Reference([("sofmax", lambda ref, paper, x: x)])
    with pytest.raises(ValueError, match="no function or constant 'np'"):
        ref.replacing([("np", 1.0)])


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8])
def test_an_integer_mask_is_refused(dtype):
    x, mask = np.ones((1, 2, 2)), np.tri(2, dtype=dtype)
    for function in (Reference().attention, Reference().kernel_attention):
        with pytest.raises(TypeError, match="pass `mask == 1` if 1 means attend"):
            function(x, x, x, mask)


def test_the_nucleus_holds_the_token_that_crosses_its_mass():
    logits = np.log(a(0.15, 0.5, 0.05, 0.3))
    assert_allclose(ref.sampling_distribution(logits, top_p=0.6), [0, 0.625, 0, 0.375])
    assert_allclose(ref.sampling_distribution(logits, temperature=0.0), [0, 1, 0, 0])


def test_blocks():
    x, double, square = a([3.0]), lambda x: 2 * x, lambda x: x * x
    assert ref.serial_block(x, double, square) == 9 + 81
    assert ref.parallel_block(x, double, square) == 3 + 6 + 9
    assert ref.sandwiched(double, square, np.negative)(x) == -36
    assert ref.add_to_stream(x, x, 0.5) == 4.5


def test_a_norm_across_heads_keeps_their_ratio():
    x = a([[1, 1]], [[7, 7]])
    assert_allclose(ref.norm_each_head({"gain": np.ones(2)}, x).ravel(), 1, rtol=1e-5)
    across = ref.norm_across_heads({"gain": np.ones(4)}, x)
    assert_allclose(across.ravel(), [0.2, 0.2, 1.4, 1.4], rtol=1e-5)
