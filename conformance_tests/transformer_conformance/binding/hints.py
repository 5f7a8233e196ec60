"""What the names of arguments suggest. A probe has the last word."""

import re
from dataclasses import dataclass
from functools import cache
from inspect import Parameter
from typing import Any

from transformer_conformance.discovery.kinds import ATTENDING, RECURRENT, words


@dataclass(frozen=True)
class Fixed:
    """A value to pass as it is. Any other argument has a role, which is a string."""

    value: Any


_N = r"(n|num|nb|no|number|n ?of|number of)"
_WIDTH = r"(d|dim|dims|dimension|size|sz|width|features?|channels?|units?|len)"
_SIZES: list[tuple[str, tuple[str, ...]]] = [
    (r"(.* )?(device|ctx device)", ("device",)),
    (r"rngs", ("rngs",)),
    (r".*\bpad(ding)?\b.*|ignore (index|idx|id)", ("pad",)),
    (r".*\b(bos|sos|start)\b.*", ("start",)),
    (r".*\b(eos|end)\b.*", ("end",)),
    (r".*(drop ?path|layer ?drop|stochastic).*", ("zero",)),
    (r"keep (prob|rate)\w*", ("keep_rate",)),
    (r".*drop.*|p|rate|dp|dr", ("dropout",)),
    (r".*warm ?up.*", ("warmup",)),
    (r"((src|tgt|trg|source|target) )?vocab(ulary)?", ("vocabulary",)),
    (
        rf".*(\bvoc|vocab|vsz).*|{_N} ?(\w+ )?(tokens?|words|embeddings|class(es)?|cls)|classes|"
        rf"v",
        ("vocab_size",),
    ),
    (r".*\b(kv|key value) (heads?|groups?)|n local heads", ("kv_heads",)),
    (rf"heads? {_WIDTH}", ("d_k", "heads")),
    (rf"{_WIDTH} (per )?head|per head {_WIDTH}|d ?(k|v|q|kv|qk|key|value)", ("d_k",)),
    (rf"(q|k|v|qk|kv|query|key|value) {_WIDTH}|{_WIDTH} (q|k|v|qk)", ("d_k", "d_model")),
    (r".*heads?( (num|count|n|number))?|n ?h|h", ("heads",)),
    (
        rf"{_N} ?(\w+ )?(layers?|blocks?|blks|stacks?|encoders?|decoders?|enc|dec)( \w+)?|nx?|l|"
        r"(\w+ )?(layers?|blocks?|stack) (num|count|number)|((enc|dec)\w* )?(layers|depth)",
        ("layers",),
    ),
    (r".*(expan|ratio|mult|widening).*", ("ratio",)),
    (r".*\b(ffn?|pf|mlp|fc) .*outputs?", ("d_model",)),
    (
        r".*(\b(d?ffn?|ffd|pf|pff|mlp|fc|fcn|dense)\b|feed ?forward|inner|intermediate|filter|"
        r"ffdim|ffsize|forward dim).*",
        ("d_ff",),
    ),
    (
        rf".*\bmax.*|.*(seq|sequence|sentence|context|ctx|block|time) ?(len|length|size|window).*|"
        rf"{_N} ?(positions?|pos|ctx|steps)|length|positions?|(\w+ )?len",
        ("max_length",),
    ),
    (r".*\b(d ?model|model|dm)\b.*", ("d_model",)),
    (r".*shape", ("d_model", "shape")),
    (r".*(\bemb|embed|embd|word vec).*|ninp", ("d_model",)),
    (r".*hid.*|h dim|d h", ("d_model", "d_ff", "d_k")),
    (r".*\b(in|inp|input|out|output|src|tgt|trg)\b.*", ("d_model", "vocab_size", "d_ff")),
    (rf"({_N} ?)?{_WIDTH}|(\w+ )+{_WIDTH}|c|e|k|nx|n state", ("d_model", "d_ff")),
    (r"batch( size)?|bs|bsz", ("one",)),
]
_IN_A_RECURRENT_MODEL: list[tuple[str, tuple[str, ...]]] = [
    (r"method|score|(att\w*|scor\w*|align\w*) (type|method|model|mode|fn|func\w*)", ("score",)),
    (r".*window.*|radius", ("window_radius",)),
    (r"embedding|embed|emb\w* (layer|module)", ("embedding",)),
    (r".*vocab.*", ("vocab_size",)),
    (rf"(?!.*(drop|batch|max|seq)).*(\b{_WIDTH}\b|hid).*", ("d_model",)),
]
_FOR_KIND: dict[str, list[tuple[str, tuple[str, ...]]]] = {
    **dict.fromkeys(RECURRENT, _IN_A_RECURRENT_MODEL),
    "label_smoothed_loss": [
        (r".*smooth\w*( \w+)?|eps\w*|alpha|ls|e", ("smoothing",)),
        (r"confidence", ("confidence",)),
        (r"dim|axis", ("last_axis",)),
        (rf"(?!batch|.*seq)(.* )?{_WIDTH}|k|c", ("vocab_size",)),
    ],
    "learning_rate": [
        (r".*\b(optim\w*|opt)", ("optimizer",)),
        (r"param(eter)?s", ("parameters",)),
        (r"(?!.*(warm|max|total|last)).*\b(steps?|it|iter\w*|epoch|t|i|x)\b.*", ("step",)),
        (r"(?!.*warm).*(factor|mul|scale).*|(init|base|initial) (lr|rate)|lr|k", ("one",)),
    ],
    "rate_schedule": [
        (r".*\b(optim\w*|opt)", ("optimizer",)),
        (r".*warm.*\b(ratio|frac\w*|pct|prop\w*)", ("warmup_share",)),
        (r".*warm ?up(?!.*\b(lr|rate|factor)).*", ("warmup",)),
        (r".*\b(min|final|end)\b.*\b(ratio|frac\w*|factor|scale)", ("floor_share",)),
        (r"(min|final|end) (lr|learning rate)|(lr|eta) (min|final|end)", ("floor",)),
        (r"((max|peak|base) )?(lr|learning rate)|lr (max|peak)", ("peak",)),
        (r".*decay (steps|iters)", ("total", "decay_steps")),
        (r".*\b(max|total|num|n|train\w*)\b.*\b(steps|iter\w*|epochs)|total|t max", ("total",)),
        (r"((cur\w*|global) )?(step|it|iter\w*|epoch|t|i)( num)?", ("step",)),
        (r".*", ()),
    ],
    "mixture_of_experts": [
        (r".*\bshared experts", ("one",)),
        (r"(\w+ )*(top ?k|k)|.*(activ\w+|per tok\w*|selected)( experts?)?", ("active_experts",)),
        (r"(\w+ )*experts?( (num|count))?|n exp", ("experts",)),
        (r".*\binter\b.*", ("d_ff",)),
        (r".*\b(groups?|world|block)\b.*|.*(capacity|factor|scale)", ()),
    ],
    "rotary": [
        (r".*\b(orig\w*|old)\b.*", ()),
        (rf"({_N} ?)?heads?", ("heads",)),
        (r".*\b(max|seq\w*|context|block|positions)\b.*|length|end|seqlen", ("max_length",)),
        (rf"d ?k|.*\b(head|rotary|rope)\b.*\b{_WIDTH}|d head", ("d_k",)),
        (rf"(.* )?({_WIDTH}|model|embd)", ("d_model", "d_k")),
        (r"device", ("device",)),
        (r".*", ()),
    ],
    "causal_mask": [
        (r"size|sz|n|t|l|s|dim|.*\b(len|length|queries|keys)|(?!batch).* size", ("length",))
    ],
    "softmax": [(r"dim|axis|i", ("last_axis",))],
    "beam_search": [
        (r".*beam.*|k|width", ("beam",)),
        (r"alpha|.*penalty.*", ("alpha",)),
        (r"model|net|transformer", ("model",)),
    ],
}
_GUESSES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(RECURRENT, ("d_model",)),
    "layer_norm": ("d_model", "shape"),
    "rms_norm": ("d_model", "shape"),
    "feed_forward": ("d_model", "d_ff"),
    "mixture_of_experts": ("d_model", "d_ff", "experts", "active_experts"),
    "embedding": ("d_model", "vocab_size"),
    "positional_encoding": ("d_model", "max_length"),
    "dropout": ("dropout",),
    ATTENDING: ("d_model", "heads", "d_ff", "d_k", "max_length"),
    "transformer": ("d_model", "vocab_size", "heads", "layers", "d_ff", "d_k", "max_length"),
}
_REQUIRED: list[tuple[str, tuple[Any, ...]]] = [
    (r".*\b(eps|epsilon)", (1e-6,)),
    (r".*(bias|affine).*", (True,)),
    (r".*\b(act|activation)\b.*", ("relu",)),
    (r"reduction", ("mean",)),
    (r"(rope|rotary) (base|theta)", (10_000.0,)),
    (r".*\b(timescale|period|wavelength)", (10_000.0,)),
    (r"rope (freq|scaling)", (None,)),
    (r"multiple of", (2,)),
    (r"qk norm", (True,)),
    (
        r"dtype|(.* )?(name|type|path|dir|file)|.*\b(cache|past|state|rng|seed|init (fn|func|"
        r"method)|initiali[sz]er|weights)\b.*",
        (None,),
    ),
    (
        rf"(?!.*\b{_WIDTH}$)(is|use|has|with|log|return|output|need|pre|tie|share) .*|.*(causal|"
        rf"mask|first|train).*",
        (False,),
    ),
]
CONFIG = r"(.* )?(config|cfg|conf|args|opts?|options|hp|hps|h ?params|hyper ?param\w*|params)"
_SCALE = r"temperature|((soft ?max|sm) )?scal(e|ing)( factor)?"


