"""The variants of the parts that came after the paper."""

from transformer_spec.variant import Variant, choice

_POSITIONS = (
    choice(
        "rotary_pairs",
        "Which features are rotated together.",
        {
            "neighbours": "2i and 2i + 1, as published",
            "halves": "i and i + d_k / 2, as in GPT-NeoX",
        },
    ),
    choice(
        "rotary_direction",
        "Which way a pair turns.",
        {"forward": "its first feature towards its second", "backward": "the other way"},
    ),
    Variant("rotary_base", "The base of the rotary frequencies.", 10_000.0),
    Variant("rotary_fraction", "The share of each head that is rotated.", 1.0),
    choice(
        "rotary_scaling",
        "How the frequencies are slowed for a longer context.",
        {
            "none": "not at all",
            "linear": "all of them, by rotary_factor",
            "ntk": "through a larger base, which slows the last pair by rotary_factor",
            "llama3": "in full below 1 turn in rotary_context, and not at all above 4",
            "yarn": "in full below 1 turn in rotary_context, and not at all above 32",
            "yarn_unrounded": "the same, with a ramp that need not end on whole pairs",
        },
    ),
    Variant("rotary_factor", "How many times slower a scaled frequency is.", 1.0),
    Variant("rotary_context", "The length that a scaled model was first trained on.", 4096.0),
    Variant("rotary_gain", "A factor on rotated features; YaRN's is 1 + ln(factor) / 10.", 1.0),
    choice(
        "bias_buckets",
        "Which keys a relative bias tells apart.",
        {"two_sided": "earlier and later ones", "causal": "earlier ones alone"},
    ),
    choice(
        "bias_reach",
        "The distance at which the buckets of a relative bias end.",
        {str(n): f"{n} positions" for n in (128, 32, 64, 256, 512, 1024)},
    ),
)

_ATTENTION = (
    choice(
        "head_norm",
        "An RMS norm on the queries and the keys.",
        {
            "absent": "none",
            "present": "on each head, as in Qwen3",
            "across": "on all the heads as one vector, as in OLMo 2",
        },
    ),
    choice(
        "head_norm_order",
        "When queries and keys are normalised.",
        {"before": "before they are rotated", "after": "after they are rotated"},
    ),
    choice(
        "attention_sinks",
        "A learned score for each head that takes weight from the keys.",
        {"absent": "none", "present": "sinks, as in gpt-oss"},
    ),
    choice(
        "output_gate",
        "A sigmoid gate on the heads' outputs.",
        {"absent": "none", "present": "w_gate, for each feature or for each head"},
    ),
    choice(
        "query_latent",
        "Whether latent attention compresses its queries too.",
        {"present": "through w_dq and q_norm", "absent": "they are projected from the input"},
    ),
    Variant("score_multiplier", "A further factor on latent attention's scores.", 1.0),
)

_BLOCKS = (
    choice(
        "rms_gain",
        "What an RMS norm multiplies by.",
        {"direct": "its gain", "one_plus": "1 + its gain, as in Gemma"},
    ),
    choice(
        "gate_activation",
        "The nonlinearity of a gated feed-forward network.",
        {
            "silu": "SwiGLU",
            "gelu": "GEGLU",
            "gelu_tanh": "GEGLU through tanh",
            "relu": "ReGLU",
            "sigmoid": "the first GLU",
            "squared_relu": "max(0, g)² · u",
            "clamped": "g sigmoid(1.702 g) · (u + 1), with g and ±u at most 7, as in gpt-oss",
        },
    ),
    choice(
        "gate_bias",
        "Biases in a gated feed-forward network, or in a router.",
        {"absent": "none", "present": "any of b_g, b_u, b_d, b_r"},
    ),
    choice(
        "block_layout",
        "What a block's feed-forward network reads.",
        {"serial": "the stream after attention", "parallel": "the block's input, as in GPT-J"},
    ),
    choice(
        "block_norms",
        "Where a block normalises each sub-layer.",
        {
            "before": "on its input",
            "sandwich": "on its input and its output, as in Gemma 2",
            "after": "on its output, as in OLMo 2",
        },
    ),
    choice(
        "embedding_scale",
        "A factor on a rotary decoder's embeddings that grows with its width.",
        {"none": "1", "root_d": "√d_model, as in Gemma"},
    ),
    Variant("embedding_multiplier", "A constant factor on a rotary decoder's embeddings.", 1.0),
    Variant("residual_multiplier", "A factor on what each sub-layer adds to the stream.", 1.0),
    Variant("logit_multiplier", "A factor on a rotary decoder's logits.", 1.0),
    Variant("logit_cap", "The bound c in c · tanh(logits / c), or 0 for none.", 0.0),
)

