"""Users' own JAX, Flax and Keras code, with no adapter."""

import pytest

from plants import Plant
from transformer_conformance import verify
from transformer_conformance.faults import MAY_BE_MEANT


@pytest.mark.parametrize(
    ("name", "old", "new", "fault"),
    [
        ("dot_attention", " / jnp.sqrt(q.shape[-1])", "", "scale-missing"),
        ("LinenAttention", "width**0.5", "x.shape[-1] ** 0.5", "scale-d-model"),
        ("LayerNorm", "(centred**2).mean(-1,", "centred.var(-1, ddof=1,", "sample-variance"),
        ("FeedForward", ', "relu")', ")", "activation-missing"),
    ],
)
def test_correct_code_passes_and_a_fault_is_named(tmp_path, name, old, new, fault):
    def examine(*edits, **options):
        target, _ = Plant(name, edits, file="frameworks.py").target(tmp_path)
        (report,) = verify(target, profile="quick", **options).components
        return report

    right = examine()
    assert right.verdict in ("conforms", "variant", "fragile")
    assert "GEN-4" in {check.requirement for check in right.checks if check.status == "passed"}
    wrong = examine(old, new, checks=["ATT-1", "MHA-1", "NRM-1", "FFN-1"])
    verdict = "differs" if fault in MAY_BE_MEANT else "fails"
    assert (wrong.verdict, wrong.findings[0].cause.faults) == (verdict, (fault,))


def test_a_gradient_that_is_stopped_in_jax_is_found(tmp_path):
    edit = "where=mask) @ v", "where=mask) @ jax.lax.stop_gradient(v)"
    target, _ = Plant("dot_attention", edit, file="frameworks.py").target(tmp_path)
    (report,) = verify(target, profile="quick", checks=["GEN-4"]).components
    assert "the gradient of value differs" in report.findings[0].message
