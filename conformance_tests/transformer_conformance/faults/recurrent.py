"""Mistakes in the cells, the attention and the decoders of the recurrent models."""

from functools import partial
from typing import Any

import numpy as np

from transformer_conformance.faults.attention import softmax_over
from transformer_conformance.faults.fault import Fault, each
from transformer_reference.substitution import Function, Reference
from transformer_reference.weights import scope


def _unchanged(x: Any) -> Any:
    return x


def _cell(candidate: str, output: str, ref: Reference, paper: Function, w: Any, *args: Any) -> Any:
    squash: dict[str, Function] = {"tanh": np.tanh, "sigmoid": ref.sigmoid, "none": _unchanged}
    x, (hidden, old) = args
    i, f, g, o = ref.blocks(ref.from_input(w, x) + ref.from_hidden(w, hidden), 4)
    cell = ref.sigmoid(f) * old + ref.sigmoid(i) * squash[candidate](g)
    return ref.sigmoid(o) * (np.tanh(old) if output == "old" else squash[output](cell)), cell


def _left_reversed(ref: Reference, paper: Function, weights: Any, x: Any, real: Any) -> Any:
    lengths, places = real.sum(-1)[..., None], np.arange(x.shape[-2])
    return (places[:, None] + places == lengths - 1).astype(float) @ paper(weights, x, real)


def _scored_through(name: str, ref: Reference, paper: Function, weights: Any, *args: Any) -> Any:
    hidden = ref.pairs(weights, *args)
    return ref.project(weights, "v", getattr(ref, name, _unchanged)(hidden))[..., 0]


def _tanh_last(ref: Reference, paper: Function, *args: Any) -> Any:
    return np.tanh(_scored_through("", ref, paper, *args))


def _width(sigma: Function, ref: Reference, paper: Function, *args: Any) -> Any:
    return paper(*args[:2], sigma(args[2]))


def _renormalised(ref: Reference, paper: Function, *args: Any) -> Any:
    weights = paper(*args)
    return weights / ref.row_sum(weights)


def _bahdanau_attends_last(ref: Reference, paper: Function, weights: Any, *args: Any) -> Any:
    """The cell runs once to get a query, and again on the context that this brings."""
    y, previous, memory, real = args
    query = ref.top(paper(weights, *args)[1])
    context = ref.additive_attention(scope(weights, "attention"), query, memory, real)
    current = ref.advance(weights, ref.side_by_side(y, context), previous)
    joined = ref.side_by_side(ref.top(current), y, context)
    return ref.maxout(ref.project(weights, "o", joined)), current


def _queried_by(
    pick: Function, attention: str, ref: Reference, paper: Function, weights: Any, *args: Any
) -> Any:
    """`pick` takes the query from the states before the step."""

    def attend(ref: Reference, paper: Function, weights: Any, query: Any, *rest: Any) -> Any:
        return paper(weights, pick(args[1]), *rest)

    others = [r for r in ref.replacements if getattr(r[1], "func", None) is not _queried_by]
    step = "luong_step" if attention == "luong_attention" else "bahdanau_step"
    return getattr(Reference([*others, (attention, attend)]), step)(weights, *args)


