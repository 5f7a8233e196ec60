"""What the name and the code of a definition suggest that it is. This is tried first."""

import re
from collections.abc import Iterable
from functools import cache

from transformer_conformance.discovery.definitions import Definition

ATTENDING = "attending"
"""Attention, multi-head attention or a layer; its parameters then show which."""

ALIGNING = "aligning"
"""Bahdanau's attention or Luong's."""
NAMED_ALIGNING = r"\b(bahdanau|luong|additive)\b"

KIND_OF = dict.fromkeys(
    ("attention", "multi_head_attention", "encoder_layer", "decoder_layer"), ATTENDING
) | dict.fromkeys(("additive_attention", "luong_attention"), ALIGNING)
KIND_OF |= {"gated_feed_forward": "feed_forward", "rotary_decoder": "transformer"}
"""The components whose kind is not their own name."""
RECURRENT = (ALIGNING, "lstm_cell", "bidirectional_encoder", "bahdanau", "luong")

_ATTENTION = r"attention|attn|atten\b|\bmha\b|\bmhsa\b|\bmsa\b|\bsdpa\b|multi ?head"
_BUILT_IN = {"MultiheadAttention", "Transformer"}
_BUILT_IN |= {f"Transformer{stack}coder{part}" for stack in ("En", "De") for part in ("", "Layer")}
_CHORES = (
    r"\b(test|tests|plot|show|draw|viz|visuali[sz]\w*|display|example|demo|main|run|train|trainer|"
    r"eval|evaluate|load|save|print|log|config|configs|args|dataset|batch|tokenizer|init|forward\d|"
    r"backward|grad|derivative|output|outputs|benchmark|check|copy|convert|compare|count|prepare|split|reshape|transpose)\b"
)
OTHER_MODELS = r"\b(lstm|gru|rnn|conv2d)(\b|cell)|^glu$"
_BY_NAME = {
    "beam_search": r"beam ?search|beam ?decod|^beam$",
    "checkpoint_average": r"(average|avg).*(checkpoint|model)|checkpoint.*(average|avg)",
    "bleu": r"\bbleu\b",
    "adam": r"^adam( w)?( optimi[sz]er)?$",
    "label_smoothed_loss": r"label ?smooth|smooth\w*.*(loss|entropy|ce\b)",
    "learning_rate": r"noam",
    "causal_mask": (
        r"(subsequent|subsequence|causal|look ?ahead|no ?pe[ae]k|future|triangular|autoregressive)"
        r".*mask(ing)?$"
    ),
    "positional_encoding": (
        r"\b(pos|position|positional|positions|sinusoid\w*|timing) ?"
        r"(enc\w*|emb\w*|signal|table)|^pe$|^sinusoids?$"
    ),
    "softmax": r"^((masked|stable|safe|my|np|numpy|custom) )?soft ?max$",
    "rms_norm": r"\brms ?(layer ?)?norm$",
    "layer_norm": (
        r"^(?!.*(resid|add|pre|post|skip)).*layer ?norm\w*( \w+)?$|"
        r"^(norm|ln|normali[sz]ation( layer)?)$"
    ),
    "dropout": r"^((my|custom) )?dropout( layer)?$",
    "feed_forward": (
        r"feed ?f(or)?wa?r?d|\b(ffn|pwff|pffn|ff|mlp)\b|p(ositi|oint)\w* ?wise|(swi|ge) ?glu"
    ),
    "embedding": r"\b(embed|embeds|embedder|embeddings?)( (layer|block|module))?$",
}
_BY_CODE = {
    "label_smoothed_loss": (r"loss|criterion", r"smooth"),
    "learning_rate": (
        r"\b(rate|lr|sched\w*|opt|optim\w*|warm ?up)\b",
        r"(?s)warm.*1\.5|1\.5.*warm",
    ),
    "beam_search": (r"translat|decod|search", r"(?s)beam.*top_?k"),
}
_COMPUTES = {
    "bleu": (r"^(exp|pow|prod)$", r"counter|n ?grams?|defaultdict"),
    "label_smoothed_loss": (r"\blog|kl ?div|entropy|nll",),
    "beam_search": (r"top ?k|sort|argmax|argpartition|heap",),
}
"""What sets the thing itself apart from a wrapper, a helper or a stub that bears its name."""


