"""One of our own trained runs."""

from pathlib import Path

import torch
from torch import Tensor

from transformer_adapters.stepping import cached_logits
from transformer_spec import END, PAD, Adapter, Block
from transformer_spec.adapter import WholeModel
from transformer_torch.run_folder import RunFolder


def load(path: str) -> Adapter:
    model, _ = RunFolder(Path(path)).load()
    weights = {name: x.double().numpy() for name, x in model.state_dict().items()}

    def call(
        source: Tensor, decoder_input: Tensor, key_mask: Tensor | None = None, cached: bool = False
    ) -> Tensor:
        model.to(source.device)
        source = source if key_mask is None else torch.where(key_mask, source, PAD)
        if cached:
            return cached_logits(model, source, decoder_input)
        return model.forward(source, decoder_input)

    adapter = Adapter("torch", dtypes=["float32"])
    block = Block(None, call, trained=(model.config, weights))
    adapter.components["checkpoint"] = lambda: block
    ids = torch.arange(END + 1, END + 13)[None] % model.config.vocab_size
    if model.config.architecture == "transformer":
        adapter.models["transformer"] = WholeModel(model, (ids, ids[:, 2:]))
    return adapter
