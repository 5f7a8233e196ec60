"""The name and shape of every parameter. Matrices multiply from the right: `x @ w`."""

import math
from dataclasses import dataclass, replace

from transformer_spec.config import Config

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Parameter:
    """`variant` is the (name, value) that a model takes by departing from `default` here."""

    shape: Shape
    default: bool = True
    variant: tuple[str, str] | None = None


def parameters(component: str, config: Config) -> dict[str, Parameter]:
    """Every parameter that `component` may have, under any variant."""
    d, keys, values = config.d_model, config.heads * config.d_k, config.heads * config.d_v
    table = (config.vocab_size, d)

    def part(name: str, of: str) -> dict[str, Parameter]:
        return {f"{name}.{leaf}": p for leaf, p in parameters(of, config).items()}

    def sublayer(name: str, of: str) -> dict[str, Parameter]:
        bare = {key: p for key, p in part(name, of).items() if ".norm." not in key}
        return bare | part(f"{name}_norm", "layer_norm")

    def extra(found: dict[str, Parameter], name: str, value: str) -> dict[str, Parameter]:
        return {key: replace(p, default=False, variant=(name, value)) for key, p in found.items()}

    def wrapping() -> dict[str, Parameter]:
        return extra(part("norm", "layer_norm"), "wrapping", "residual_and_norm")

    match component:
        case "multi_head_attention":
            shapes = {"q": (d, keys), "k": (d, keys), "v": (d, values), "o": (values, d)}
            matrices = {f"w_{role}": Parameter(shape) for role, shape in shapes.items()}
            biases = {f"b_{role}": Parameter(shape[1:]) for role, shape in shapes.items()}
            return matrices | extra(biases, "attention_bias", "present") | wrapping()
        case "layer_norm":
            return {
                "gain": Parameter((d,), True, ("norm_gain", "absent")),
                "bias": Parameter((d,), True, ("norm_bias", "absent")),
            }
        case "feed_forward":
            return {
                "w_1": Parameter((d, config.d_ff)),
                "b_1": Parameter((config.d_ff,), True, ("feed_forward_bias", "absent")),
                "w_2": Parameter((config.d_ff, d)),
                "b_2": Parameter((d,), True, ("feed_forward_bias", "absent")),
                **wrapping(),
            }
        case "embedding":
            return {"table": Parameter(table)}
        case "positional_encoding":
            return {"table": Parameter((config.max_length, d), False, ("positions", "learned"))}
        case "encoder_layer" | "decoder_layer":
            found = sublayer("self_attention", "multi_head_attention")
            if component == "decoder_layer":
                found |= sublayer("cross_attention", "multi_head_attention")
            return found | sublayer("feed_forward", "feed_forward")
        case "transformer":
            found = part("embedding", "embedding") | part("positions", "positional_encoding")
            found |= part("source_positions", "positional_encoding")
            untied = part("source_embedding", "embedding") | part("output", "embedding")
            found |= extra(untied, "embedding_tying", "untied")
            found["output.bias"] = Parameter(table[:1], False, ("output_bias", "present"))
            for stack in ("encoder", "decoder"):
                for index in range(config.layers):
                    found |= part(f"{stack}.{index}", f"{stack}_layer")
                found |= extra(part(f"{stack}_norm", "layer_norm"), "final_norm", "present")
                found |= extra(
                    part(f"{stack}_input_norm", "layer_norm"), "embedding_norm", "present"
                )
            return found
    return {}


def parameter_shapes(config: Config, component: str = "transformer") -> dict[str, Shape]:
    """The parameters of the paper's own form of `component`."""
    learned = ("table", "positions.table") if config.learned_positions else ()
    found = parameters(component, config)
    return {name: p.shape for name, p in found.items() if p.default or name in learned}


def parameter_count(config: Config) -> int:
    return sum(math.prod(shape) for shape in parameter_shapes(config).values())