def matches(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, words(name)))


@cache
def size_roles(name: str, kind: str) -> tuple[str, ...]:
    """The likeliest first."""
    table = [*_FOR_KIND.get(kind, ()), *_SIZES]
    roles = next((roles for pattern, roles in table if matches(pattern, name)), ())
    fitting = tuple(role for role in roles if role in _GUESSES.get(kind, ()))
    if len(name) == 1 and roles in (("layers",), ("heads",)):
        return fitting
    return fitting if len(roles) > 1 and fitting else roles


def usual_values(name: str) -> list[Fixed]:
    """For a setting that is no size, and has no default."""
    found = next((values for pattern, values in _REQUIRED if matches(pattern, name)), ())
    return [Fixed(value) for value in found]


def is_flag(parameter: Parameter) -> bool:
    return isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool")


def setting_roles(parameter: Parameter, kind: str) -> list[str | Fixed] | None:
    """What to try for an argument that is no array. None leaves its default; empty is unknown."""
    name, default = parameter.name, parameter.default
    required = default is Parameter.empty
    if name == "deterministic":
        return [Fixed(True)]
    if is_flag(parameter):
        smooths = kind == "label_smoothed_loss" and matches(r".*smooth.*", name)
        if smooths or matches(r"scaled?( emb\w*)?|batch first|bidir\w*", name):
            return [Fixed(True)]  # The spec's own choice, where the code leaves it open.
        return [*(usual_values(name) or [Fixed(False)])] if required else None
    if matches(CONFIG, name) and kind != "learning_rate" and (required or default is None):
        return ["config"]
    if matches(_SCALE, name) and kind == ATTENDING and default is not None:
        return [*([] if required else [Fixed(default)]), "root_d_k", "inverse_root_d_k"]
    roles = size_roles(name, kind)
    usual = [] if {"smoothing", "dropout", "pad", "score"} & {*roles[:1]} else usual_values(name)
    if required:
        return [*(usual or roles), *[Fixed(None)] * (roles == ("dropout",))]
    if usual or not roles or not _may_replace(default, roles, name):
        return None
    if roles == ("pad",) and kind == "positional_encoding":
        return None
    doubtful = len(roles) > 1 or (roles, kind) == (("max_length",), "positional_encoding")
    return [*roles, *([Fixed(default)] if doubtful else [])]


