"""The cache, beam search, sampling, checkpoint averaging and BLEU."""


def test_cached_decoding_equals_the_full_pass(target):
    target.satisfies("MOD-2")


def test_beam_search_returns_the_best_finished_hypothesis(target):
    target.satisfies("BEAM-1")


def test_a_score_is_the_log_probability_over_the_length_penalty(target):
    target.satisfies("BEAM-2")


def test_only_probabilities_up_to_the_end_token_matter(target):
    target.satisfies("BEAM-3")


def test_a_sentence_is_stopped_at_its_own_length_limit(target):
    target.satisfies("BEAM-4")


def test_the_search_goes_on_while_a_live_hypothesis_can_win(target):
    target.satisfies("BEAM-5")


def test_ties_are_broken_by_a_fixed_rule(target):
    target.satisfies("BEAM-6")


def test_the_averaged_model_is_the_mean_of_each_parameter(target):
    target.satisfies("AVG-1")


def test_bleu_is_the_corpus_level_mean_of_four_clipped_precisions(target):
    target.satisfies("BLEU-1")


def test_bleu_tokenises_and_smooths_as_sacrebleu_does(target):
    target.satisfies("BLEU-2")


def test_a_token_is_drawn_from_the_softmax_at_its_temperature(target):
    target.satisfies("SAM-1")


def test_top_k_keeps_the_k_likeliest_tokens(target):
    target.satisfies("SAM-2")


def test_top_p_keeps_the_fewest_tokens_that_reach_p(target):
    target.satisfies("SAM-3")


def test_min_p_is_a_share_of_the_highest_probability(target):
    target.satisfies("SAM-4")


def test_each_earlier_token_is_penalised_once(target):
    target.satisfies("SAM-5")


def test_a_samplers_settings_apply_in_turn(target):
    target.satisfies("SAM-6")
