"""Holding the shapes of a component's parameters against the spec's."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from transformer_conformance.records.exceptions import Uninformative, Unverifiable
from transformer_spec import Config
from transformer_spec.parameters import Shape, parameter_shapes, parameters
from transformer_spec.variants import VARIANTS, Choice, Choices

_UNUSED = {
    "encoder_only": ("decoder", "output.", "source_"),
    "decoder_only": ("encoder", "cross_attention", "source_"),
}


def fitted(config: Config, shapes: Mapping[str, Shape], fields: Collection[str]) -> Config:
    """With the sizes that the component chooses for itself, read from its parameters."""
    own = {}
    for name, shape in shapes.items():
        stack, _, rest = name.partition(".")
        if name.endswith("w_1"):
            own["d_ff"] = shape[-1]
        elif name.endswith("w_q") and shape[0] == config.d_model:
            own["d_k"] = own["d_v"] = max(1, shape[-1] // config.heads)
        elif name == "positions.table" or (name == "table" and "vocab_size" not in fields):
            own["max_length"] = shape[0]
        if stack in ("encoder", "decoder"):
            own["layers"] = max(own.get("layers", 1), int(rest.partition(".")[0]) + 1)
    changes: dict[str, object] = {name: size for name, size in own.items() if name not in fields}
    return replace(config, **changes)  # type: ignore[arg-type]


def variants_of(component: str, config: Config, names: Collection[str]) -> dict[str, Choice]:
    """The variants that follow from which parameters there are."""
    choices: dict[str, Choice] = {}
    parts = {"", *(name.rpartition(".")[0] for name in names)}
    for name, parameter in parameters(component, config).items():
        if parameter.variant:
            variant, value = parameter.variant
            choices.setdefault(variant, VARIANTS[variant].default)
            part = name.rpartition(".")[0]
            if parameter.default != (name in names) and parts & {part, part.removesuffix("_norm")}:
                choices[variant] = value
    return choices


def shapes_under(component: str, config: Config, choices: Choices) -> dict[str, Shape]:
    """The spec's parameters, with those that today's variants in `choices` add."""
    departures = {name for name, value in choices.items() if value != VARIANTS[name].default}
    shapes, own = parameter_shapes(config, component), {}
    if departures & {"expert_groups", "active_experts"}:  # There have to be enough to choose from.
        groups = int(choices.get("expert_groups", 1))
        size = max(3, int(choices.get("active_experts", 2)) + 1)
        own = {"w_r": (config.d_model, groups * size)}
    for name, parameter in parameters(component, config, own=own).items():
        variant, value = parameter.variant or ("", "")
        is_added = variant in departures and (value != "gated" or choices[variant] == value)
        if is_added or parameter.default:
            shapes[name] = parameter.shape
    for name in list(shapes):
        if choices.get("head_norm") == "across" and name.endswith(("q_norm.gain", "k_norm.gain")):
            projection = name.removesuffix("_norm.gain")
            shapes[name] = shapes[f"{projection[:-1]}w_{projection[-1]}"][-1:]
        if choices.get("block_norms") == "after" and name.endswith("_output_norm.gain"):
            del shapes[name.replace("_output", "")]
    return shapes


def shape_fault(
    component: str, config: Config, shapes: Mapping[str, Shape], choices: Choices
) -> str | None:
    """The first way in which the parameters are not the spec's, under any variant."""
    unused = _UNUSED.get(str(choices.get("stacks")), ())
    found = parameters(component, config, choices.get("cell", "lstm"), shapes)
    expected = {name: p for name, p in found.items() if not any(part in name for part in unused)}
    for name, shape in shapes.items():
        if name not in expected:
            raise Unverifiable(
                f"the spec has no parameter {name!r} here; give the Block a weights function that "
                f"names them as the spec does, such as {next(iter(expected), 'none at all')}"
            )
        if shape != expected[name].shape:
            return f"{name} has shape {shape}, not {expected[name].shape}"
    missing = [name for name, p in expected.items() if not p.variant and name not in shapes]
    if choices.get("output_projection") == "elsewhere":
        missing = [name for name in missing if not name.endswith("w_o")]
    elif config.heads == 1 and missing and all(name.endswith("w_o") for name in missing):
        raise Uninformative("a single head needs no W^O")
    return f"has no {', '.join(missing)}" if missing else None
