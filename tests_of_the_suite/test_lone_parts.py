"""Today's parts are found in a bare file by how they behave, and their look-alikes are not."""

import pytest

from plants import SPECIMENS, Plant
from transformer_conformance import verify

SCALED = {"rotary_scaling": "llama3", "rotary_factor": 32, "rotary_context": 8192}
TABLE = {"rotary_pairs": "halves", "rotary_base": 500_000, **SCALED}
CORRECT = {
    **dict.fromkeys(("restrict", "draw", "next_word", "Trim"), ("sampler", {})),
    "rate_at": ("rate_schedule", {"final_rate": 0.1}),
    **dict.fromkeys(("triangle", "make_scheduler"), ("rate_schedule", {"rate_decay": "linear"})),
    "Annealing": ("rate_schedule", {}),
    **dict.fromkeys(("tame", "shorten"), ("gradient_clipping", {})),
    "Stepper": ("adam", {}),
    "Spin": ("rotary", {"rotary_pairs": "halves", "rotary_base": 50_000, "rotary_fraction": 0.5}),
    **dict.fromkeys(("circle_table", "twist"), ("rotary", TABLE)),
    "phasors": ("rotary", {}),
    "Committee": (
        "mixture_of_experts",
        {"expert_network": "plain", "activation": "gelu", "gate_bias": "present"},
    ),
    "Stacked": (
        "mixture_of_experts",
        {"shared_expert": "present", "router_scores": "sigmoid", "expert_weights": "raw"},
    ),
    "attend": ("attention", {}),
}
IN_NUMPY = ("next_word", "shorten", "phasors")


def examine(folder, name, *edits):
    target, _ = Plant(name, edits, file="lone_parts.py").target(folder)
    dtype = "float64" if name in IN_NUMPY else "float32"
    (report,) = verify(target, profile="quick", dtypes=[dtype]).components
    return report


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_part_is_recognised_and_measured(name, tmp_path):
    report = examine(tmp_path, name)
    assert (report.component, report.variants) == CORRECT[name]
    assert report.verdict in ("conforms", "variant")


@pytest.mark.parametrize(
    ("name", "old", "new", "fault"),
    [
        (
            "draw",
            "cumsum(-1) - ranked < b",
            "cumsum(-1) - ranked * (ranked >= ranked[..., :1]) < b",
            "top-p-drops-crossing",
        ),
        (
            "rate_at",
            "(it - warmup_iters) / (lr_decay_iters - warmup_iters)",
            "it / lr_decay_iters",
            "decay-clock-wrong",
        ),
        ("tame", "/ (norm + 1e-6)", "/ norm**2", "clipping-norm-wrong"),
        ("Stepper", '1 - rate * group["decay"]', '1 - group["decay"]', "decay-without-rate"),
        ("Spin", "offset + x.shape[1])", "offset + x.shape[1]).to(x)", "rotary-positions-rounded"),
        (
            "twist",
            "torch.cat([angles, angles], -1)",
            "angles.repeat_interleave(2, -1)",
            "rotary-pairs-mixed",
        ),
        ("Committee", "output[*token] +=", "output[*token] =", "experts-overwritten"),
        ("attend", ".softmax(-1)[..., :-1]", "[..., :-1].softmax(-1)", "sinks-dropped"),
    ],
)
def test_a_fault_in_a_lone_part_is_named(name, old, new, fault, tmp_path):
    report = examine(tmp_path, name, old, new, "factor=32", "factor=1")
    assert report.verdict == "fails"
    assert (fault,) in [finding.cause.faults for finding in report.findings if finding.cause]


def test_of_two_tables_a_rotation_gets_the_one_that_suits_it(tmp_path):
    other = "def other(head_dim, length):\n    cos, sin = circle_table(head_dim, length)\n"
    other += "    order = torch.arange(head_dim) // 2\n    return cos[:, order], sin[:, order]\n"
    report = examine(tmp_path, "twist", "def restrict(", f"{other}def restrict(")
    assert (report.verdict, report.variants) == ("variant", TABLE)


def test_a_search_with_no_length_penalty_is_judged_in_full(tmp_path):
    report = examine(tmp_path, "beam_search")
    assert (report.variants["fixed_alpha"], report.verdict) == ("0", "fragile")  # For its ties.
    hasty = examine(
        tmp_path, "beam_search", "while live and", "while live and len(done) < beam and"
    )
    assert (hasty.verdict, hasty.findings[0].cause.faults) == ("differs", ("stops-early",))


def test_a_look_alike_gets_no_verdict():
    report = verify(SPECIMENS / "look_alikes.py")
    assert [component.name for component in report.components] == []