def _may_replace(default: object, roles: tuple[str, ...], name: str) -> bool:
    """A default is the author's choice. It gives way only to a value of its own sort."""
    if roles[0] in ("device", "ratio", "score"):
        return roles[0] == "device" or (roles[0] == "score" and isinstance(default, str))
    if roles[0] in ("dropout", "keep_rate", "zero", "smoothing", "confidence", "alpha"):
        return isinstance(default, int | float)  # With None, dropout is as often a module.
    if len(roles) == 1:
        return (
            default is None
            or isinstance(default, int)
            or roles[0] in ("one", "warmup", "max_length")
        )
    return (default is None and bool(re.search("hid|shape", name))) or (
        isinstance(default, int) and default not in (-1, 1, 2, 3)
    )


def guesses(kind: str) -> list[str | Fixed]:
    """For a required argument whose name says nothing."""
    return [*_GUESSES.get(kind, ()), Fixed(None)]


SOURCE = r".*\b(src|source|enc|encoder|encoded|encoding|memory|mem|context|ctx|cross|kv|e|inp)\b.*"
TARGET = (
    r".*\b(tgt|trg|tar|target|targets|dec|decoder|self|slf|causal|look|subsequent|future|y)\b.*"
)
CROSS = r".*\b(cross|memory|(dec\w*|tgt|trg) (enc\w*|src)|(enc\w*|src) (dec\w*|tgt|trg))\b.*"
PADDING = r".*\b(pad|padding|key|lens?|lengths?)\b.*"
MASK = r"(?!.*head).*mask.*|.*\b(valid len|lengths|lens)\b.*|att(n|ention) bias|keep|allowed"
QUERY_MASK = r"(non ?pad|query|q) mask"
CAUSAL = r".*causal.*|(is |use |apply )?mask(ed|ing)?( future)?|look ?ahead"
NEED_WEIGHTS = r"(need|return|output|ret) (weights?|att\w*)( \w+)?"
SEGMENTS = r".*\b(seg|segments?|token type)\b.*"
SINKS = r"(\w+ )?sinks?( (logits?|bias))?"
POSITIONS = r"(?!.*(emb|bias|enc|mask)).*\b(pos|positions?|offset)\b.*"
MEMORY = r".*\b(memory|enc\w*|context|src repr\w*)\b.*"
TRAINING = r"(is )?train(ing)?"