@cache
def words(name: str) -> str:
    """`MultiHeadAttention` and `multi_head_attention` both give `multi head attention`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    return " ".join(spaced.lower().replace("_", " ").replace(".", " ").split())


def says(pattern: str, names: Iterable[str]) -> str:
    """The first of the identifiers whose words match."""
    return next((name for name in sorted(names) if re.search(pattern, words(name))), "")


def suggested_kind(definition: Definition, others: Iterable[Definition]) -> str | None:
    """`others` are the rest of the target."""
    kind = _alone(definition)
    if kind == ATTENDING and _serves_a_recurrent_model(definition, others):
        return ALIGNING
    # With no model to be checked through, an embedding's own table of positions still can be.
    sinusoids = kind == "embedding" and {"sin", "cos"} <= definition.mentions
    return "positional_encoding" if sinusoids else kind


def _serves_a_recurrent_model(definition: Definition, others: Iterable[Definition]) -> bool:
    """Attention with no heads that says so, scores through tanh, or lies beside an RNN."""
    if says(r"heads?\b|cap\b|causal", definition.all_mentions):
        return False
    if says(rf"{NAMED_ALIGNING}|\blocal\b", [definition.name]):
        return True
    neighbours = {name for d in others if d.file == definition.file for name in d.mentions}
    steps = {"hidden", "encoder_outputs"} <= definition.mentions
    unscaled = steps or not re.search(r"sqrt|0\.5|scale", definition.code)
    return "tanh" in definition.mentions or bool(says(OTHER_MODELS, neighbours) and unscaled)


def _alone(definition: Definition) -> str | None:
    name = words(definition.name)
    abstract = definition.is_class and "abstractmethod" in definition.mentions
    in_an_adapter = re.match(r"@\w+\.component", definition.code)
    if (
        abstract
        or in_an_adapter
        or re.search(_CHORES, name)
        or (definition.node and not definition.is_class and not definition.takes_input)
    ):
        return None
    if definition.is_class and (recurrent := _recurrent(definition)):
        return recurrent
    attends = _attends(definition)
    for kind, pattern in _BY_NAME.items():
        if re.search(pattern, name) and not (attends and kind in ("feed_forward", "embedding")):
            return kind if _plausible(kind, definition) else None
    for kind, (named, written) in _BY_CODE.items():
        if re.search(named, name) and re.search(written, definition.code, re.IGNORECASE):
            return kind if _plausible(kind, definition) else None
    if not attends or says(OTHER_MODELS, definition.all_mentions) or re.search("mask$", name):
        return None
    if definition.is_class:
        if not _is_callable(definition):
            return None
        has_tokens = says(r"vocab|\bvoc\b|^embedding$|\b(src|tgt) embed", definition.all_mentions)
        return "transformer" if has_tokens else ATTENDING
    if re.search(r"^(make|build|create|get) .*(model|transformer|gpt)$", name):
        return "transformer"
    return ATTENDING if re.search(rf"({_ATTENTION}|layer|block)( \w+)?$", name) else None


def _recurrent(definition: Definition) -> str | None:
    name, mentions = words(definition.name), definition.mentions
    if re.fullmatch(r"((my|custom|naive|manual|simple|basic) )?(lstm|gru) ?cell", name):
        return "lstm_cell"
    if not mentions & {"LSTM", "GRU", "LSTMCell", "GRUCell"} or "torch" not in definition.packages:
        return None
    if (author := re.search("bahdanau|luong", name)) and "decoder" in name:
        return author[0]
    two_ways = says(r"bidirectional|^flip$", mentions) and mentions & {"LSTM", "GRU"}
    alone = re.search(r"encoder|^bi ?(lstm|gru|rnn)$", name) and "decoder" not in name
    return "bidirectional_encoder" if two_ways and alone else None


def _is_callable(definition: Definition) -> bool:
    """Of a class, by its own methods or those that it may inherit."""
    codes = " ".join([definition.code, *(used.code for used in definition.uses)])
    own = re.search(r"def (forward|__call__|call|encode)\(", codes)
    return bool(own or _BUILT_IN & definition.mentions or not definition.node)


def _attends(definition: Definition) -> bool:
    names = definition.all_mentions
    own = says(_ATTENTION, [definition.name])
    weighs = (
        says(r"soft ?max|^exp2?$|scaled dot|attention forward|^dot product att", names)
        or not definition.node
    )
    on_jax = definition.all_packages & {"flax", "keras"}
    weighs = weighs or bool(on_jax and says(r"^(multi head|self) .*attention$", names))
    has_heads = says(r"^(q|query)\b", names) and says(r"^(k|key)\b", names)
    takes_parts = definition.is_class and says(_ATTENTION, definition.mentions)
    return bool(
        _BUILT_IN & names
        or (weighs and (own or has_heads or says(_ATTENTION, names)))
        or (takes_parts and re.search(r"layer|block", words(definition.name)))
    )


def _plausible(kind: str, definition: Definition) -> bool:
    """Names such as MLP and Embedding are common outside Transformers too."""
    if kind in _COMPUTES:
        return all(says(pattern, definition.all_mentions) for pattern in _COMPUTES[kind])
    inherits = says("^embedding$|^layer norm$|^sequential$", definition.mentions)
    if (
        definition.is_class
        and kind in ("embedding", "feed_forward", "layer_norm")
        and not (inherits or _is_callable(definition))
    ):
        return False
    if kind == "embedding":
        return not says(
            r"conv\dd|patch|time|image|segment|token type", [*definition.mentions, definition.name]
        )
    return kind != "feed_forward" or not says(r"conv2d|class", definition.mentions)
