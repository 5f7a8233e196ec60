"""A call returns the stated shape and dtype, and the parameters are the spec's."""


def test_the_output_has_the_stated_shape(target):
    """At any sizes from 1 up, and again with every axis of a different size."""
    target.satisfies("GEN-1")


def test_the_output_has_the_dtype_of_the_input(target):
    """In each dtype that the target claims."""
    target.satisfies("GEN-2")


def test_arguments_are_not_overwritten(target):
    """On every code path, each argument holds after the call what it held before."""
    target.satisfies("GEN-3")


def test_parameters_have_the_stated_shapes_and_start_finite(target):
    """A new module is built at each drawn size."""
    target.satisfies("GEN-7")


def test_keys_and_values_of_different_lengths_are_refused(target):
    target.satisfies("ATT-3")


def test_an_odd_width_of_positions_works_or_is_refused_by_name(target):
    target.satisfies("POS-2")
