"""What must make no difference to a result makes none."""


def test_every_code_path_gives_the_same_result(target):
    """Training with no dropout, evaluating, running without gradients, and asking for weights."""
    target.satisfies("GEN-5")


def test_a_sample_does_not_depend_on_its_batch_mates(target):
    """Take one sample out of a batch, and it gives alone what it gave there."""
    target.satisfies("GEN-6")


def test_without_positions_order_means_nothing(target):
    """Permute the positions, and the output is permuted in the same way."""
    target.satisfies("GEN-9")