_EXPERTS = (
    choice(
        "expert_network",
        "What each expert is.",
        {"gated": "a gated feed-forward network", "plain": "the paper's, with two matrices"},
    ),
    choice(
        "active_experts",
        "How many experts each token is sent to.",
        {str(k): f"the best {k}" for k in (2, 1, 3, 4, 5, 6, 7, 8)},
    ),
    choice(
        "router_scores",
        "What turns a router's logits into scores.",
        {"softmax": "a softmax over the experts", "sigmoid": "a sigmoid, as in DeepSeek-V3"},
    ),
    choice(
        "expert_weights",
        "What the chosen experts' outputs are weighted by.",
        {"renormalised": "their scores over the sum of those", "raw": "their scores"},
    ),
    Variant("routed_multiplier", "A factor on the chosen experts' weights.", 1.0),
    choice(
        "choice_bias",
        "A bias on the scores that changes which experts are chosen, and no weight.",
        {"absent": "none", "present": "choice_bias, as in DeepSeek-V3"},
    ),
    Variant("expert_groups", "Into how many groups the experts are divided.", 1.0),
    Variant("kept_groups", "From how many of those groups a token's experts come.", 1.0),
    choice(
        "shared_expert",
        "An expert that every token passes through.",
        {"absent": "none", "present": "its output is added", "gated": "times sigmoid(x W_s)"},
    ),
    choice(
        "expert_capacity",
        "Whether an expert may turn tokens away.",
        {"unlimited": "never", "limited": "when it is full; this has to be declared"},
    ),
    choice(
        "expert_load",
        "What the balancing loss counts as an expert's load.",
        {
            "assignments": "its share of all assignments; an even spread gives 1",
            "tokens": "the share of tokens that chose it, which is k times as much",
            "first_choices": "the share of tokens that rank it first, as in GShard",
        },
    ),
)

_SAMPLING = (
    choice(
        "temperature_order",
        "When the temperature is applied.",
        {"first": "before the filters", "last": "after them"},
    ),
    choice(
        "filter_input",
        "Which distribution top-p measures when there is a top-k too.",
        {"in_turn": "the one that top-k leaves", "whole": "the one before top-k"},
    ),
)

_OPTIMISING = (
    choice(
        "weight_decay",
        "How weight decay enters Adam's update.",
        {
            "decoupled": "it shrinks the parameter before the step, as in AdamW",
            "after_step": "it shrinks the parameter after the step",
            "in_gradient": "it is added to the gradient, as an L2 penalty",
        },
    ),
    choice(
        "rate_decay",
        "How the rate falls after the warm-up.",
        {"cosine": "along half a cosine", "linear": "in a straight line"},
    ),
    Variant("initial_rate", "The rate at the start of the warm-up, as a share of the peak.", 0.0),
    Variant("final_rate", "The rate at the end of the decay, as a share of the peak.", 0.0),
)

MODERN_VARIANTS = (*_POSITIONS, *_ATTENTION, *_BLOCKS, *_EXPERTS, *_SAMPLING, *_OPTIMISING)
