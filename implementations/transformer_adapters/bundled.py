"""The bundled PyTorch model. Every component here is the code that trains and translates."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from transformer_adapters import recurrent
from transformer_adapters.stepping import whole
from transformer_spec import Adapter, Block, Config, protocols
from transformer_torch import kernels, model
from transformer_torch.batching import Array
from transformer_torch.decoding import search
from transformer_torch.decoding.eager import likeliest
from transformer_torch.loss import CrossEntropy, projected_loss
from transformer_torch.recipe import Recipe
from transformer_torch.scoring import Scorer
from transformer_torch.training import optimisation

Call = Callable[..., Tensor]

adapter = Adapter("torch", dtypes=("float32", "float64", "bfloat16", "float16"))

adapter.component(kernels.softmax)
for builder in recurrent.COMPONENTS:
    adapter.component(builder)


@adapter.component
def causal_mask(queries: int, keys: int) -> Tensor:
    return kernels.causal_mask(queries, keys)


def _either(mask: Tensor | None, float_mask: Tensor | None) -> Tensor | None:
    return float_mask if mask is None else mask


@adapter.component
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    float_mask: Tensor | None = None,
) -> Tensor:
    return kernels.attention(query, key, value, _either(mask, float_mask))


@adapter.component
def multi_head_attention(config: Config) -> Block[Call]:
    module = model.MultiHeadAttention(config)
    return Block(
        module,
        lambda query, key, value, mask=None, float_mask=None: module(
            query, key, value, _either(mask, float_mask)
        ),
    )


@adapter.component
def layer_norm(config: Config) -> Block[protocols.PositionWise[Tensor]]:
    module = model.LayerNorm(config)
    return Block(module, module)


@adapter.component
def feed_forward(config: Config) -> Block[protocols.PositionWise[Tensor]]:
    module = model.FeedForward(config)
    return Block(module, module)


@adapter.component
def embedding(config: Config) -> Block[protocols.Embedding[Tensor]]:
    module = model.Embedding(config)
    return Block(module, module)


@adapter.component
def positional_encoding(config: Config) -> Block[protocols.PositionWise[Tensor]]:
    module = model.PositionalEncoding(config)
    return Block(module, module)


@adapter.component
def dropout(dropout: float) -> Block[protocols.PositionWise[Tensor]]:
    module = model.Dropout(dropout)
    return Block(module, module)


@adapter.component
def encoder_layer(config: Config) -> Block[Call]:
    layer = model.EncoderLayer(config)
    return Block(layer, lambda x, mask=None, float_mask=None: layer(x, _either(mask, float_mask)))


@adapter.component
def decoder_layer(config: Config) -> Block[Call]:
    layer = model.DecoderLayer(config)

    def call(
        x: Tensor,
        memory: Tensor,
        mask: Tensor | None = None,
        float_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
    ) -> Tensor:
        projected = layer.cross_attention.project(memory, memory)
        memory_mask = None if memory_mask is None else memory_mask[:, None, :]
        output: Tensor = layer(x, projected, _either(mask, float_mask), memory_mask)
        return output

    return Block(layer, call)


@adapter.component
def transformer(config: Config) -> Block[protocols.Transformer[Tensor]]:
    return whole(model.Transformer(config))


@adapter.component
def label_smoothed_loss(logits: Tensor, target: Tensor, smoothing: float) -> Tensor:
    """Training fuses the loss with the output projection, so the logits go in as its table."""
    rows = logits.flatten(0, -2)
    return projected_loss(
        torch.eye(len(rows)).to(logits), rows.T, target, smoothing, CrossEntropy()
    )


@adapter.component
def learning_rate(step: int, d_model: int, warmup: int) -> float:
    return optimisation.learning_rate(Recipe(warmup=warmup), d_model, step, spent=0.0)


@adapter.component
def adam(parameter: Tensor, gradients: Sequence[Tensor], rates: Sequence[float]) -> Tensor:
    optimiser = optimisation.adam([parameter])
    for gradient, rate in zip(gradients, rates, strict=True):
        parameter.grad = gradient
        optimisation.update([optimiser], rate)
    return parameter


@adapter.component
def beam_search(
    model: protocols.Predictor[Tensor], source_lengths: Sequence[int], beam: int, alpha: float
) -> list[tuple[list[int], float]]:
    settings = search.Search(beam=beam, alpha=alpha)
    device, width = model.logits(0, ()).device, 1

    def step(kept: Array, parents: Array, tokens: Array) -> tuple[Array, Array]:
        nonlocal width
        rows, width = kept[:, None] * width + parents, tokens.shape[1]
        logits = model.step(*(torch.tensor(x.ravel(), device=device) for x in (rows, tokens)))
        return likeliest(logits.view(*tokens.shape, -1), settings.candidates)

    limits = [length + search.EXTRA_LENGTH for length in source_lengths]
    return [best for (best,) in search.beam_search(step, limits, settings)]


@adapter.component
def checkpoint_average(checkpoints: Sequence[Mapping[str, Tensor]]) -> Mapping[str, Tensor]:
    return optimisation.average(checkpoints)


@adapter.component
def bleu(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    return Scorer("13a")(hypotheses, references).bleu
