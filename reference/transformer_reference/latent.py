"""Multi-head latent attention (DeepSeek-V2, 2024), in the paper's symbols.

Keys and values come from one narrow latent vector for each token. That cannot carry a rotation, so
each head's query and key have a second part that is rotated, and all heads share that of the key.
"""

import math

from jaxtyping import Float

from transformer_reference.attention import Mask, concatenate_heads, split_heads
from transformer_reference.cells import side_by_side
from transformer_reference.layers import States
from transformer_reference.modern import kernel_attention, rms_norm, rotary, share_heads
from transformer_reference.weights import Array, Weights, project, scope


def latent_queries(
    weights: Weights, x: States, heads: int
) -> tuple[Float[Array, "*batch {heads} length d_k"], Float[Array, "*batch {heads} length d_r"]]:
    """q^C and q^R. Small models have no W^DQ, and project x itself."""
    if "w_dq" in weights:
        x = rms_norm(scope(weights, "q_norm"), project(weights, "dq", x))
    content = split_heads(project(weights, "uq", x), heads)
    return content, rotary(split_heads(project(weights, "qr", x), heads))


def latent_cache(
    weights: Weights, x: States
) -> tuple[Float[Array, "*batch length d_c"], Float[Array, "*batch 1 length d_r"]]:
    """c^KV and k^R: all that decoding has to keep of a token."""
    latent = rms_norm(scope(weights, "kv_norm"), project(weights, "dkv", x))
    return latent, rotary(split_heads(project(weights, "kr", x), 1))


def latent_scale(d_k: int, d_r: int) -> float:
    """Both parts of a head count."""
    return 1 / math.sqrt(d_k + d_r)


def latent_attention(weights: Weights, x: States, mask: Mask = None, *, heads: int) -> States:
    """The plain form, which expands the latent into each head's keys and values."""
    (q_c, q_r), (latent, k_r) = latent_queries(weights, x, heads), latent_cache(weights, x)
    k_c = split_heads(project(weights, "uk", latent), heads)
    value = split_heads(project(weights, "uv", latent), heads)
    query, key = side_by_side(q_c, q_r), side_by_side(k_c, share_heads(k_r, heads))
    scale = latent_scale(q_c.shape[-1], q_r.shape[-1])
    each = kernel_attention(query, key, value, mask, scale=scale)
    return project(weights, "o", concatenate_heads(each))


def absorbed_latent_attention(
    weights: Weights, x: States, mask: Mask = None, *, heads: int
) -> States:
    """The same function. W^UK moves to the queries and W^UV to the output."""
    (q_c, q_r), (latent, k_r) = latent_queries(weights, x, heads), latent_cache(weights, x)
    w_uk, w_uv = split_heads(weights["w_uk"], heads), split_heads(weights["w_uv"], heads)
    latent = split_heads(latent, 1)
    query, key = side_by_side(q_c @ w_uk.mT, q_r), side_by_side(latent, k_r)
    scale = latent_scale(q_c.shape[-1], q_r.shape[-1])
    each = kernel_attention(query, key, latent, mask, scale=scale) @ w_uv
    return project(weights, "o", concatenate_heads(each))
