"""The variants that only a whole, observed model shows."""

from transformer_spec.variant import Variant, choice

WHOLE_MODEL_VARIANTS = (
    choice(
        "layers",
        "How the layers of a stack relate.",
        {
            "alike": "each has the same form, and parameters of its own",
            "mixed": "one of them has another form",
            "shared": "they share parameters, as in ALBERT",
        },
    ),
    choice(
        "score_bias",
        "What attention adds to its scores.",
        {
            "none": "nothing",
            "alibi": "a slope times the distance",
            "relative": "a learned number for each distance, or for each bucket of distances",
            "learned": "another function of its parameters",
            "other": "something else",
        },
    ),
    Variant("score_cap", "The bound c in c · tanh(scores / c), or 0 for none.", 0.0),
    Variant("qkv_limit", "A bound on queries, keys and values, or 0 for none.", 0.0),
    Variant("attention_window", "How many keys a causal query sees, or 0 for all.", 0.0),
    choice(
        "attention_mask",
        "Which keys a query sees.",
        {
            "named": "all, the earlier ones, a window, blocks, or what the caller's mask says",
            "other": "others; or later tokens, in a decoder",
        },
    ),
    choice(
        "position_table",
        "A fixed table of positions.",
        {
            "named": "one of `positions`, or none beside a rotation or a bias",
            "other": "another one",
            "absent": "none, and nothing else gives the positions",
        },
    ),
    choice(
        "rotary_table",
        "The rotary frequencies.",
        {"named": "those of `rotary_base` and `rotary_scaling`", "other": "others"},
    ),
    choice(
        "other_activation",
        "An activation that the spec does not name.",
        {"absent": "none", "present": "it is accepted as it is"},
    ),
    choice(
        "other_norm",
        "A norm that the spec does not name, such as one that scales to length 1.",
        {"absent": "none", "present": "it is accepted as it is"},
    ),
    choice(
        "padding_reach",
        "Whether what the padding holds can reach a real position.",
        {"none": "it cannot", "outside_attention": "through a convolution or the like"},
    ),
    choice(
        "sublayer_norms",
        "Whether each sub-layer has a norm.",
        {"present": "on its input, its output or its sum", "absent": "some have none"},
    ),
    Variant("weight_multiplier", "A constant factor on a matrix, or on what it reads.", 1.0),
    choice(
        "routing",
        "How experts are chosen and weighted.",
        {"named": "as MOE-1 says", "other": "in another way, or from another input"},
    ),
    choice(
        "left_padding",
        "What padding on the left does to decoding.",
        {"ignored": "nothing", "shifts": "it changes the logits, as where it shifts positions"},
    ),
    choice(
        "unused_parts",
        "Parameters that the example's result does not depend on.",
        {"absent": "none", "present": "they are accepted, and not judged"},
    ),
    choice(
        "other_parts",
        "Parts of no kind that the spec has, such as a state-space layer.",
        {"absent": "none", "present": "they are accepted, and held to the laws alone"},
    ),
)
