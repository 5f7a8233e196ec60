"""`hf:NAME`: a Hugging Face text model, as it was saved."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from transformer_spec import Adapter, Block, InputError

_SUITE_IDS = 64


def in_chunks(model: Any, name: str, tokens: Tensor, size: int, others: Mapping[str, Any]) -> Any:
    """The logits, with `size` tokens at a time through the cache, or with 0 all at once."""
    if not size:
        return model(**{name: tokens}, **others, use_cache=False).logits
    # The library renamed this argument.
    key = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache, logits = None, []
    for end in range(size, tokens.shape[1] + size, size):
        given = {name: tokens[:, end - size : end], key: cache, **others}
        if name == "input_ids" and "attention_mask" in others:
            given["attention_mask"] = others["attention_mask"][:, :end]
        output = model(**given, use_cache=True)
        cache = output[key]
        logits.append(output.logits)
    return torch.cat(logits, 1)


def load(name: str) -> Adapter:
    """Code that a repository brings is never run."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Else it asks the hub to convert old weights, which opens a pull request in that repository.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = _kind(config)
        model, loaded = _LOADERS[kind].from_pretrained(
            name,
            trust_remote_code=False,
            attn_implementation=None,  # A configuration could name a kernel on the hub.
            dtype=torch.float32,
            return_dict=True,
            output_loading_info=True,
        )
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(f"{name} brings code of its own, which is never run") from error
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(f"cannot load {name}: {cause}") from error
    if missing := sorted(key for key in loaded["missing_keys"] if "pooler" not in key):
        raise InputError(f"{name} lacks {missing[0]}, which a {type(model).__name__} needs")
    if model.main_input_name != "input_ids":
        raise InputError(f"{name} is no text model: it takes {model.main_input_name}")
    adapter, block = Adapter("torch", dtypes=["float32"]), Block(None, _calling(model, kind))
    adapter.components["checkpoint"] = lambda: block
    return adapter


_LOADERS: dict[str, Any] = {
    "both": transformers.AutoModelForSeq2SeqLM,
    "decoder": transformers.AutoModelForCausalLM,
    "encoder": transformers.AutoModel,
}


def _kind(config: Any) -> str:
    if config.is_encoder_decoder:
        return "both"
    causal = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return (
        "decoder" if causal and (getattr(config, "is_decoder", False) or not masked) else "encoder"
    )


def _calling(model: Any, kind: str) -> Callable[..., Tensor]:
    model.eval().requires_grad_(False)
    backends = list(dict.fromkeys([model.config._attn_implementation, "eager"]))
    stride = max(1, model.get_input_embeddings().num_embeddings // (2 * _SUITE_IDS))

    def call(*arrays: Tensor, key_mask: Tensor | None = None, **flags: bool) -> Any:
        model.to(arrays[0].device).set_attn_implementation(backends[flags.get("other_backend", 0)])
        ids = [array * stride for array in arrays]
        given = {} if key_mask is None else {"attention_mask": key_mask.long()}
        if kind == "encoder":
            return model(ids[0], **given).last_hidden_state
        given |= {"input_ids": ids[0]} if kind == "both" else {}
        size = 1 if flags.get("cached") else 3 if flags.get("chunked") else 0
        name = "decoder_input_ids" if kind == "both" else "input_ids"
        logits = in_chunks(model, name, ids[-1], size, given)
        return logits - logits.mean(-1, keepdim=True)  # A common offset would loosen the tolerance.

    keywords = ["key_mask", *["cached", "chunked"] * (kind != "encoder")]
    keywords += ["causal"] * (kind == "decoder") + ["other_backend"] * (len(backends) > 1)
    parameter, arrays = inspect.Parameter, ["source", "decoder_input"][: 1 + (kind == "both")]
    call.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter(name, parameter.POSITIONAL_ONLY) for name in arrays]
        + [parameter(name, parameter.KEYWORD_ONLY, default=None) for name in keywords]
    )
    return call
