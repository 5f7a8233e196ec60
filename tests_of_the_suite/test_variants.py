"""Each named variant is recognised, by name and alone, in an independent implementation."""

from dataclasses import replace

import numpy as np
import pytest

import zoo
from planted import named_in
from transformer_conformance import verify
from transformer_conformance.libraries.numpy_library import NumPyLibrary
from transformer_spec import Adapter
from transformer_spec.variants import VARIANTS
from transformer_spec.whole_model_variants import WHOLE_MODEL_VARIANTS

SHOWS_IN = {
    "attention_bias": ["multi_head_attention"],
    "causal_alignment": ["attention", "causal_mask"],
    "causality": ["attention", "multi_head_attention", "decoder_layer"],
    "inner_dropout": ["multi_head_attention", "feed_forward", "encoder_layer"],
    "norm_placement": ["decoder_layer"],
    "final_norm": ["transformer"],
    "norm_eps": ["layer_norm", "encoder_layer"],
    "norm_bias": ["layer_norm"],
    "activation": ["feed_forward"],
    "feed_forward_bias": ["feed_forward"],
    "embedding_gain": ["embedding"],
    "embedding_tying": ["transformer"],
    "output_bias": ["transformer"],
    "positions": ["positional_encoding"],
    "position_offset": ["positional_encoding"],
    "stacks": ["transformer"],
    "smoothing_spread": ["label_smoothed_loss"],
    "loss_form": ["label_smoothed_loss"],
    "loss_reduction": ["label_smoothed_loss"],
    "rate_factor": ["learning_rate"],
    "adam_eps": ["adam"],
    "length_penalty": ["beam_search"],
    "beam_step": ["beam_search"],
    "cell": ["lstm_cell", "bidirectional_encoder"],
    "cell_bias": ["lstm_cell"],
    "directions": ["bidirectional_encoder"],
    "score_scale": ["luong_attention"],
    "window_centre": ["luong_attention"],
    "centre_range": ["luong_attention"],
    "attentional_state": ["luong_attention"],
    "rotary_pairs": ["rotary"],
    "rotary_base": ["rotary"],
    "rms_gain": ["rms_norm"],
    "gate_activation": ["gated_feed_forward"],
    "gate_bias": ["gated_feed_forward"],
    "head_norm": ["rotary_attention", "rotary_decoder"],
    **{name: ["rotary"] for name in ("rotary_direction", "rotary_fraction", "rotary_gain")},
    **{name: ["relative_bias"] for name in ("bias_buckets", "bias_reach")},
    **{name: ["rotary_attention"] for name in ("attention_sinks", "output_gate")},
    "query_latent": ["latent_attention"],
    **{name: ["rotary_decoder"] for name in ("block_layout", "block_norms", "embedding_scale")},
    **{n: ["rotary_decoder"] for n in ("residual_multiplier", "logit_multiplier", "logit_cap")},
    **{n: ["mixture_of_experts"] for n in ("active_experts", "router_scores", "expert_weights")},
    **{n: ["mixture_of_experts"] for n in ("routed_multiplier", "choice_bias", "shared_expert")},
    "expert_load": ["balancing_loss"],
    **{name: ["sampler"] for name in ("temperature_order", "filter_input")},
    "weight_decay": ["adam"],
    **{name: ["rate_schedule"] for name in ("rate_decay", "initial_rate", "final_rate")},
}
SCALED = {"rotary_factor": 8.0, "rotary_context": 2048.0, "rotary_base": 150_000.0}
SHOWS_TOGETHER = [
    ("rotary", {"rotary_scaling": "linear", "rotary_factor": 2.5, "rotary_pairs": "halves"}),
    ("rotary", {"rotary_scaling": "ntk", "rotary_factor": 4.0}),
    ("rotary", {**SCALED, "rotary_scaling": "llama3", "rotary_fraction": 0.5}),
    ("rotary", {**SCALED, "rotary_scaling": "yarn", "rotary_gain": 1.25}),
    ("rotary", {**SCALED, "rotary_scaling": "yarn_unrounded"}),
    ("rotary_attention", {"head_norm": "present", "head_norm_order": "after"}),
    (
        "mixture_of_experts",
        {"router_scores": "sigmoid", "expert_weights": "raw", "active_experts": "3"},
    ),
    ("rate_schedule", {"rate_decay": "linear", "final_rate": 0.1, "initial_rate": 0.1}),
]
NEED_DECLARING = [
    ("latent_attention", {"score_multiplier": 1.87}),
    ("rotary_decoder", {"embedding_multiplier": 12.0, "residual_multiplier": 0.22}),
    ("rotary_decoder", {**SCALED, "rotary_scaling": "llama3", "rotary_fraction": 0.5}),
    ("mixture_of_experts", {"expert_capacity": "limited"}),
    ("mixture_of_experts", {"expert_groups": 4.0}),
    ("mixture_of_experts", {"expert_groups": 2.0, "router_scores": "sigmoid"}),
    ("mixture_of_experts", {"expert_groups": 4.0, "kept_groups": 2.0, "active_experts": "3"}),
]
SHOWS_IN_BINDING = (
    *("output_projection", "wrapping", "embedding_norm", "norm_gain", "output_form"),
    *("gru_reset", "gru_update", "expert_network", "fixed_alpha"),
)
"""`test_binding.py`, `test_recurrent.py` and `test_lone_parts.py` try these."""
NUMBERS = {"norm_eps": [1e-5, 2.5e-4, 1e-12, 0.0], "rate_factor": [2.0, 0.7]}
NUMBERS["rotary_base"] = [500_000.0, 1000.0]
NUMBERS |= {"rotary_fraction": [0.25], "rotary_gain": [1.2]}
NUMBERS |= {"residual_multiplier": [0.22], "logit_multiplier": [0.125], "logit_cap": [30.0]}
NUMBERS |= {"routed_multiplier": [2.5], "initial_rate": [0.1], "final_rate": [0.1]}

