"""What a check asks of a candidate before it applies."""

from transformer_conformance.harness.candidate import Candidate
from transformer_conformance.harness.component import Need
from transformer_conformance.harness.masks import always_causal
from transformer_spec.variants import Choices


def takes(*keywords: str) -> Need:
    return lambda candidate, _: None if candidate.takes(*keywords) else f"takes no {keywords[0]}"


MASKS = takes("mask", "key_mask", "float_mask", "memory_mask")


def gradients(candidate: Candidate, choices: Choices) -> str | None:
    reason = getattr(candidate.library, "why_no_gradients", "its library has no gradients")
    return None if candidate.library.differentiable else reason


def causality(candidate: Candidate, choices: Choices) -> str | None:
    if always_causal(choices) or candidate.takes("mask", "float_mask", "causal"):
        return None
    return "takes no mask"


def no_built_in_causality(candidate: Candidate, choices: Choices) -> str | None:
    return "it is always causal" if always_causal(choices) else None


def dropout(candidate: Candidate, choices: Choices) -> str | None:
    if "dropout" not in candidate.fields:
        return "takes no dropout"
    return None if candidate.has_modes else "has no training mode"


def no_input_norm(candidate: Candidate, choices: Choices) -> str | None:
    hidden = choices.get("embedding_norm") == "present"
    return "a norm may hide what is dropped from the embeddings" if hidden else None
