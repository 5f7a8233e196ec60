"""Attention weights are a probability distribution over the allowed keys."""


def test_softmax_normalises_the_last_axis(target):
    """exp(s) / Σ exp(s), for flat, sharp and large scores, and for up to 1,025 keys."""
    target.satisfies("SMX-1")


def test_weights_are_not_negative_and_sum_to_one(target):
    """In every dtype, to within what rounding explains."""
    target.satisfies("SMX-2")


def test_adding_a_constant_to_a_row_changes_nothing(target):
    """softmax(s + c) = softmax(s), with c drawn from −40 to 40 for each row."""
    target.satisfies("SMX-3")


def test_large_scores_give_finite_weights(target):
    """Scores are drawn near 990 and near −990."""
    target.satisfies("SMX-4")


def test_a_masked_key_has_a_weight_of_exactly_zero(target):
    """Even where the masked keys have by far the highest scores."""
    target.satisfies("SMX-5")


def test_attention_is_a_weighted_mean_of_the_allowed_values(target):
    """With the identity matrix as V, the output is the weights, which obey the laws above."""
    target.satisfies("ATT-2")