def projection_role(name: str) -> str | None:
    """q, k or v, if the name says exactly one."""
    spoken = words(re.sub(r"\d+", " ", name))
    patterns = {"q": r"w?qs?w?|quer\w+", "k": r"w?ks?w?|keys?", "v": r"w?vs?w?|val(ue)?s?"}
    found = [
        role
        for role, pattern in patterns.items()
        if re.search(rf"\b(to|fc|lin|linear)?({pattern})(proj|linear)?\b", spoken)
    ]
    return found[0] if len(found) == 1 else None


def weight_role(name: str) -> str | None:
    """The spec's name for a parameter that a function takes as an argument."""
    compact = words(name).replace(" ", "")
    if re.fullmatch(r"gamma|g|gain|weight|scale|alpha", compact):
        return "gain"
    if re.fullmatch(r"beta|b|bias|shift", compact):
        return "bias"
    role = r"(q|k|v|o|1|2)(?:uery|ey|alue|ut|utput)?"
    if found := re.fullmatch(rf"(w|b)(?:eights?|ias)?{role}", compact):
        return f"{found[1]}_{found[2]}"
    found = re.fullmatch(rf"{role}(?:proj)?(w|b)(?:eights?|ias)?", compact)
    return f"{found[2]}_{found[1]}" if found else None
