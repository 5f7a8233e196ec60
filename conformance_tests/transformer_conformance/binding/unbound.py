"""What the report says of a definition that could not be bound."""

import re

from transformer_conformance.binding.pins import SKIP, advice
from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.discovery.kinds import ALIGNING, ATTENDING, words
from transformer_conformance.records.exceptions import Raised, Unverifiable, Violation
from transformer_conformance.records.target_component import TargetComponent

_WHOLE = r"transformer$|gpt|seq2seq|model$|encoder decoder|\blm$"


def unbound(
    definition: Definition, kind: str, pinned: str | None, error: Exception
) -> TargetComponent | str:
    """An entry under its likeliest component, or why it is none."""
    name = words(definition.name)
    fatal = isinstance(error, Violation) and (not isinstance(error, Raised) or error.is_fatal)
    if not fatal and not isinstance(error, Unverifiable):
        error = Unverifiable(
            f"binding stopped: {error}; {advice(definition.name, 'component', SKIP)}"
        )
    component = pinned or kind
    if component == ALIGNING:
        component = "luong_attention" if "luong" in name else "additive_attention"
    elif component == ATTENDING:
        layer = "decoder_layer" if "decoder" in name else "encoder_layer"
        plain = re.search("dot|scale", name) or not definition.is_class
        component = "attention" if plain else "multi_head_attention"
        if not re.search(r"att|mh|msa|head", name):
            component = layer
            if not fatal and not re.search("layer|block", name):
                return "a stack, checked through its layers and its model"
    elif kind == "transformer" and not (fatal or pinned or re.search(_WHOLE, name)):
        return "a part of a model that does not run alone"
    return TargetComponent(
        component=component,
        target=definition.label,
        name=definition.name,
        library="numpy",
        make=error,
    )
