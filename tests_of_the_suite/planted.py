"""A mistake for every check of every component."""

import ast
import functools
import math
from dataclasses import replace
from pathlib import Path

import torch

import transformer_conformance
import zoo
from kernel_plants import KERNEL_PLANTS
from transformer_conformance.checks import COMPONENTS

FAULTS = {
    "NRM-1": ["sample variance", "eps outside"],
    "NRM-2": ["one-pass variance"],
    "ENC-1": ["residual from the norm", "sample variance", "masks tiled over heads"],
    "DEC-1": ["residual from the norm", "scale by d_model", "leaky"],
    "MOD-1": ["no gain", "exponent doubled", "heads by reshape", "eps outside"],
    "MOD-2": ["cache forgets"],
    "MOD-3": ["padding by length"],
    "MOD-4": ["not shifted", "padding counted"],
    "SMX-1": ["softmax axis", "zero fill"],
    "SMX-2": ["softmax axis"],
    "SMX-3": ["clamped"],
    "SMX-4": ["no max"],
    "SMX-5": ["weak fill"],
    "ATT-1": ["scale by d_k", "last tile"],
    "ATT-2": ["softmax axis", "weak fill"],
    "ATT-3": ["stray values"],
    "MHA-1": ["scale by d_model", "heads by reshape", "masks tiled over heads"],
    "MSK-1": ["sees one ahead"],
    "MSK-2": ["zero fill"],
    "MSK-3": ["zero fill"],
    "MSK-4": ["mask ignored", "weak fill"],
    "MSK-5": ["gradient leak"],
    "MSK-6": ["bias ignored"],
    "MSK-7": ["empty rows"],
    "MSK-8": ["finite fill"],
    "FFN-1": ["leaky"],
    "EMB-1": ["no gain"],
    "POS-1": ["exponent doubled"],
    "POS-2": ["odd width"],
    "ADAM-1": ["default beta"],
    "LR-1": ["step from zero"],
    "DRP-1": ["drops in evaluation"],
    "DRP-2": ["dropout unscaled"],
    "DRP-3": ["half the rate", "evaluation sticks", "mask shared by positions"],
    "DRP-4": ["rate not passed on", "evaluation sticks", "half the rate"],
    "DRP-5": ["residual dropped", "dropout unscaled"],
    "LOSS-1": ["log of softmax"],
    "LOSS-2": ["padding counted"],
    "BEAM-1": ["finished forgotten", "raw logits"],
    "BEAM-2": ["END not counted"],
    "BEAM-3": ["finished go on", "raw logits"],
    "BEAM-4": ["limit of the batch"],
    "BEAM-5": ["stops at k"],
    "BEAM-6": ["ties reversed"],
    "AVG-1": ["last two"],
    "BLEU-1": ["case ignored"],
    "BLEU-2": ["split on spaces"],
    "RNN-1": ["candidate unsquashed"],
    "RNN-2": ["reads padding", "left reversed"],
    "MSK-9": ["takes no mask"],
    "BAH-1": ["no tanh"],
    "BAH-2": ["queried by the cell"],
    "LUO-1": ["wide gaussian", "scores sharpened"],
    "LUO-2": ["scores sharpened"],
    "LUO-3": ["queried by the past", "nothing fed"],
    "KER-1": ["groups tiled"],
    "KER-2": ["scale twice"],
    "KER-3": ["alibi reversed"],
    "KER-4": ["window wide"],
    "KER-5": ["cap last"],
    "KER-6": ["packing leaks"],
    "KER-7": ["cap last"],
    "KER-8": ["sinks dropped"],
    "ROT-1": ["offset lost"],
    "ROT-2": ["positions warped"],
    "ROT-3": ["positions cast"],
    "REL-1": ["bias mirrored"],
    "ROA-1": ["groups tiled"],
    "MLA-1": ["key unturned"],
    "MOE-1": ["unweighted"],
    "MOE-2": ["capacity"],
    "MOE-3": ["balance unscaled"],
    "SAM-1": ["temperature multiplies"],
    "SAM-2": ["one too few"],
    "SAM-3": ["crossing dropped"],
    "SAM-4": ["min-p absolute"],
    "SAM-5": ["penalty divides"],
    "SAM-6": ["temperature twice with a filter"],
    "ADAM-2": ["decay unscaled"],
    "CLIP-1": ["clipped apart"],
    "LR-2": ["early clock"],
    "RMS-1": ["rms centred"],
    "GLU-1": ["no gate"],
    "LLM-1": ["groups tiled"],
    "LLM-2": ["chunks not causal"],
    "CKP-1": ["scale by d_k"],
}
"""Faults of `zoo`, by the requirement that each breaks in every component that has it."""

PARTICULAR = {
    ("transformer", "MSK-4"): ["padding on the query axis"],
    ("beam_search", "GEN-6"): ["beam shared by the batch"],
    ("layer_norm", "GEN-7"): ["scalar gain"],
    ("multi_head_attention", "GEN-8"): ["masking detaches"],
    ("multi_head_attention", "GEN-9"): ["heads by reshape"],
    ("multi_head_attention", "GEN-6"): ["masks tiled over heads"],
}

INSTEAD = {
    **{("bidirectional_encoder", name): ["reads padding"] for name in ("MSK-2", "MSK-3")},
    **{(model, "MOD-3"): ["reads padding"] for model in ("bahdanau", "luong")},
    **{(model, "MSK-4"): ["future seen"] for model in ("bahdanau", "luong", "rotary_decoder")},
    ("rotary_decoder", "MOD-2"): ["offset lost"],
    **{("checkpoint", name): ["reads padding"] for name in ("MSK-2", "MSK-3")},
    ("checkpoint", "MSK-4"): ["mask ignored"],
}
"""Where a component has no place for the usual fault."""


