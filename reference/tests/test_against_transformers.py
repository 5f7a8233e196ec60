"""The parts that came after the paper, against code that shares nothing with the reference."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.mixtral import modeling_mixtral as mixtral
from transformers.models.qwen2_moe import modeling_qwen2_moe as qwen2_moe
from transformers.models.t5 import modeling_t5 as t5

from checked import ref
from transformer_reference.substitution import Reference

close = partial(assert_allclose, rtol=2e-5, atol=2e-6)
HALVES = ("pairing", lambda ref, paper, width: tuple(np.arange(width).reshape(2, -1)))


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape)


def randomised(module):
    torch.manual_seed(0)
    module = module.double().eval().requires_grad_(False)
    for parameter in module.parameters():
        parameter.normal_(0, 0.4)
    return module


def matrices(**linears):
    return {f"w_{role}": linear.weight.numpy().T for role, linear in linears.items()}


@pytest.mark.parametrize("temperature", [0.5, 1.7])
@pytest.mark.parametrize(
    ("k", "p", "least"),
    [(5, 1.0, 0.0), (40, 0.6, 0.0), (40, 1.0, 0.2), (9, 0.9, 0.1), (3, 0.0, 0.0)],
)
def test_sampling(normal, temperature, k, p, least):
    logits, history = 2 * normal(20, 30), np.tile([3, 7, 3, 11], (20, 1))
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(1.5),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(k),
        transformers.TopPLogitsWarper(p),
        transformers.MinPLogitsWarper(least),
    ]
    theirs = transformers.LogitsProcessorList(steps)(torch.tensor(history), torch.tensor(logits))
    settings = {"temperature": temperature, "top_k": k, "top_p": p, "min_p": least}
    ours = ref.sampling_distribution(logits, history=history, repetition_penalty=1.5, **settings)
    close(ours, theirs.softmax(-1).numpy())


def test_adamw(normal):
    start, gradients, rates = normal(7), list(normal(4, 7)), [0.1, 0.2, 0.05, 0.3]
    settings = {"betas": (0.8, 0.95), "eps": 1e-2, "weight_decay": 0.3}
    parameter = torch.tensor(start)
    optimiser = torch.optim.AdamW([parameter], **settings)
    for gradient, rate in zip(gradients, rates, strict=True):
        parameter.grad, optimiser.param_groups[0]["lr"] = torch.tensor(gradient), rate
        optimiser.step()
    close(ref.adamw(start, gradients, rates, **settings), parameter.numpy())
    close(ref.adamw(start, gradients, rates), ref.adam(start, gradients, rates))


@pytest.mark.parametrize("limit", [0.5, 100.0])
def test_clipping(normal, limit):
    gradients = [normal(3, 2), normal(5)]
    parameters = [torch.tensor(gradient) for gradient in gradients]
    for parameter in parameters:
        parameter.grad = parameter.clone()
    torch.nn.utils.clip_grad_norm_(parameters, limit)
    for ours, parameter in zip(ref.clip_gradients(gradients, limit), parameters, strict=True):
        close(ours, parameter.grad.numpy())


@pytest.mark.parametrize("decay", ["cosine", "linear"])
def test_schedules(decay):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (theirs,) = transformers.get_scheduler(decay, optimiser, 4, 20).lr_lambdas
    linear = [("cosine_decay", lambda ref, paper, progress: ref.linear_decay(progress))]
    ours = Reference(linear if decay == "linear" else [])
    close([ours.scheduled_rate(n, 4, 20, 1.0) for n in range(21)], [theirs(n) for n in range(21)])


@pytest.mark.parametrize(
    ("kind", "settings", "ours", "gain"),
    [
        ("linear", {}, lambda: ref.linear_frequencies(32, 5e4, 8.0), 1),
        (
            "dynamic",
            {},
            lambda: ref.ntk_frequencies(32, 5e4, ref.dynamic_ntk_factor(8.0, 10_000, 4096)),
            1,
        ),
        (
            "llama3",
            {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
            lambda: ref.llama3_frequencies(32, 5e4, 8.0, 512.0),
            1,
        ),
        ("yarn", {}, lambda: ref.yarn_frequencies(32, 5e4, 8.0, 512.0), ref.yarn_gain(8.0)),
        (
            "yarn",
            {"truncate": False},
            lambda: ref.yarn_frequencies(32, 5e4, 8.0, 512.0, whole_pairs=False),
            1 + math.log(8) / 10,
        ),
    ],
)
def test_scaled_frequencies(kind, settings, ours, gain):
    if kind in ("llama3", "yarn"):
        settings = {**settings, "original_max_position_embeddings": 512}
    rope = {"rope_type": kind, "rope_theta": 5e4, "factor": 8.0, **settings}
    config = transformers.LlamaConfig(
        head_dim=32, max_position_embeddings=4096, rope_parameters=rope
    )
    theirs, their_gain = ROPE_INIT_FUNCTIONS[kind](config, seq_len=10_000)
    assert_allclose(ours(), theirs.numpy(), rtol=1e-5)
    assert gain == pytest.approx(their_gain)


def test_partial_rotation(normal):
    config = transformers.GPTNeoXConfig(hidden_size=32, num_attention_heads=2, rotary_pct=0.5)
    x, positions = normal(1, 2, 5, 16), np.array([0, 1, 2, 9, 4])
    table = neox.GPTNeoXRotaryEmbedding(config)(torch.tensor(x), torch.tensor(positions)[None])
    theirs, _ = neox.apply_rotary_pos_emb(torch.tensor(x), torch.tensor(x), *table)
    close(Reference([HALVES]).rotate(x, positions, ref.rotary_frequencies(8)), theirs.numpy())


@pytest.mark.parametrize(("buckets", "farthest"), [(32, 128), (16, 64), (64, 256), (8, 20)])
def test_t5_buckets(buckets, farthest):
    distance = np.arange(-300, 300)
    for both, ours in ((True, ref.two_sided_buckets), (False, ref.causal_buckets)):
        theirs = t5.T5Attention._relative_position_bucket(
            torch.tensor(-distance), both, buckets, farthest
        )
        assert_array_equal(ours(distance, buckets, farthest), theirs.numpy())


def test_t5_bias():
    config = transformers.T5Config(d_model=8, d_kv=4, num_heads=3)
    module = randomised(t5.T5Attention(config, has_relative_attention_bias=True))
    ours = ref.relative_bias(module.relative_attention_bias.weight.numpy(), ref.distances(40, 40))
    close(ours, module.compute_bias(40, 40)[0].numpy())


def test_sinks(normal):
    query, key, value, sinks = normal(2, 4, 5, 6), normal(2, 2, 5, 6), normal(2, 2, 5, 3), normal(4)
    module, mask = torch.nn.Module(), np.where(ref.causal_mask(5, 5), 0, -np.inf)
    module.sinks, module.num_key_value_groups = torch.tensor(sinks), 2
    arrays = map(torch.tensor, (query, key, value, mask))
    theirs, _ = gpt_oss.eager_attention_forward(module, *arrays, scaling=6**-0.5)
    close(
        ref.kernel_attention(query, key, value, mask, sinks=sinks), theirs.transpose(1, 2).numpy()
    )


def test_activations(normal):
    g, u = 6 * normal(50), 6 * normal(50)
    close(ref.squared_relu(g), ACT2FN["relu2"](torch.tensor(g)).numpy())
    close(ref.quick_gelu(g), ACT2FN["quick_gelu"](torch.tensor(g)).numpy())
    config = transformers.GptOssConfig(hidden_size=2, intermediate_size=2, num_local_experts=1)
    interleaved = torch.tensor(np.stack([g, u], -1).ravel())
    close(ref.clamped_swiglu(g, u), gpt_oss.GptOssExperts(config)._apply_gate(interleaved).numpy())


DEEPSEEK = {
    "hidden_size": 12,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 7,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 5,
    "v_head_dim": 6,
    "attn_implementation": "eager",
}


@pytest.mark.parametrize("form", ["latent_attention", "absorbed_latent_attention"])
@pytest.mark.parametrize("rank", [None, 9])
def test_latent_attention(normal, form, rank):
    config = transformers.DeepseekV3Config(**DEEPSEEK, q_lora_rank=rank)
    module, x = randomised(deepseek.DeepseekV3Attention(config, 0)), normal(2, 5, 12)
    mask = np.where(ref.causal_mask(5, 5), 0, -np.inf)
    table = deepseek.DeepseekV3RotaryEmbedding(config)(torch.tensor(x), torch.arange(5)[None])
    theirs = module(torch.tensor(x), table, torch.tensor(mask))[0]

    def split(linear, heads, first):
        by_head = linear.weight.numpy().T.reshape(linear.in_features, heads, -1)
        return [part.reshape(linear.in_features, -1) for part in np.split(by_head, [first], -1)]

    weights = matrices(o=module.o_proj) | {"kv_norm.gain": module.kv_a_layernorm.weight.numpy()}
    weights["w_uq"], weights["w_qr"] = split(module.q_b_proj or module.q_proj, 3, 5)
    weights["w_dkv"], weights["w_kr"] = split(module.kv_a_proj_with_mqa, 1, 7)
    weights["w_uk"], weights["w_uv"] = split(module.kv_b_proj, 3, 5)
    if rank:
        weights |= matrices(dq=module.q_a_proj)
        weights["q_norm.gain"] = module.q_a_layernorm.weight.numpy()
    close(getattr(ref, form)(weights, x, mask, heads=3), theirs.numpy(), atol=2e-5)


def expert_weights(module):
    weights = matrices(r=module.gate)
    for e, (gate_up, down) in enumerate(
        zip(module.experts.gate_up_proj, module.experts.down_proj, strict=True)
    ):
        parts = zip("gud", (*gate_up.chunk(2), down), strict=True)
        weights |= {f"experts.{e}.w_{role}": w.numpy().T for role, w in parts}
    return weights


def test_mixtral_experts(normal):
    config = transformers.MixtralConfig(hidden_size=6, intermediate_size=5, num_local_experts=4)
    module, x = randomised(mixtral.MixtralSparseMoeBlock(config)), normal(2, 7, 6)
    close(ref.mixture_of_experts(expert_weights(module), x, 2), module(torch.tensor(x)).numpy())


def test_a_gated_shared_expert(normal):
    sizes = {"moe_intermediate_size": 5, "shared_expert_intermediate_size": 7, "num_experts": 5}
    config = transformers.Qwen2MoeConfig(hidden_size=6, **sizes, norm_topk_prob=True)
    module, x = randomised(qwen2_moe.Qwen2MoeSparseMoeBlock(config)), normal(2, 7, 6)
    shared = module.shared_expert
    own = matrices(g=shared.gate_proj, u=shared.up_proj, d=shared.down_proj)
    weights = expert_weights(module) | matrices(s=module.shared_expert_gate)
    weights |= {f"shared.{name}": w for name, w in own.items()}
    close(ref.mixture_of_experts(weights, x, 4), module(torch.tensor(x)).numpy())


def test_deepseek_routing(normal):
    sizes = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
    config = transformers.DeepseekV3Config(**DEEPSEEK, **sizes, routed_scaling_factor=1.0)
    router, bias = randomised(deepseek.DeepseekV3TopkRouter(config)), 0.3 * normal(12)
    router.e_score_correction_bias.copy_(torch.tensor(bias))
    logits, gates, chosen = router(torch.tensor(normal(50, 12)))
    sigmoid = Reference([("affinities", lambda ref, paper, logits: ref.sigmoid(logits))])
    ours = sigmoid.route(
        logits.double().numpy(), 3, lambda scores: ref.within_best_groups(scores + bias, 4, 2, 2)
    )
    close(ours, torch.zeros(50, 12).scatter(1, chosen, gates).numpy())


def test_balancing_loss(normal):
    """Transformers counts each expert's share of the tokens, which is k times as large."""
    logits = normal(30, 5)
    theirs = mixtral.load_balancing_loss_func((torch.tensor(logits),), 5, 2)
    close(2 * ref.balancing_loss(logits, 2), theirs.item())
