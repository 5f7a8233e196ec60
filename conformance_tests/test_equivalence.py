"""Given the same inputs and weights, the target computes what the reference does.

Sizes, masks, weights and inputs are drawn. Each element has a tolerance of its own, from how far
rounding in that dtype moves the reference: see docs/error-budget.md.
"""


def test_attention_is_equation_1(target):
    """softmax(QKᵀ / √d_k) V."""
    target.satisfies("ATT-1")


def test_heads_attend_separately_and_are_joined(target):
    """Concat(head_1, ..., head_h) W^O."""
    target.satisfies("MHA-1")


def test_the_feed_forward_network_is_equation_2(target):
    """max(0, x W_1 + b_1) W_2 + b_2."""
    target.satisfies("FFN-1")


def test_layer_norm_standardises_each_row(target):
    target.satisfies("NRM-1")


def test_layer_norm_survives_shifted_and_constant_rows(target):
    target.satisfies("NRM-2")


def test_an_embedding_is_a_scaled_row_of_the_table(target):
    target.satisfies("EMB-1")


def test_the_sinusoidal_table_is_added_to_the_input(target):
    target.satisfies("POS-1")


def test_an_encoder_layer_is_attention_then_feed_forward(target):
    target.satisfies("ENC-1")


def test_a_decoder_layer_is_masked_attention_cross_attention_then_feed_forward(target):
    target.satisfies("DEC-1")


def test_the_model_is_figure_1(target):
    target.satisfies("MOD-1")


def test_a_trained_model_equals_the_reference_on_its_own_weights(target):
    target.satisfies("CKP-1")


def test_gradients_equal_those_of_the_formula(target):
    """For every input and parameter, under a drawn upstream gradient."""
    target.satisfies("GEN-4")


def test_a_declared_variant_is_the_one_implemented(target):
    target.satisfies("GEN-10")
