"""Gradients, dropout, the loss, the optimiser and its schedule."""


def test_every_parameter_gets_a_gradient(target):
    target.satisfies("GEN-8")


def test_dropout_does_nothing_in_evaluation(target):
    target.satisfies("DRP-1")


def test_dropout_zeroes_an_element_or_scales_it_up(target):
    target.satisfies("DRP-2")


def test_elements_are_dropped_independently_at_the_given_rate(target):
    target.satisfies("DRP-3")


def test_every_sublayer_and_both_embedded_inputs_are_dropped(target):
    target.satisfies("DRP-4")


def test_dropout_comes_before_the_residual_sum_and_after_the_positions(target):
    target.satisfies("DRP-5")


def test_the_loss_is_smoothed_cross_entropy_per_real_token(target):
    target.satisfies("LOSS-1")


def test_padding_adds_nothing_to_the_loss(target):
    target.satisfies("LOSS-2")


def test_the_optimiser_is_adam_with_the_papers_constants(target):
    target.satisfies("ADAM-1")


def test_the_learning_rate_is_equation_3(target):
    target.satisfies("LR-1")


def test_adamw_keeps_its_decay_out_of_the_moments(target):
    target.satisfies("ADAM-2")


def test_clipping_scales_all_gradients_by_one_factor(target):
    target.satisfies("CLIP-1")


def test_the_rate_warms_up_and_then_decays(target):
    target.satisfies("LR-2")
