"""How the suite calls each component. `A` is the implementation's own array type.

Arrays before the `/` go by position. Each keyword after the `*` is a feature: an implementation
names those it has, and the checks that need another are reported as not run. A keyword that has
no default is always supplied, if its protocol allows.

Masks: `mask` (queries by keys) and `key_mask` (batch, keys) are boolean, true to attend;
`float_mask` is added to the scores and never comes with another mask; `causal` asks for the
causal mask on top of the others.

The protocols from `MultiHeadAttention` to `Transformer`, and from `LstmCell` to `Checkpoint`
except `Rotary`, are the `call` of a `Block`. The adapter gives a `Builder` for those.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from transformer_spec.adapter import Block

A = TypeVar("A")
A_co = TypeVar("A_co", covariant=True)

Builder = Callable[..., Block[Any]]
"""Takes `config`, or any of its fields by name. The suite varies only the fields taken."""


class Softmax(Protocol[A]):
    def __call__(self, scores: A, /, *, mask: A | None = None) -> A:
        """(batch, queries, keys) to the same, normalised over the keys."""


class Attention(Protocol[A]):
    def __call__(
        self,
        query: A,
        key: A,
        value: A,
        /,
        *,
        mask: A | None = None,
        key_mask: A | None = None,
        float_mask: A | None = None,
        causal: bool = False,
        need_weights: bool = False,
        grouped: bool = False,
        scale: float | None = None,
        slopes: A | None = None,
        window: int | None = None,
        softcap: float | None = None,
        lengths: Sequence[int] | None = None,
        sinks: A | None = None,
    ) -> A:
        """Arrays are (batch, heads, length, width), and masks (batch, 1, queries, keys).

        The keywords from `grouped` on are the extensions of chapter 8, for `attention` alone.
        `need_weights` selects the code that also computes the weights; return the output alone.
        """


class CausalMask(Protocol[A_co]):
    def __call__(self, queries: int, keys: int, /) -> A_co:
        """A boolean (queries, keys) array. A function of one length is taken to be square."""


class MultiHeadAttention(Attention[A], Protocol[A]):
    """Arrays are (batch, length, d_model), and masks (batch, queries, keys).

    A call of two arrays takes the keys and values from the second; a call of one, self-attends.
    """


class PositionWise(Protocol[A]):
    """`layer_norm`, `feed_forward`, `positional_encoding` (which adds its table) and `dropout`."""

    def __call__(self, x: A, /) -> A:
        """(batch, length, d_model) to the same."""


class Embedding(Protocol[A]):
    def __call__(self, tokens: A, /) -> A:
        """(batch, length) ids to (batch, length, d_model)."""


class EncoderLayer(Protocol[A]):
    def __call__(
        self,
        x: A,
        /,
        *,
        mask: A | None = None,
        key_mask: A | None = None,
        float_mask: A | None = None,
        causal: bool = False,
    ) -> A:
        """(batch, length, d_model) to the same."""


class DecoderLayer(Protocol[A]):
    def __call__(
        self,
        x: A,
        memory: A,
        /,
        *,
        mask: A | None = None,
        key_mask: A | None = None,
        float_mask: A | None = None,
        causal: bool = False,
        memory_mask: A | None = None,
    ) -> A:
        """`memory_mask` is (batch, source length), true at the encoder's real positions."""


class Transformer(Protocol[A]):
    def __call__(self, source: A, decoder_input: A, /, *, cached: bool = False) -> A:
        """Ids to (batch, target length, vocab_size) logits. PAD in `source` is padding.

        `decoder_input` is already shifted. `cached` asks for the same logits, computed one position
        at a time as in decoding. A model of one stack takes one array; an encoder returns its
        states.
        """


class LabelSmoothedLoss(Protocol[A]):
    def __call__(self, logits: A, target: A, smoothing: float, /) -> A:
        """(batch, length, vocab_size) and (batch, length) to a scalar. PAD is padding."""


class LearningRate(Protocol):
    def __call__(self, step: int, d_model: int, warmup: int, /) -> float:
        """The rate that update number `step` uses. The first update is number 1."""


class Adam(Protocol[A]):
    def __call__(
        self,
        parameter: A,
        gradients: Sequence[A],
        rates: Sequence[float],
        /,
        *,
        betas: tuple[float, float] = (0.9, 0.98),
        eps: float = 1e-9,
        weight_decay: float = 0.0,
    ) -> A:
        """The parameter after a fresh optimiser has applied each gradient at its rate."""


class Predictor(Protocol[A]):
    """The model that the suite gives to a search. A search uses one of its methods."""

    vocab_size: int

    def decode(self, sentence: int, tokens: A, /) -> A:
        """As a decoder does: (rows, length) ids, from START on, to (rows, length, vocab_size)."""

    def logits(self, sentence: int, prefix: Sequence[int], /) -> A:
        """The (vocab_size,) logits after `prefix`, which leaves out START."""

    def step(self, parents: A, tokens: A, /) -> A:
        """Extend row `parents[i]` of the last call by `tokens[i]`; (rows, vocab_size) logits.

        In the first call, each parent is a sentence's number and each token is START.
        """


class BeamSearch(Protocol[A]):
    def __call__(
        self, model: Predictor[A], source_lengths: Sequence[int], beam: int, alpha: float, /
    ) -> Sequence[tuple[Sequence[int], float | None]]:
        """For each sentence, the best tokens without START and END, and their score or None."""


class CheckpointAverage(Protocol[A]):
    def __call__(self, checkpoints: Sequence[Mapping[str, A]], /) -> Mapping[str, A]:
        """One array for each name that the checkpoints hold."""