FAULTS = (
    Fault(
        "cell-activation",
        "lstm_cell",
        "a tanh of the LSTM is missing, or is a sigmoid",
        "use c' = σ(f) c + σ(i) tanh(g), and h' = σ(o) tanh(c')",
        each(
            "lstm_cell",
            *(partial(_cell, wrong, "tanh") for wrong in ("none", "sigmoid")),
            *(partial(_cell, "tanh", wrong) for wrong in ("none", "sigmoid")),
        ),
    ),
    Fault(
        "cell-stale",
        "lstm_cell",
        "the hidden state is read from the old cell, and not from the updated one",
        "update the cell first",
        each("lstm_cell", partial(_cell, "tanh", "old")),
    ),
    Fault(
        "backward-reads-padding",
        "bidirectional_encoder",
        "the backward direction starts in the padding, and carries it into every real position",
        "pack the batch, or reverse each sentence within its own length",
        each(
            "bidirectional_encoder", lambda ref, paper, w, x, real, n: paper(w, x, real | True, n)
        ),
    ),
    Fault(
        "backward-misordered",
        "bidirectional_encoder",
        "the second direction's input or output is not reversed (Bahdanau §3.2)",
        "reverse each sentence, read it, and reverse the states again",
        each(
            "read_backward",
            lambda ref, paper, w, x, real: ref.read(w, x, real, range(x.shape[-2])),
            _left_reversed,
        ),
    ),
    Fault(
        "padding-attended",
        "additive_attention",
        "the source's padding takes a share of the attention",
        "pass a mask, and set its scores to -inf before the softmax",
    ),
    Fault(
        "score-tanh-missing",
        "additive_attention",
        "no tanh stands between the sum and v, so the query moves all scores alike "
        "(Bahdanau A.1.2)",
        "score with v · tanh(W q + U m)",
        each("additive_scores", partial(_scored_through, ""), _tanh_last),
    ),
    Fault(
        "score-activation",
        "additive_attention",
        "the additive score has a ReLU or a sigmoid where the paper has tanh (Bahdanau A.1.2)",
        "score with v · tanh(W q + U m)",
        each("additive_scores", *(partial(_scored_through, name) for name in ("relu", "sigmoid"))),
    ),
    Fault(
        "state-tanh-missing",
        "luong_attention",
        "the attentional state has no tanh (Luong §3)",
        "use tanh(W_c [c; h])",
        each(
            "attentional_state",
            lambda ref, paper, w, *parts: ref.project(w, "c", ref.side_by_side(*parts)),
        ),
    ),
    Fault(
        "gaussian-width",
        "luong_attention",
        "local-p's Gaussian has another width than σ = D/2, in exp(−(s − p)² / (2σ²)) (Luong §3.2)",
        "divide the squared distance by D²/2",
        each(
            "gaussian",
            *(
                partial(_width, sigma)
                for sigma in (
                    lambda s: 2 * s,
                    lambda s: s / 2,
                    lambda s: s + 0.5,
                    lambda s: s**0.5,
                    lambda s: s / 2**0.5,
                    lambda s: s * 2**0.5,
                    lambda s: s + 0.25,
                )
            ),
        ),
    ),
    Fault(
        "gaussian-missing",
        "luong_attention",
        "local-p's weights are not multiplied by the Gaussian, so the centre never learns "
        "(Luong §3.2)",
        "multiply them by exp(−(s − p)² / (2σ²))",
        each("gaussian", lambda ref, paper, *args: 1 + 0 * paper(*args)),
    ),
    Fault(
        "local-p-renormalised",
        "luong_attention",
        "local-p's weights are normalised again after the Gaussian; the paper's are not "
        "(Luong §3.2)",
        "take the softmax first, and leave the product as it is",
        each("local_p_weights", _renormalised),
    ),
    Fault(
        "window-wrong",
        "luong_attention",
        "the softmax runs over other positions than p − D to p + D (Luong §3.2)",
        "keep both ends of the window, and nothing beyond them",
        each(
            "in_window",
            lambda ref, paper, centre, keys, radius: paper(centre, keys, radius + keys),
            lambda ref, paper, centre, keys, radius: paper(centre, keys, radius - 1e-9),
            lambda ref, paper, centre, keys, radius: paper(centre - 0.25, keys, radius - 0.25),
        ),
    ),
    Fault(
        "length-includes-padding",
        "luong_attention",
        "the window is placed by the padded length of the batch, and not the sentence's own "
        "(Luong §3.2)",
        "take S from the mask",
        [
            (
                ("source_length", lambda ref, paper, real: paper(real | True)),
                ("softmax", partial(softmax_over, -1)),  # The window may now hold only padding.
            )
        ],
    ),
    Fault(
        "query-not-previous",
        "bahdanau",
        "the attention is queried by another state than the previous hidden one (Bahdanau §3.1)",
        "attend with the top layer's hidden state before the cell has moved",
        each(
            "bahdanau_step",
            _bahdanau_attends_last,
            partial(_queried_by, lambda layers: layers[-1][1], "additive_attention"),
            partial(_queried_by, lambda layers: layers[0][0], "additive_attention"),
        ),
    ),
    Fault(
        "query-not-current",
        "luong",
        "the attention is queried by the previous state; Luong uses the current one (Luong §3.1)",
        "run the cell first, and attend with its output",
        each("luong_step", partial(_queried_by, lambda layers: layers[-1][0], "luong_attention")),
    ),
    Fault(
        "feeding-lost",
        "luong",
        "the cell has room for the last attentional state, and gets zeros (Luong §3.3)",
        "carry each step's attentional state into the next",
        each("feed", lambda ref, paper, y, attentional: paper(y, 0 * attentional)),
    ),
)
