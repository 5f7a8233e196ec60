"""What a Transformers model declares about itself, held against what was measured."""

import inspect
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from transformer_conformance.observing.calls import Call
from transformer_conformance.observing.ledger import Ledger
from transformer_conformance.observing.parts.activations import FUNCTIONS, Activation
from transformer_conformance.observing.parts.architecture import Architecture
from transformer_conformance.observing.parts.comparing import PAPER
from transformer_conformance.observing.tracing.graph import Place

_EPS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")
_ACTIVATION = ("hidden_activation", "hidden_act", "activation_function")

Contradiction = tuple[str, object, object, Place | None]
"""The setting, its declared value, the measured one, and where that was measured."""


def is_from_transformers(model: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return bool(library) and isinstance(model, library.PreTrainedModel)  # type: ignore[union-attr]


def with_attention_mask(model: nn.Module, call: Call) -> Call:
    """The library's models declare how padding is passed, so the example need not show it."""
    ids, takes = call.tensors.get("input_ids"), inspect.signature(model.forward).parameters
    if ids is None or "attention_mask" in call.names or "attention_mask" not in takes:
        return call
    if any("past" in name or "cache" in name for name in call.tensors):
        return call
    return Call.given(
        model, call.arguments, {**call.keywords, "attention_mask": torch.ones_like(ids)}
    )


def configured_factors(model: Any) -> list[float]:
    """The factors that a configuration's numbers may stand for, whatever those are called.

    A real number is a factor or a divisor. A whole number that is no size of any parameter may
    also stand under a root.
    """
    if not is_from_transformers(model):
        return []
    sizes = {size for parameter in model.parameters() for size in parameter.shape}
    inner = [getattr(model.config, name, None) for name in model.config.sub_configs]
    settings = [x for config in filter(None, [model.config, *inner]) for x in vars(config).values()]
    reals = [x for x in settings if type(x) is float and 0 < x < math.inf and x != 1]
    wholes = [x for x in settings if type(x) is int and x > 4 and x not in sizes]
    return [*reals, *wholes, *(1 / x for x in reals), *(x**-0.5 for x in wholes)]


def generates(model: Any) -> bool:
    """Whether it has the library's own `generate`, or one of the library's that extends it."""
    method = getattr(type(model), "generate", None)
    return bool(model.can_generate()) and str(method.__module__).startswith("transformers.")


def declares_causal(model: nn.Module, place: Place) -> bool:
    return getattr(model.get_submodule(place.module), "is_causal", None) is True


def judge_configuration(model: Any, architecture: Architecture, ledger: Ledger) -> None:
    text = model.config.get_text_config()
    found = [
        x for check in (_eps, _activation, _rotation, _window) for x in check(text, architecture)
    ]
    for setting, declared, measured, place in (*_tying(model.config, architecture), *found):
        message = f"its configuration has {setting} = {declared}, and it computes with {measured}"
        ledger.breaks("GEN-10", message, place)
    ledger.holds("GEN-10")


def _first_of(config: Any, names: tuple[str, ...]) -> tuple[str, Any]:
    settings = vars(config)
    return next(((n, settings[n]) for n in names if settings.get(n) is not None), ("", None))


def _tying(config: Any, architecture: Architecture) -> Iterator[Contradiction]:
    if vars(config).get("tie_word_embeddings") and "untied" in architecture.ending:
        place = list(architecture.cut.taps.values())[-1].step.place
        yield "tie_word_embeddings", True, "a separate output matrix", place


def _eps(config: Any, architecture: Architecture) -> Iterator[Contradiction]:
    declared = {name: vars(config)[name] for name in _EPS if vars(config).get(name)}
    # Norms within a sub-layer, such as those of a latent, often have an eps of their own.
    stacks = [x for x in architecture.stacks.values() if all(y.has_residual for y in x.sublayers)]
    for norm in (norm for stack in stacks for norm in stack.norms):
        if declared and not any(math.isclose(norm.eps, x, rel_tol=1e-2) for x in declared.values()):
            yield *next(iter(declared.items())), f"eps {norm.eps:g}", norm.place


def _activation(config: Any, architecture: Architecture) -> Iterator[Contradiction]:
    setting, name = _first_of(config, _ACTIVATION)
    functions = sys.modules["transformers.activations"].ACT2FN if setting else {}
    if not isinstance(name, str) or name not in functions:
        return
    x = torch.linspace(-4, 4, 33, dtype=torch.float64)
    y = functions[name].double()(x).detach().numpy()
    meant = [f for f in FUNCTIONS if abs(getattr(PAPER, f)(x.numpy()) - y).max() < 1e-6]
    for sublayer in (x for stack in architecture.stacks.values() for x in stack.sublayers):
        part = sublayer.part
        if meant and isinstance(part, Activation) and part.function in {*FUNCTIONS} - {*meant}:
            yield setting, name, part.function, part.place


def _rotation(config: Any, architecture: Architecture) -> Iterator[Contradiction]:
    declared = getattr(config, "rope_parameters", None) or {}
    kinds = (
        [declared]
        if "rope_theta" in declared
        else [x for x in declared.values() if isinstance(x, dict)]
    )
    scalings = ("default", "linear", "llama3", "yarn")
    if not kinds or any(x.get("rope_type") not in scalings or "rope_theta" not in x for x in kinds):
        return
    wanted = {
        (
            float(x["rope_theta"]),
            float(x.get("factor") or 1) if x["rope_type"] != "default" else 1.0,
        )
        for x in kinds
    }
    for attention in architecture.anatomy.attentions.values():
        rotary, rotation = attention.rotary, attention.form.rotation
        if rotary and rotation and rotary.base and len(rotation.frequencies) > 2:
            width = 2 * len(rotation.frequencies)
            powers = 1, width / (width - 1)  # An odd rotated width is rounded up.
            fits = (
                any(math.isclose(rotary.base, base**power, rel_tol=1e-2) for power in powers)
                and math.isclose(rotary.factor, factor, rel_tol=1e-2)
                for base, factor in wanted
            )
            if not any(fits):
                yield "rope_parameters", declared, f"rotary ({rotary})", attention.place


def _window(config: Any, architecture: Architecture) -> Iterator[Contradiction]:
    declared = vars(config).get("sliding_window")
    sights = {
        x: sight for stack in architecture.stacks.values() for x, sight in stack.sights.items()
    }
    for attention, sight in sights.items():
        if isinstance(declared, int) and sight.window not in (0, declared):
            yield "sliding_window", declared, f"a window of {sight.window}", attention.place
