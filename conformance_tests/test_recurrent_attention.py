"""Bahdanau's and Luong's models, which came before the Transformer."""


def test_the_cell_is_an_lstm(target):
    target.satisfies("RNN-1")


def test_the_encoder_reads_in_both_directions(target):
    target.satisfies("RNN-2")


def test_it_can_be_told_where_the_padding_is(target):
    target.satisfies("MSK-9")


def test_additive_attention_scores_through_one_hidden_layer(target):
    target.satisfies("BAH-1")


def test_bahdanaus_decoder_attends_first_with_its_previous_state(target):
    target.satisfies("BAH-2")


def test_luongs_attention_has_one_of_three_scores_and_windows(target):
    target.satisfies("LUO-1")


def test_one_transformer_head_is_dot_attention_with_a_scaled_query(target):
    target.satisfies("LUO-2")


def test_luongs_decoder_attends_last_with_its_current_state(target):
    target.satisfies("LUO-3")