MODERN = {
    "norm_placement": "pre",
    "final_norm": "present",
    "attention_bias": "present",
    "activation": "gelu_tanh",
    "norm_eps": 1e-5,
    "positions": "concatenated_t2t",
    "position_offset": "2",
    "inner_dropout": "present",
    "smoothing_spread": "V-1",
}


def examine(adapter, component, **options):
    options = {"dtypes": ["float32"], "profile": "quick", **options}
    (report,) = verify(adapter, components=[component], **options).components
    return report


def test_an_adapter_may_return_log_probabilities():
    adapter = zoo.build(**MODERN)
    build = adapter.components["transformer"]

    def transformer(config):
        block = build(config)
        return replace(
            block, call=lambda source, target: block.call(source, target).log_softmax(-1)
        )

    adapter.components = {"transformer": transformer}
    report = examine(adapter, "transformer")
    assert (report.verdict, report.variants["output_form"]) == ("variant", "log_probabilities")


def test_every_variant_is_tried():
    together = {name for _, variants in SHOWS_TOGETHER + NEED_DECLARING for name in variants}
    tried = {*SHOWS_IN, *SHOWS_IN_BINDING, *together, "matmul_precision"}
    of_whole_models = {variant.name for variant in WHOLE_MODEL_VARIANTS}
    assert tried == VARIANTS.keys() - of_whole_models
    assert of_whole_models - named_in("observing") == set()


@pytest.mark.parametrize(("component", "variants"), SHOWS_TOGETHER)
def test_variants_that_go_together_are_named(component, variants):
    report = examine(zoo.build(**variants), component)
    assert (report.verdict, report.findings, report.variants) == ("variant", [], variants)


@pytest.mark.parametrize(("component", "variants"), NEED_DECLARING)
def test_a_variant_that_is_not_searched_for_conforms_once_declared(component, variants):
    report = examine(zoo.build(**variants), component, expect=variants)
    assert (report.verdict, report.findings, report.variants) == ("conforms", [], variants)


@pytest.mark.parametrize(
    ("component", "name", "value"),
    [
        (component, name, value)
        for name, components in SHOWS_IN.items()
        for value in NUMBERS.get(name) or list(VARIANTS[name].values)[1:]
        for component in components
        if name != "embedding_gain" or value not in ("absent", "caller")
    ],
)
def test_a_variant_is_named(component, name, value):
    report = examine(zoo.build(**{name: value}), component)
    assert (report.verdict, report.findings, report.variants) == ("variant", [], {name: value})


@pytest.mark.parametrize(
    "variants",
    [MODERN, {"positions": "learned", "stacks": "decoder_only"}, {"embedding_gain": "logits"}],
)
def test_many_variants_at_once(variants):
    report = examine(zoo.build(**variants), "transformer")
    assert (report.findings, report.variants) == ([], variants)


def test_a_declared_variant_conforms_and_an_undeclared_one_fails_strictly():
    adapter, options = (
        zoo.build(activation="gelu"),
        {"components": ["feed_forward"], "strict": True},
    )
    assert verify(adapter, **options).exit_code == 1
    assert verify(adapter, expect={"activation": "gelu"}, **options).verdict == "conforms"
    assert verify(adapter, expect={"feed_forward.activation": "gelu"}, **options).exit_code == 0
    assert verify(adapter, expect={"decoder_layer.activation": "gelu"}, **options).exit_code == 1
    assert verify(zoo.build(), expect={"activation": "gelu"}, **options).verdict == "fails"


def test_the_gain_is_applied_exactly_once():
    assert (
        examine(zoo.build("gain twice", embedding_gain="positions"), "embedding").verdict == "fails"
    )
    alone = zoo.build(embedding_gain="positions")
    alone.components = {"embedding": alone.components["embedding"]}
    assert examine(alone, "embedding").verdict == "fails"
    assert examine(alone, "embedding", expect={"embedding_gain": "positions"}).verdict == "conforms"


@pytest.mark.parametrize("component", ["embedding", "transformer"])
def test_the_gain_may_be_absent_only_beside_learned_positions(component):
    report = examine(zoo.build(embedding_gain="absent", positions="learned"), component)
    assert (report.verdict, report.variants["embedding_gain"]) == ("variant", "absent")
    assert examine(zoo.build(embedding_gain="absent"), component).verdict == "fails"


def test_tf32_products_pass_only_as_that_variant(monkeypatch):
    def cut(x):
        return (x.astype(np.float32).view(np.int32) & -(2**13)).view(np.float32).astype(x.dtype)

    def attention(query, key, value):
        scores = cut(query) @ cut(key).mT / query.shape[-1] ** 0.5
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        return cut(powers / powers.sum(-1, keepdims=True)) @ cut(value)

    adapter = Adapter("numpy")
    adapter.component(attention)
    assert examine(adapter, "attention").verdict == "fails"
    assert examine(adapter, "attention", expect={"matmul_precision": "tf32"}).verdict == "conforms"
    monkeypatch.setattr(NumPyLibrary, "device", "cuda")
    report = examine(adapter, "attention")
    assert (report.verdict, report.variants) == ("variant", {"matmul_precision": "tf32"})