class Bleu(Protocol):
    def __call__(self, hypotheses: Sequence[str], references: Sequence[Sequence[str]], /) -> float:
        """From 0 to 100. `references` holds whole translations, each as long as `hypotheses`."""


class LstmCell(Protocol[A]):
    def __call__(self, x: A, hidden: A, cell: A, /) -> A:
        """Each is (batch, d_model); the new hidden state and cell come side by side.

        A GRU takes the first two, and returns the new hidden state.
        """


class BidirectionalEncoder(Protocol[A]):
    def __call__(self, x: A, /, *, key_mask: A | None = None) -> A:
        """(batch, length, d_model) to (batch, length, 2 d_model)."""


class AdditiveAttention(Protocol[A]):
    def __call__(self, query: A, memory: A, /, *, key_mask: A | None = None) -> A:
        """(batch, queries, d_model) and (batch, keys, d_k) to the (batch, queries, d_k) context."""


class LuongAttention(Protocol[A]):
    def __call__(self, query: A, memory: A, /, *, key_mask: A | None = None, step: int = 0) -> A:
        """As additive attention. For local-m, the first query is that of position `step`."""


class Rotary(Protocol[A]):
    def __call__(self, x: A, /, *, offset: int = 0) -> A:
        """(batch, heads, length, d_k) to the same. The first position is `offset`."""


class RelativeBias(Protocol[A_co]):
    def __call__(self, queries: int, keys: int, /) -> A_co:
        """The (heads, queries, keys) bias. The queries are the last of the positions."""


class CausalSelfAttention(Protocol[A]):
    """`rotary_attention` and `latent_attention`, with their rotation and their causal mask."""

    def __call__(self, x: A, /) -> A:
        """(batch, length, d_model) to the same."""


class RotaryDecoder(Protocol[A]):
    def __call__(self, tokens: A, /, *, cached: bool = False, chunked: bool = False) -> A:
        """Ids to logits. `chunked` asks for them through the cache, three tokens at a time."""


class Checkpoint(Protocol[A]):
    def __call__(
        self,
        source: A,
        decoder_input: A,
        /,
        *,
        key_mask: A | None = None,
        causal: bool = False,
        cached: bool = False,
        chunked: bool = False,
        other_backend: bool = False,
    ) -> A:
        """Ids below 64, which it maps to its own, to (batch, length, any width).

        A model of one stack takes one array, and is a decoder if it takes `causal`. `key_mask`
        goes with the first array. `other_backend` asks for its second implementation of attention.
        """


class BalancingLoss(Protocol[A]):
    def __call__(self, logits: A, k: int, /) -> A:
        """A router's (tokens, experts) logits to a scalar, where each token has `k` experts."""


class Sampler(Protocol[A]):
    def __call__(
        self,
        logits: A,
        /,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        history: A | None = None,
        repetition_penalty: float = 1.0,
        draws: int = 0,
    ) -> A:
        """(batch, vocab_size) logits to the probabilities that it draws the next token with.

        `history` holds each row's earlier ids. Code that only gives tokens takes `draws`, and
        returns so many independent ones for each row, as (batch, draws) ids.
        """


class GradientClipping(Protocol[A]):
    def __call__(self, gradients: Sequence[A], limit: float, /) -> Sequence[A]:
        """The gradients of several parameters, after clipping. They may be changed in place."""


class RateSchedule(Protocol):
    def __call__(self, step: int, warmup: int, total: int, peak: float, /) -> float:
        """The rate after `step` of `total` updates, of which the first `warmup` are the warm-up."""


_TRANSFORMER: dict[str, type] = {
    "softmax": Softmax,
    "attention": Attention,
    "multi_head_attention": MultiHeadAttention,
    "layer_norm": PositionWise,
    "feed_forward": PositionWise,
    "embedding": Embedding,
    "positional_encoding": PositionWise,
    "causal_mask": CausalMask,
    "dropout": PositionWise,
    "encoder_layer": EncoderLayer,
    "decoder_layer": DecoderLayer,
    "transformer": Transformer,
    "label_smoothed_loss": LabelSmoothedLoss,
    "learning_rate": LearningRate,
    "adam": Adam,
    "beam_search": BeamSearch,
    "checkpoint_average": CheckpointAverage,
    "bleu": Bleu,
}
_RECURRENT: dict[str, type] = {
    "lstm_cell": LstmCell,
    "bidirectional_encoder": BidirectionalEncoder,
    "additive_attention": AdditiveAttention,
    "luong_attention": LuongAttention,
    "bahdanau": Transformer,
    "luong": Transformer,
}
_MODERN: dict[str, type] = {
    "rotary": Rotary,
    "rms_norm": PositionWise,
    "gated_feed_forward": PositionWise,
    "rotary_attention": CausalSelfAttention,
    "rotary_decoder": RotaryDecoder,
}
_OPTIONAL: dict[str, type] = {
    "relative_bias": RelativeBias,
    "latent_attention": CausalSelfAttention,
    "mixture_of_experts": PositionWise,
    "balancing_loss": BalancingLoss,
    "sampler": Sampler,
    "gradient_clipping": GradientClipping,
    "rate_schedule": RateSchedule,
    "checkpoint": Checkpoint,
}
FAMILIES = (_TRANSFORMER, _RECURRENT, _MODERN, *({n: p} for n, p in _OPTIONAL.items()))
"""Components that go together. A report names the missing ones of each family that it has."""
PROTOCOLS: dict[str, type] = {name: p for family in FAMILIES for name, p in family.items()}
"""Every component, in the order of a report."""
