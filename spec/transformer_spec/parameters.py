"""The name and shape of every parameter. Matrices multiply from the right: `x @ w`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from transformer_spec.config import Config
from transformer_spec.variants import Choice

Shape = tuple[int, ...]

_BRANCHES = {"self_attention": "rotary_attention", "feed_forward": "gated_feed_forward"}


@dataclass(frozen=True)
class Parameter:
    """`variant` is the (name, value) that a model takes by departing from `default` here."""

    shape: Shape
    default: bool = True
    variant: tuple[str, str] | None = None


def parameters(
    component: str, config: Config, cell_kind: Choice = "lstm", own: Mapping[str, Shape] = {}
) -> dict[str, Parameter]:
    """Every parameter that `component` may have, under any variant.

    Sizes that `config` lacks, such as the number of experts, are read from a module's `own` shapes.
    """
    d, keys, values = config.d_model, config.heads * config.d_k, config.heads * config.d_v
    table = (config.vocab_size, d)

    def size(name: str, axis: int, usual: int) -> int:
        return own[name][axis] if own.get(name) else usual

    def part(name: str, of: str, sized: Config = config) -> dict[str, Parameter]:
        inside = {n.removeprefix(f"{name}."): s for n, s in own.items() if n.startswith(f"{name}.")}
        return {f"{name}.{leaf}": p for leaf, p in parameters(of, sized, cell_kind, inside).items()}

    def either(name: str, usual: Shape, other: Shape) -> dict[str, Parameter]:
        return {name: Parameter(other if own.get(name) == other else usual)}

    def expert(name: str) -> dict[str, Parameter]:
        first, of = (
            ("w_1", "feed_forward") if "experts.0.w_1" in own else ("w_g", "gated_feed_forward")
        )
        return part(name, of, replace(config, d_ff=size(f"{name}.{first}", -1, config.d_ff)))

    def sublayer(name: str, of: str) -> dict[str, Parameter]:
        bare = {key: p for key, p in part(name, of).items() if ".norm." not in key}
        return bare | part(f"{name}_norm", "layer_norm")

    def extra(found: dict[str, Parameter], name: str, value: str) -> dict[str, Parameter]:
        return {key: replace(p, default=False, variant=(name, value)) for key, p in found.items()}

    def wrapping() -> dict[str, Parameter]:
        return extra(part("norm", "layer_norm"), "wrapping", "residual_and_norm")

    def projections(**shapes: Shape) -> dict[str, Parameter]:
        matrices = {f"w_{role}": Parameter(shape) for role, shape in shapes.items()}
        biases = {f"b_{role}": Parameter(shape[1:]) for role, shape in shapes.items()}
        return matrices | extra(biases, "attention_bias", "present")

    def tables() -> dict[str, Parameter]:
        untied = part("source_embedding", "embedding") | part("output", "embedding")
        found = part("embedding", "embedding") | extra(untied, "embedding_tying", "untied")
        return found | {"output.bias": Parameter(table[:1], False, ("output_bias", "present"))}

    def cell(prefix: str, inputs: int) -> dict[str, Parameter]:
        gates = d * (3 if cell_kind == "gru" else 4)
        return {
            f"{prefix}w_x": Parameter((inputs, gates)),
            f"{prefix}w_h": Parameter((d, gates)),
            f"{prefix}b_x": Parameter((gates,), True, ("cell_bias", "absent")),
            f"{prefix}b_h": Parameter((gates,), False, ("cell_bias", "both")),
        }

    match component:
        case "multi_head_attention":
            return projections(q=(d, keys), k=(d, keys), v=(d, values), o=(values, d)) | wrapping()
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
            found = tables() | part("positions", "positional_encoding")
            found |= part("source_positions", "positional_encoding")
            for stack in ("encoder", "decoder"):
                for index in range(config.layers):
                    found |= part(f"{stack}.{index}", f"{stack}_layer")
                found |= extra(part(f"{stack}_norm", "layer_norm"), "final_norm", "present")
                found |= extra(
                    part(f"{stack}_input_norm", "layer_norm"), "embedding_norm", "present"
                )
            return found
        case "lstm_cell":
            return cell("", d)
        case "bidirectional_encoder":
            found = {}
            for index in range(config.layers):
                for direction in ("onward", "backward"):
                    found |= cell(f"{index}.{direction}.", 2 * d if index else d)
            return found
        case "additive_attention":
            return projections(q=(d, config.d_ff), k=(config.d_k, config.d_ff), v=(config.d_ff, 1))
        case "luong_attention":
            found = parameters("additive_attention", config) if config.score == "concat" else {}
            if config.score == "general":
                found = projections(k=(config.d_k, d))
                found["b_q"] = replace(found["b_k"], shape=(config.d_k,))
            if config.window == "local-p":
                found |= projections(p=(d, config.d_ff), u=(config.d_ff, 1))
            found |= projections(c=(config.d_k + d, d))
            return found | extra({"w_c": found["w_c"]}, "attentional_state", "inside")
        case "bahdanau" | "luong":
            found = tables() | part("encoder", "bidirectional_encoder")
            inner = replace(config, architecture=component).of_attention()
            for name, parameter in parameters("luong_attention", inner).items():
                found |= {} if name.endswith("_c") else {f"attention.{name}": parameter}
            fed = 2 * d if component == "bahdanau" else d * config.input_feeding
            for index in range(config.layers):
                found |= cell(f"decoder.{index}.", d if index else d + fed)
            last = {"o": (4 * d, 2 * d)} if component == "bahdanau" else {"c": (2 * d, d)}
            return found | projections(s=(d, d), **last)
        case "rms_norm":
            return {"gain": Parameter((d,), True, ("norm_gain", "absent"))}
        case "gated_feed_forward":
            found = projections(g=(d, config.d_ff), u=(d, config.d_ff), d=(config.d_ff, d))
            biases = {name: parameter for name, parameter in found.items() if name[0] == "b"}
            return found | extra(biases, "gate_bias", "present")
        case "rotary_attention":
            shared = (config.kv_heads or config.heads) * config.d_k
            found = projections(q=(d, keys), k=(d, shared), v=(d, shared), o=(keys, d))
            gains = either("q_norm.gain", (config.d_k,), (keys,))
            gains |= either("k_norm.gain", (config.d_k,), (shared,))
            found |= extra(gains, "head_norm", "present")
            found |= extra(either("w_gate", (d, keys), (d, config.heads)), "output_gate", "present")
            return found | extra(
                {"sinks": Parameter((config.heads,))}, "attention_sinks", "present"
            )
        case "rotary_decoder":
            found = tables() | {"decoder_norm.gain": Parameter((d,))}
            for index in range(config.layers):
                for name, of in _BRANCHES.items():
                    name = f"decoder.{index}.{name}"
                    before = {f"{name}_norm.gain": Parameter((d,))}
                    after = {f"{name}_output_norm.gain": Parameter((d,))}
                    if after.keys() <= own.keys():
                        before = extra(before, "block_norms", "sandwich")
                    found |= part(name, of) | before | extra(after, "block_norms", "sandwich")
            return found
        case "relative_bias":
            return {"table": Parameter((size("table", 0, 32), config.heads))}
        case "latent_attention":
            latent, turned = size("w_dkv", -1, d - 1 or 1), size("w_kr", -1, 4)
            narrow = size("w_dq", -1, d) if own else d + 1
            content, values = size("w_uk", -1, keys), size("w_uv", -1, values)
            shapes = {"w_uq": (narrow, content), "w_qr": (narrow, config.heads * turned)}
            shapes |= {"w_dkv": (d, latent), "w_kr": (d, turned), "w_o": (values, d)}
            shapes |= {"w_uk": (latent, content), "w_uv": (latent, values)}
            found = {name: Parameter(shape) for name, shape in shapes.items()}
            optional = None if "w_dq" in own else ("query_latent", "absent")
            found["w_dq"] = Parameter((d, narrow), True, ("query_latent", "absent"))
            found["q_norm.gain"] = Parameter((narrow,), True, optional)
            return found | {"kv_norm.gain": Parameter((latent,))}
        case "mixture_of_experts":
            count = size("w_r", -1, 4)
            found = {"w_r": Parameter((d, count))}
            found |= extra({"b_r": Parameter((count,))}, "gate_bias", "present")
            found |= extra({"choice_bias": Parameter((count,))}, "choice_bias", "present")
            for index in range(count):
                found |= expert(f"experts.{index}")
            shared_expert = expert("shared")
            matrices = {name: p for name, p in shared_expert.items() if p.default}
            found |= shared_expert | extra(matrices, "shared_expert", "present")
            return found | extra({"w_s": Parameter((d, 1))}, "shared_expert", "gated")
    return {}


def parameter_shapes(config: Config, component: str | None = None) -> dict[str, Shape]:
    """The parameters of the spec's own form of `component`; by default, of the whole model."""
    learned = ("table", "positions.table") if config.learned_positions else ()
    found = parameters(component or config.architecture, config)
    return {name: p.shape for name, p in found.items() if p.default or name in learned}


def parameter_count(config: Config) -> int:
    return sum(math.prod(shape) for shape in parameter_shapes(config).values())
