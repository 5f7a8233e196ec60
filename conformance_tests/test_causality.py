"""No output depends on a later position, or on one that a mask hides."""


def test_no_output_depends_on_a_later_position(target):
    """Redraw the later positions, and the earlier outputs stay the same on every code path.

    Cases have 2 to 5 positions, and are made causal both by a mask and by a flag.
    """
    target.satisfies("MSK-4")


def test_no_gradient_reaches_a_later_position(target):
    """On the same kind of case, the gradient of an output is zero at every later input."""
    target.satisfies("MSK-5")


def test_the_causal_mask_shows_a_query_itself_and_the_past(target):
    """mask[i, j] = j ≤ i + keys − queries."""
    target.satisfies("MSK-1")


def test_training_predicts_each_token_from_those_before_it(target):
    target.satisfies("MOD-4")


def test_what_a_masked_position_holds_changes_nothing(target):
    """Redraw the hidden keys and values, and the output stays the same on every code path.

    Cases have padding on the right, on the left or inside, or a random mask.
    """
    target.satisfies("MSK-2")


def test_padding_on_the_right_changes_nothing(target):
    """Cut the padding off, and the outputs at the other positions stay the same."""
    target.satisfies("MSK-3")


def test_source_padding_is_never_read(target):
    target.satisfies("MOD-3")


def test_a_float_mask_is_added_to_the_scores(target):
    target.satisfies("MSK-6")


def test_a_query_with_no_allowed_key_attends_to_nothing(target):
    """Its output is zero, and every gradient stays finite."""
    target.satisfies("MSK-7")


def test_a_mask_holds_against_scores_of_any_size(target):
    """Scores are drawn so low that a fill such as −1e9 would beat them."""
    target.satisfies("MSK-8")