def overwriting(output, first):
    first = next(iter(first[0].values())) if isinstance(first, list) else first
    first.detach().add_(1)
    return output


def backward_scaled(output, first):
    return output.detach() + 1.01 * (output - output.detach())


OUTPUT_FAULTS = {
    "GEN-1": lambda output, first: output[..., None],
    "GEN-2": lambda output, first: output.double(),
    "GEN-3": overwriting,
    "GEN-4": backward_scaled,
    "GEN-5": lambda output, first: output if torch.is_grad_enabled() else 1.001 * output,
    "GEN-6": lambda output, first: output + 0.001 * output.mean(0),
    "GEN-9": lambda output, first: output + 0.001 * torch.arange(output.shape[-2])[:, None],
}


def freeze_last(module):
    for parameter in list(module.parameters())[-1:]:
        parameter.requires_grad_(False)


def poison_last(module):
    for parameter in list(module.parameters())[-1:]:
        parameter.detach().fill_(math.nan)


MODULE_FAULTS = {"GEN-7": poison_last, "GEN-8": freeze_last}

NEEDS_PARTS = {
    ("positional_encoding", "GEN-7"): {"positions": "learned"},
    ("multi_head_attention", "DRP-1"): {"inner_dropout": "present"},
    ("feed_forward", "DRP-1"): {"inner_dropout": "present"},
}
"""In the paper's form, these have no part that could hold the fault."""

DECLARED = {
    "attention": {"causality": "built_in"},
    "multi_head_attention": {"attention_bias": "present"},
    "layer_norm": {"norm_eps": 1e-5},
    "feed_forward": {"activation": "gelu"},
    "embedding": {"embedding_gain": "positions"},
    "positional_encoding": {"position_offset": "1"},
    "causal_mask": {"causal_alignment": "top_left"},
    "encoder_layer": {"norm_placement": "pre"},
    "decoder_layer": {"activation": "silu"},
    "transformer": {"final_norm": "present"},
    "label_smoothed_loss": {"smoothing_spread": "V-1"},
    "learning_rate": {"rate_factor": 2.0},
    "adam": {"adam_eps": "uncorrected"},
    "beam_search": {"length_penalty": "power"},
    "lstm_cell": {"cell": "gru"},
    "bidirectional_encoder": {"directions": "summed"},
    "additive_attention": {"attention_bias": "present"},
    "luong_attention": {"score_scale": "root_d"},
    "bahdanau": {"cell_bias": "both"},
    "luong": {"embedding_gain": "absent"},
    "rotary": {"rotary_pairs": "halves"},
    "rms_norm": {"rms_gain": "one_plus"},
    "gated_feed_forward": {"gate_activation": "gelu"},
    "rotary_attention": {"head_norm": "across"},
    "rotary_decoder": {"head_norm": "present"},
    "relative_bias": {"bias_buckets": "causal"},
    "latent_attention": {"query_latent": "absent"},
    "mixture_of_experts": {"expert_weights": "raw"},
    "balancing_loss": {"expert_load": "tokens"},
    "sampler": {"temperature_order": "last"},
    "rate_schedule": {"rate_decay": "linear"},
}
"""For GEN-10: the implementation takes the variant, and the user declares the spec's choice."""


def spoiled(call, spoil):
    @functools.wraps(getattr(call, "forward", call))
    def wrapper(*args, **keywords):
        output = call(*args, **keywords)
        if isinstance(output, dict):
            return {name: spoil(x, args[0]) for name, x in output.items()}
        if isinstance(output, list):
            return [spoil(x, args[0]) for x in output]
        return spoil(output, args[0])

    return wrapper


def with_general_fault(component, requirement, variants):
    adapter = zoo.build(**variants)
    entry = adapter.components[component]

    @functools.wraps(entry)
    def builder(**fields):
        block = entry(**fields)
        if requirement in MODULE_FAULTS:
            MODULE_FAULTS[requirement](block.module)
            return block
        return replace(block, call=spoiled(block.call, OUTPUT_FAULTS[requirement]))

    is_function = COMPONENTS[component].fields is None
    adapter.components[component] = (
        spoiled(entry, OUTPUT_FAULTS[requirement]) if is_function else builder
    )
    return adapter


def mistakes(component, requirement):
    """Each mistake's name, a function that builds the adapter, and what the user declares."""
    variants = NEEDS_PARTS.get((component, requirement), {})
    usual = INSTEAD.get((component, requirement), FAULTS.get(requirement, []))
    found = [
        (fault, functools.partial(zoo.build, fault, **variants), {})
        for fault in usual + PARTICULAR.get((component, requirement), [])
    ]
    found += [
        (name, plant.adapter, {})
        for name, plant in KERNEL_PLANTS.items()
        if (plant.component, plant.requirement) == (component, requirement)
        and requirement.startswith("KER")
    ]
    if requirement == "GEN-10":
        taken = DECLARED[component]
        declared = {name: zoo.VARIANTS[name].default for name in taken}
        found.append(("undeclared", functools.partial(zoo.build, **taken), declared))
    elif requirement.startswith("GEN") and component != "beam_search":
        build = functools.partial(with_general_fault, component, requirement, variants)
        found.append(("general", build, {}))
    return found


EVERY_CHECK = [(name, check.requirement) for name, c in COMPONENTS.items() for check in c.checks]


def named_in(*packages):
    """The strings in these subpackages of the suite. They judge some things with no `Check`."""
    suite = Path(transformer_conformance.__file__).parent
    files = (file for package in packages for file in (suite / package).rglob("*.py"))
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text("utf-8"))))
    return {node.value for node in nodes if isinstance(node, ast.Constant)}
