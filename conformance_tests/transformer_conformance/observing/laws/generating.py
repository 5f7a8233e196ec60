"""A Transformers model decodes, through its own `generate`, as its full pass computes."""

import inspect
from typing import Any

import torch
from torch import Tensor

from transformer_conformance.observing.calls import Call
from transformer_conformance.observing.laws.outputs import Outputs, on_the_cpu
from transformer_conformance.observing.ledger import Ledger

_NEW_TOKENS, _PADS = 3, 2


def steps_equal_the_full_pass(outputs: Outputs, ids: Tensor, ledger: Ledger) -> None:
    """`ids` is a prompt, or the source of an encoder-decoder."""
    prompt = ids[:, :-_NEW_TOKENS] if ids.shape[1] > 2 * _NEW_TOKENS else ids
    tokens, steps = _generated(outputs, prompt)
    if gap := outputs.gap(steps, _full_pass(outputs, prompt, tokens)[:, -steps.shape[1] - 1 : -1]):
        message = f"`generate` gives other logits than `forward` on the same tokens, {gap}"
        ledger.breaks("MOD-2", message, None)
        return
    ledger.holds("MOD-2")


def chunks_equal_the_full_pass(outputs: Outputs, ids: Tensor, ledger: Ledger) -> None:
    prompt = ids[:, :8]
    whole, in_chunks = (_generated(outputs, prompt, prefill_chunk_size=n)[1] for n in (None, 3))
    if gap := outputs.gap(in_chunks[:, 0], whole[:, 0]):
        ledger.breaks("LLM-2", f"a prompt that is read in chunks gives other logits, {gap}", None)
    else:
        ledger.holds("LLM-2")


def a_padded_prompt_gives_the_same(outputs: Outputs, ids: Tensor, ledger: Ledger) -> None:
    prompt = ids[:, :8]
    mask = (torch.arange(prompt.shape[1], device=ids.device) >= _PADS).long()[None]
    alone, padded = _generated(outputs, prompt[:, _PADS:])[1], _generated(outputs, prompt, mask)[1]
    if gap := outputs.gap(padded[:, 0], alone[:, 0]):
        message = f"`generate` gives other logits for a prompt that is padded on the left, {gap}"
        ledger.differs("MOD-3", message, None, choice=("left_padding", "shifts"))
    else:
        ledger.holds("MOD-3")


def back_ends_agree(outputs: Outputs, call: Call, real: Tensor | None, ledger: Ledger) -> None:
    """At the `real` positions. What the padding gets is left open."""

    def result() -> Tensor:
        whole = outputs(call)
        part = None if real is None else outputs.at_positions(whole, real)
        return whole if part is None else part

    model: Any = outputs.subject.model
    usual, expected = model.config._attn_implementation, result()
    if usual == "eager":
        return
    model.set_attn_implementation("eager")
    try:
        gap = outputs.gap(result(), expected)
    finally:
        model.set_attn_implementation(usual)
    if gap:
        message = f"its eager attention differs from its {usual} attention, {gap}"
        ledger.breaks("GEN-5", message, None, "paths-disagree")
    else:
        ledger.holds("GEN-5")


def _generated(
    outputs: Outputs, prompt: Tensor, mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """The tokens, and the logits that each new one was chosen from."""
    model: Any = outputs.subject.model
    with outputs.subject.running(), torch.no_grad():
        result = model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt) if mask is None else mask,
            max_new_tokens=_NEW_TOKENS,
            min_new_tokens=_NEW_TOKENS,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            # A chosen PAD would be padding to the full pass, and a token to the steps.
            suppress_tokens=_padding_ids(model),
            forced_eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
    return result.sequences, on_the_cpu(torch.stack(result.logits, 1))


def _padding_ids(model: Any) -> list[int] | None:
    pad = getattr(model.config.get_text_config(), "pad_token_id", None)
    return [pad] if isinstance(pad, int) and pad >= 0 else None


def _full_pass(outputs: Outputs, prompt: Tensor, tokens: Tensor) -> Tensor:
    model: Any = outputs.subject.model
    given = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        given = {"input_ids": prompt, "decoder_input_ids": tokens}
        if "decoder_attention_mask" in inspect.signature(model.forward).parameters:
            given["decoder_attention_mask"] = torch.ones_like(tokens)  # The first token may be PAD.
    with outputs.subject.running(), torch.no_grad():
        mask = torch.ones_like(given["input_ids"])
        logits: Tensor = model(
            **given, attention_mask=mask, use_cache=False, return_dict=True
        ).logits
    return on_the_cpu(logits)
