"""A run as a CTranslate2 model."""

from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import torch
from ctranslate2.specs import TransformerSpec
from torch import Tensor

from transformer_spec import END, START, InputError
from transformer_spec.new_folder import new_folder
from transformer_torch.architectures import Model
from transformer_torch.model import Transformer
from transformer_torch.vocabulary import Vocabulary

TOLERANCE = 1e-3
"""Of a token's log-probability. Float32 rounding moves one by about a hundredth of this."""


def export(model: Model, vocabulary: Vocabulary, out: Path) -> float:
    """Returns the largest difference from our own model. `out` appears only if that is small."""
    config = model.config
    if not isinstance(model, Transformer):
        raise InputError(f"CTranslate2 runs only Transformers, and this is {config.architecture}")
    if not config.d_k == config.d_v == config.d_model / config.heads:
        raise InputError("CTranslate2 needs d_k = d_v = d_model / heads, and this model differs")
    with new_folder(out) as folder:
        _specification(model, vocabulary).save(str(folder))
        (folder / "tokenizer.model").write_bytes(vocabulary.serialised)
        difference = _difference(model, vocabulary, folder)
        if not difference <= TOLERANCE:
            raise InputError(
                f"CTranslate2 {ctranslate2.__version__} gives log-probabilities that differ from "
                f"ours by {difference:.2g}, so nothing was written"
            )
    return difference


def _specification(model: Transformer, vocabulary: Vocabulary) -> Any:
    spec = TransformerSpec.from_config(model.config.layers, model.config.heads, pre_norm=False)
    table = _array(model.embedding.table)
    spec.encoder.embeddings[0].weight = spec.decoder.embeddings.weight = table
    spec.decoder.projection.weight = table
    for stack, layers in ((spec.encoder, model.encoder), (spec.decoder, model.decoder)):
        stack.position_encodings.encodings = _array(model.positions.table)
        for theirs, ours in zip(stack.layer, layers, strict=True):
            _copy_layer(theirs, ours)
    pieces = vocabulary.pieces(range(len(vocabulary)))
    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.config.add_source_eos, spec.config.layer_norm_epsilon = True, 1e-6
    spec.validate()
    spec.optimize()
    return spec


def _copy_layer(theirs: Any, ours: Any) -> None:
    own, forward = ours.self_attention, ours.feed_forward
    parts = [
        (theirs.self_attention, ours.self_attention_norm, [(own.w_q, own.w_k, own.w_v), (own.w_o,)])
    ]
    if cross := getattr(ours, "cross_attention", None):
        fused = [(cross.w_q,), (cross.w_k, cross.w_v), (cross.w_o,)]
        parts.append((theirs.attention, ours.cross_attention_norm, fused))
    for attention, norm, matrices in parts:
        _copy_norm(attention.layer_norm, norm)
        for linear, together in zip(attention.linear, matrices, strict=True):
            linear.weight = _array(torch.cat(together, 1).T)
    _copy_norm(theirs.ffn.layer_norm, ours.feed_forward_norm)
    first, second = theirs.ffn.linear_0, theirs.ffn.linear_1
    first.weight, first.bias = _array(forward.w_1.T), _array(forward.b_1)
    second.weight, second.bias = _array(forward.w_2.T), _array(forward.b_2)


def _copy_norm(theirs: Any, ours: Any) -> None:
    theirs.gamma, theirs.beta = _array(ours.gain), _array(ours.bias)


def _array(tensor: Tensor) -> Any:
    return tensor.detach().contiguous().numpy()


@torch.no_grad()
def _difference(model: Transformer, vocabulary: Vocabulary, folder: Path) -> float:
    """Both models score the same random pairs of several lengths, token by token."""
    rng, longest = np.random.default_rng(0), min(40, model.config.max_length - 1)
    sources, targets = (
        [
            rng.integers(END + 1, len(vocabulary), n).tolist()
            for n in rng.integers(1, longest + 1, 16)
        ]
        for _ in range(2)
    )
    translator = ctranslate2.Translator(str(folder), compute_type="float32")
    scored = translator.score_batch(*(list(map(vocabulary.pieces, s)) for s in (sources, targets)))
    differences = []
    for source, target, theirs in zip(sources, targets, scored, strict=True):
        logits = model(torch.tensor([[*source, END]]), torch.tensor([[START, *target]]))[0]
        ours = logits.log_softmax(-1)[range(len(logits)), [*target, END]]
        differences.append((ours - torch.tensor(theirs.log_probs)).abs().max())
    return float(torch.stack(differences).max())
