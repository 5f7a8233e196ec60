"""What today's models add to the paper's."""


def test_consecutive_query_heads_share_a_key_head(target):
    target.satisfies("KER-1")


def test_a_given_scale_replaces_the_usual_one(target):
    target.satisfies("KER-2")


def test_alibi_lowers_each_score_by_slope_times_distance(target):
    target.satisfies("KER-3")


def test_a_window_shows_a_query_itself_and_the_keys_just_before(target):
    target.satisfies("KER-4")


def test_the_cap_bounds_the_scores_before_any_mask(target):
    target.satisfies("KER-5")


def test_packed_sequences_do_not_see_each_other(target):
    target.satisfies("KER-6")


def test_a_kernels_features_hold_together(target):
    target.satisfies("KER-7")


def test_rotary_positions_turn_each_pair_of_features(target):
    target.satisfies("ROT-1")


def test_the_rms_norm_divides_by_the_root_mean_square(target):
    target.satisfies("RMS-1")


def test_the_gated_network_multiplies_two_projections(target):
    target.satisfies("GLU-1")


def test_the_decoder_only_model_equals_the_reference(target):
    target.satisfies("LLM-1")


def test_reading_in_chunks_equals_reading_at_once(target):
    target.satisfies("LLM-2")


def test_a_sink_takes_weight_from_the_keys(target):
    target.satisfies("KER-8")


def test_rotated_scores_depend_on_the_distance_alone(target):
    target.satisfies("ROT-2")


def test_positions_stay_apart_after_a_cast_to_bfloat16(target):
    target.satisfies("ROT-3")


def test_a_relative_bias_follows_the_bucket_of_each_distance(target):
    target.satisfies("REL-1")


def test_attention_normalises_rotates_attends_gates_and_projects(target):
    target.satisfies("ROA-1")


def test_latent_attention_expands_one_latent_into_every_head(target):
    target.satisfies("MLA-1")


def test_a_token_gets_the_weighted_sum_of_its_best_experts(target):
    target.satisfies("MOE-1")


def test_a_tokens_experts_do_not_depend_on_the_other_tokens(target):
    target.satisfies("MOE-2")


def test_the_balancing_loss_weighs_each_load_by_its_probability(target):
    target.satisfies("MOE-3")


def test_no_single_layer_departs_from_the_others(target):
    target.satisfies("MOD-5")


def test_a_kernel_touches_only_its_own_arrays(target):
    target.satisfies("KER-9")


def test_no_result_depends_on_unwritten_memory(target):
    target.satisfies("KER-10")


def test_a_kernel_follows_strides(target):
    target.satisfies("KER-11")


def test_a_result_depends_on_neither_timing_nor_other_calls(target):
    target.satisfies("KER-12")


def test_a_kernel_is_right_across_tiles(target):
    target.satisfies("KER-13")


def test_a_kernel_is_right_past_32768_keys(target):
    target.satisfies("KER-14")
