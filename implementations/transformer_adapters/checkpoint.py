"""`hf:NAME`: a Hugging Face text model, as it was saved."""

import os
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from transformer_spec import Adapter, InputError
from transformer_spec.adapter import WholeModel

_LENGTH = 12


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
    adapter = Adapter("torch")
    adapter.models["checkpoint"] = WholeModel(model, _example(model, kind), is_published=True)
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


def _example(model: Any, kind: str) -> dict[str, torch.Tensor]:
    """Ids from the middle of the vocabulary, since special ones lie at its ends."""
    words = model.get_input_embeddings().num_embeddings
    ids = torch.linspace(0.25 * words, 0.75 * words, _LENGTH).long()[None]
    return {"input_ids": ids} | ({"decoder_input_ids": ids[:, 2:]} if kind == "both" else {})
