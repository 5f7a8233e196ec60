"""The math of each named variant, as replacements for functions of the reference.

A stand-in receives `ref`, the whole reference with every replacement in force, and `paper`, the
function that it replaces.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from transformer_reference.decoding import Beam, Predict
from transformer_reference.layers import Map
from transformer_reference.modern_variants import modern_replacements
from transformer_reference.substitution import Function, Reference, Replacement
from transformer_reference.training import BETA_1, BETA_2, EPSILON
from transformer_reference.weights import Array, Ids, Weights, scope
from transformer_spec import PAD
from transformer_spec.variants import VARIANTS, Choice, Choices


def reference_for(choices: Choices, beneath: Sequence[Replacement] = ()) -> Reference:
    """The reference under `choices`, which are applied on top of the replacements `beneath`."""
    departures = {n: choices[n] for n in sorted(choices) if choices[n] != VARIANTS[n].default}
    own = (r for item in departures.items() for r in _replacements(*item))
    return Reference([*beneath, *own, *modern_replacements(departures)])


def _replacements(name: str, value: Choice) -> list[Replacement]:
    match name, value:
        case "gate_bias", _:
            return [("project", _any_bias)]
        case "attention_bias", _:
            return [("project", _any_bias), ("general_scores", _query_bias)]
        case "feed_forward_bias", _:
            return [("affine", _any_bias)]
        case "causal_alignment", _:
            return [(name, _top_left) for name in ("causal_mask", "distances")]
        case "norm_placement", "pre":
            return [("residual", _pre_norm)]
        case "norm_placement", "pre_attention":
            return [_pre_norm_in(f"{kind}_attention_sublayer") for kind in ("self", "cross")]
        case "norm_placement", "pre_feed_forward":
            return [_pre_norm_in("feed_forward_sublayer")]
        case "final_norm", _:
            return [("stack", _final_norm)]
        case "embedding_norm", _:
            return [("stack", _input_norm)]
        case "output_projection", _:
            return [("project", lambda ref, paper, w, r, x: paper(w, r, x) if f"w_{r}" in w else x)]
        case "norm_gain", _:
            norms = ("layer_norm", "rms_norm")
            return [(n, lambda ref, paper, w, x: paper({"gain": 1.0, **w}, x)) for n in norms]
        case "norm_eps", eps:
            return [("deviation", lambda ref, paper, centred: paper(centred, eps))]
        case "norm_bias", _:
            return [("layer_norm", lambda ref, paper, w, x: paper({"bias": 0.0, **w}, x))]
        case "activation", str(function):
            return [("relu", lambda ref, paper, x: getattr(ref, function)(x))]
        case "embedding_gain", "positions":
            return [("embed", _plain_lookup), ("positional_encoding", _gain_then_positions)]
        case "embedding_gain", "logits":
            return [("embed", _plain_lookup), ("to_logits", _shrunk_logits)]
        case "embedding_gain", "absent" | "caller":
            return [("embed", _plain_lookup)]
        case "embedding_tying", _:
            source = partial(_own_table, "embedding", "source_embedding")
            output = partial(_own_table, "embedding", "output")
            return [("encode", source), ("annotate", source), ("predict", output)]
        case "output_bias", _:
            return [("predict", lambda ref, paper, w, x: paper(w, x) + w["output.bias"])]
        case "output_form", _:
            return [("predict", lambda ref, paper, w, x: ref.log_softmax(paper(w, x)))]
        case "positions", "learned":
            return [("encode", partial(_own_table, "positions", "source_positions"))]
        case "positions", layout:
            return [("sinusoids", partial(_concatenated, layout == "concatenated_t2t"))]
        case "position_offset", first:
            return [("angles", lambda ref, paper, at, powers: paper(at + int(first), powers))]
        case "smoothing_spread", spread:
            return [("smoothed_targets", partial(_spread_over_wrong_ids, spread == "V-2"))]
        case "loss_form", _:
            return [("cross_entropy", _kl_divergence)]
        case "loss_reduction", _:
            return [("token_mean", lambda ref, paper, x, ids: paper(x, ids) * np.sum(ids != PAD))]
        case "rate_factor", factor:
            return [("learning_rate", lambda ref, paper, *args: factor * paper(*args))]
        case "adam_eps", _:
            return [("adam_direction", _uncorrected_eps), ("adamw_step", _uncorrected_eps_in_adamw)]
        case "length_penalty", _:
            return [("length_penalty", lambda ref, paper, length, alpha: length**alpha)]
        case "beam_step", rule:
            step = _top_k_ends if rule == "top_k_ends" else partial(_top_k, rule == "shrinking")
            return [("beam_step", step)]
        case "cell", _:
            return [("lstm_cell", lambda ref, paper, *args: ref.gru_cell(*args))]
        case "cell_bias", _:
            return [
                ("from_input", lambda ref, paper, w, x: _any_bias(ref, paper, w, "x", x)),
                ("from_hidden", lambda ref, paper, w, h: _any_bias(ref, paper, w, "h", h)),
            ]
        case "gru_reset", _:
            return [("after_reset", lambda ref, paper, w, h, r: r * paper(w, h, np.ones(h.shape)))]
        case "gru_update", _:
            return [("gru_mix", lambda ref, paper, gate, old, new: paper(gate, new, old))]
        case "score_scale", _:
            return [("dot_scores", lambda ref, paper, q, m: paper(q, m) / math.sqrt(q.shape[-1]))]
        case "window_centre", rule:
            shift = 0.5 * (rule == "nearest")
            return [("in_window", lambda ref, paper, p, *rest: paper(np.floor(p + shift), *rest))]
        case "centre_range", _:
            return [("predicted_centre", lambda ref, paper, w, q, length: paper(w, q, length - 1))]
    return []  # The rest are in `modern_variants`, or change no formula.


def _any_bias(ref: Reference, paper: Function, weights: Weights, role: str, x: Array) -> Any:
    product = x @ weights[f"w_{role}"]
    return product + weights[f"b_{role}"] if f"b_{role}" in weights else product


def _top_left(ref: Reference, paper: Function, queries: int, keys: int) -> Any:
    return paper(keys, keys)[:queries]


def _query_bias(
    ref: Reference, paper: Function, weights: Weights, query: Array, memory: Array
) -> Any:
    scores = paper(weights, query, memory)
    return scores + (memory @ weights["b_q"][:, None]).mT if "b_q" in weights else scores


def _pre_norm(
    ref: Reference, paper: Function, norm: Weights, x: Array, sublayer: Map, drop: Map
) -> Any:
    return x + drop(sublayer(ref.layer_norm(norm, x)))


def _pre_norm_in(sublayer: str) -> Replacement:
    """This sub-layer alone is computed by a reference whose residual connections are pre-norm."""

    def stand_in(ref: Reference, paper: Function, *args: Any) -> Any:
        pre_norm = [("residual", _pre_norm) if r[1] is stand_in else r for r in ref.replacements]
        return getattr(Reference(pre_norm), sublayer)(*args)

    return sublayer, stand_in


def _final_norm(ref: Reference, paper: Function, weights: Weights, name: str, *args: Any) -> Any:
    x, norm = paper(weights, name, *args), scope(weights, f"{name}_norm")
    return ref.layer_norm({"bias": 0.0, **norm}, x) if norm else x


def _input_norm(
    ref: Reference, paper: Function, weights: Weights, name: str, layer: Any, x: Array, layers: int
) -> Any:
    norm = scope(weights, f"{name}_input_norm")
    x = ref.layer_norm({"bias": 0.0, **norm}, x) if norm else x
    return paper(weights, name, layer, x, layers)


def _plain_lookup(ref: Reference, paper: Function, weights: Weights, tokens: Ids) -> Any:
    return weights["table"][tokens]


def _gain_then_positions(ref: Reference, paper: Function, weights: Weights, x: Array) -> Any:
    return paper(weights, x * math.sqrt(x.shape[-1]))


def _shrunk_logits(ref: Reference, paper: Function, weights: Weights, x: Array) -> Any:
    return paper(weights, x) / math.sqrt(x.shape[-1])


def _own_table(
    shared: str, own: str, ref: Reference, paper: Function, weights: Weights, *args: Any
) -> Any:
    if f"{own}.table" in weights:
        weights = {**weights, f"{shared}.table": weights[f"{own}.table"]}
    return paper(weights, *args)


def _concatenated(t2t: bool, ref: Reference, paper: Function, positions: Ids, width: int) -> Any:
    steps = max(1, width // 2 - 1) if t2t else width / 2
    return ref.concatenated_sinusoids(positions, width, steps)


def _spread_over_wrong_ids(
    skip_pad: bool, ref: Reference, paper: Function, target: Ids, vocabulary: int, mass: float
) -> Any:
    ids = np.arange(vocabulary)
    wrong = np.where((ids == PAD) & skip_pad, 0.0, mass / (vocabulary - 1 - skip_pad))
    return np.where(target[..., None] == ids, 1 - mass, wrong)


def _kl_divergence(ref: Reference, paper: Function, q: Array, log_p: Array) -> Any:
    return paper(q, log_p) - paper(q, np.log(np.where(q > 0, q, 1.0)))


def _uncorrected_eps(ref: Reference, paper: Function, m: Array, v: Array, step: int) -> Any:
    return m / (np.sqrt(v) + EPSILON) * (math.sqrt(1 - BETA_2**step) / (1 - BETA_1**step))


def _uncorrected_eps_in_adamw(ref: Reference, paper: Function, *args: Any) -> Any:
    *first, step, rate, betas, eps, weight_decay = args
    return paper(*first, step, rate, betas, eps / math.sqrt(1 - betas[1] ** step), weight_decay)


def _top_k_ends(
    ref: Reference, paper: Function, predict: Predict, live: Beam, finished: Beam, beam: int
) -> tuple[Beam, Beam]:
    ended = [h for h in ref.best_extensions(predict, live, beam) if h.ended]
    return paper(predict, live, finished, beam)[0], finished + ended


def _top_k(shrinks: bool, ref: Reference, paper: Function, *args: Any) -> tuple[Beam, Beam]:
    predict, live, finished, beam = args
    kept = ref.best_extensions(predict, live, beam - len(finished) if shrinks else beam)
    return [h for h in kept if not h.ended], finished + [h for h in kept if h.ended]
