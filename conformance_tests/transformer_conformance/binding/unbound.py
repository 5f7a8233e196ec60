"""What the report says of a definition that could not be bound."""

import re

from transformer_conformance.binding.pins import SKIP, advice
from transformer_conformance.discovery.definitions import Definition
from transformer_conformance.discovery.kernels import is_autograd_function
from transformer_conformance.discovery.kinds import ALIGNING, ATTENDING, words
from transformer_conformance.records.exceptions import Raised, Unverifiable, Violation
from transformer_conformance.records.target_component import TargetComponent


def unbound(
    definition: Definition, kind: str, pinned: str | None, error: Exception
) -> TargetComponent:
    """An entry under its likeliest component. The name chooses only that heading."""
    fatal = isinstance(error, Violation) and (not isinstance(error, Raised) or error.is_fatal)
    if not fatal and not isinstance(error, Unverifiable):
        error = Unverifiable(
            f"binding stopped: {error}; {advice(definition.name, 'component', SKIP)}"
        )
    return TargetComponent(
        component=pinned or likeliest_component(definition, kind),
        target=definition.label,
        name=definition.name,
        location=definition.location,
        library="numpy",
        make=error,
    )


def likeliest_component(definition: Definition, kind: str) -> str:
    name = words(definition.name)
    if kind == ALIGNING:
        return "luong_attention" if "luong" in name else "additive_attention"
    if kind != ATTENDING:
        return kind
    if is_autograd_function(definition):
        return "attention"
    if not re.search(r"att|mh|msa|head", name) and definition.is_class:
        return "decoder_layer" if "decoder" in name else "encoder_layer"
    plain = re.search("dot|scale", name) or not definition.is_class
    return "attention" if plain else "multi_head_attention"
