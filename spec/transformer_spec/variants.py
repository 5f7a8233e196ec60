"""The legitimate departures from the paper, each with a name."""

from collections.abc import Mapping

from transformer_spec.errors import InputError
from transformer_spec.modern_variants import MODERN_VARIANTS
from transformer_spec.variant import Choice, Choices, Variant, choice
from transformer_spec.whole_model_variants import WHOLE_MODEL_VARIANTS

__all__ = ["VARIANTS", "Choice", "Choices", "Variant", "parse_choices"]

_ALL = (
    choice(
        "attention_bias",
        "Biases on the projections of attention, or of a recurrent decoder.",
        {"absent": "none, as in the paper's formulas", "present": "on any of them"},
    ),
    choice(
        "causal_alignment",
        "Where the causal triangle sits when there are fewer queries than keys.",
        {
            "last_key": "the last query sees every key, as cached decoding needs",
            "top_left": "the first query sees the first key alone",
        },
    ),
    choice(
        "causality",
        "What makes self-attention causal.",
        {"by_mask": "the caller's mask", "built_in": "the component itself, always"},
    ),
    choice(
        "output_projection",
        "Where W^O is.",
        {"own": "in the attention module", "elsewhere": "in its caller; a single head needs none"},
    ),
    choice(
        "wrapping",
        "What an attention or feed-forward module includes of the residual connection and norm.",
        {
            "absent": "neither; the layer adds both",
            "residual_and_norm": "both",
            "norm_only": "the norm, on its input",
            "residual_only": "the residual connection",
        },
    ),
    choice(
        "inner_dropout",
        "Dropout inside a sub-layer, such as on attention weights or hidden units.",
        {"absent": "only each sub-layer's output is dropped", "present": "more is dropped"},
    ),
    choice(
        "norm_placement",
        "Where a sub-layer's norm goes.",
        {
            "post": "LayerNorm(x + Sublayer(x))",
            "pre": "x + Sublayer(LayerNorm(x))",
            "pre_attention": "pre around attention, post around the feed-forward network",
            "pre_feed_forward": "post around attention, pre around the feed-forward network",
        },
    ),
    choice(
        "final_norm",
        "A further norm after a stack.",
        {"absent": "none", "present": "encoder_norm, decoder_norm or both"},
    ),
    choice(
        "embedding_norm",
        "A further norm before a stack.",
        {"absent": "none", "present": "encoder_input_norm, decoder_input_norm or both"},
    ),
    Variant("norm_eps", "The number added to the variance, inside the root.", 1e-6),
    choice("norm_bias", "The norm's bias.", {"present": "gain and bias", "absent": "gain alone"}),
    choice("norm_gain", "The norm's gain.", {"present": "learned", "absent": "fixed at 1"}),
    choice(
        "activation",
        "The feed-forward nonlinearity.",
        {
            "relu": "max(0, x)",
            "gelu": "x (1 + erf(x / √2)) / 2",
            "gelu_tanh": "x (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2",
            "silu": "x / (1 + exp(−x))",
            "quick_gelu": "x / (1 + exp(−1.702 x))",
            "squared_relu": "max(0, x)²",
        },
    ),
    choice(
        "feed_forward_bias",
        "The feed-forward biases.",
        {"present": "b_1 and b_2", "absent": "either or both left out"},
    ),
    choice(
        "embedding_gain",
        "Where the factor √d_model is applied.",
        {
            "lookup": "on the embeddings",
            "positions": "in the position module, before its table is added",
            "caller": "by the code that calls the embedding module",
            "logits": "nowhere at the input; the logits are divided by it",
            "absent": "nowhere; in a recurrent model, or beside learned positions",
        },
    ),
    choice(
        "embedding_tying",
        "Whether one matrix embeds both languages and projects to logits.",
        {"tied": "one matrix", "untied": "source_embedding.table or output.table is separate"},
    ),
    choice("output_bias", "A bias on the logits.", {"absent": "none", "present": "output.bias"}),
    choice(
        "output_form",
        "What a model returns.",
        {"logits": "the logits", "log_probabilities": "their log-softmax"},
    ),
    choice(
        "positions",
        "The table of positions.",
        {
            "interleaved": "sin and cos alternate; frequency i is 10000^(−2i / d_model)",
            "concatenated": "all sines, then all cosines, at the paper's frequencies",
            "concatenated_t2t": "the same layout; frequency i is 10000^(−i / (d_model/2 − 1))",
            "learned": "a parameter, as in row E of Table 3",
        },
    ),
    choice(
        "position_offset",
        "The position of the first token in a sinusoidal table.",
        {"0": "counted from 0", "1": "counted from 1", "2": "counted from 2"},
    ),
    choice(
        "stacks",
        "Which stacks the model has.",
        {
            "both": "an encoder and a decoder",
            "encoder_only": "ids to the encoder's states",
            "decoder_only": "ids to logits, through causal layers without cross-attention",
        },
    ),
    choice(
        "smoothing_spread",
        "The ids that share the smoothing mass.",
        {"V": "all", "V-1": "all but the right one", "V-2": "all but the right one and PAD"},
    ),
    choice(
        "loss_form",
        "The loss at one token.",
        {"cross_entropy": "−Σ q log p", "kl": "Σ q (log q − log p)"},
    ),
    choice(
        "loss_reduction",
        "How the real tokens' losses combine.",
        {"mean": "their mean", "sum": "their sum"},
    ),
    Variant("rate_factor", "A constant factor on equation 3.", 1.0),
    choice(
        "adam_eps",
        "What Adam's ε is added to.",
        {"corrected": "the root of the bias-corrected v", "uncorrected": "the root of v itself"},
    ),
    choice(
        "length_penalty",
        "What divides a hypothesis's log-probability.",
        {"gnmt": "((5 + L) / 6)^α", "power": "L^α"},
    ),
    choice(
        "beam_step",
        "Which candidates finish, and which live on.",
        {
            "pool": "any END among the top 2k finishes; the best k others live",
            "top_k_ends": "only an END among the top k finishes; the best k others live",
            "shrinking": "the top k are kept, and each END takes a place for good",
            "top_k": "the top k are kept, and each END takes a place for one step",
        },
    ),
    choice(
        "fixed_alpha",
        "The exponent of the length penalty, in a search that cannot be given one.",
        {"none": "it takes α", "0": "no penalty", **{a: f"α = {a}" for a in ("1", "0.6", "0.7")}},
    ),
    choice("cell", "The recurrent cell.", {"lstm": "four gates and a cell", "gru": "three gates"}),
    choice(
        "cell_bias",
        "A recurrent cell's biases.",
        {"single": "b_x", "both": "b_x and b_h, as in cuDNN and PyTorch", "absent": "none"},
    ),
    choice(
        "gru_reset",
        "What a GRU's reset gate multiplies.",
        {"state": "h, as published", "product": "h W_h + b_h, as in cuDNN and PyTorch"},
    ),
    choice(
        "gru_update",
        "What a GRU's update gate does when it is open.",
        {"keeps": "it keeps the old state", "replaces": "it takes the new one, as Bahdanau writes"},
    ),
    choice(
        "directions",
        "How a bidirectional encoder combines its two outputs.",
        {"joined": "side by side", "summed": "their sum"},
    ),
    choice(
        "score_scale",
        "A factor on Luong's dot and general scores.",
        {"none": "1", "root_d": "1 / √d, as in the Transformer"},
    ),
    choice(
        "window_centre",
        "Where local-p's window is centred. The Gaussian is centred on p itself.",
        {
            "exact": "on p",
            "floor": "on p rounded down, as in Luong's code",
            "nearest": "on p rounded",
        },
    ),
    choice(
        "centre_range",
        "What multiplies the sigmoid that predicts local-p's centre.",
        {"S": "the sentence's length", "S-1": "its last position, as in Luong's code"},
    ),
    choice(
        "attentional_state",
        "Where tanh(W_c [c; h]) is computed.",
        {"outside": "by the decoder", "inside": "by the attention module, which returns it"},
    ),
    *MODERN_VARIANTS,
    *WHOLE_MODEL_VARIANTS,
    choice(
        "matmul_precision",
        "The precision of float32 matrix products. TF32 is recognised on CUDA, or when expected.",
        {"full": "float32", "tf32": "operands cut to 10 bits of mantissa"},
    ),
)

VARIANTS = {variant.name: variant for variant in _ALL}


def parse_choices(choices: Mapping[str, object]) -> dict[str, Choice]:
    for name in choices:
        if name not in VARIANTS:
            raise InputError(f"no variant {name!r}; the variants are {', '.join(VARIANTS)}")
    return {name: VARIANTS[name].parse(value) for name, value in choices.items()}
