"""How an attention scores a query against a key: the scale, the rotation and the cap."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from transformer_conformance.observing.parts.attention_columns import (
    TINY,
    NotAttention,
    whole_numbers,
)
from transformer_conformance.observing.parts.attention_form import (
    AttentionForm,
    Columns,
    Core,
    Rotation,
)
from transformer_conformance.observing.parts.comparing import tidy


def with_scores(core: Core, form: AttentionForm, tolerance: float) -> AttentionForm:
    """Reads how the score of one key moves with each query, for three keys in turn.

    That is linear in the key. At the key's own position any rotation cancels, which leaves the
    scale and says which feature of the key meets which of the query. At other positions each
    feature also meets its partner, and the three keys give the partner, the sine and the cosine.
    """
    columns, key, queries = form.columns, *_probed_positions(form)
    own = key if key in queries else queries[0]
    numbers = torch.arange(1, columns.d_k + 1, dtype=torch.float64)
    flat, first, second = (_slopes(core, form, key, queries, numbers**n) for n in range(3))
    meets = whole_numbers(first[own] / flat[own], columns.d_k, max(1e-3, 20 * tolerance))
    if not torch.equal(meets.sort().values, numbers.long().expand_as(meets)):
        raise NotAttention
    scales = flat[own].median(0).values
    form = replace(
        form,
        columns=replace(columns, key=columns.key.gather(1, meets - 1)),
        scale=float(scales.median()),
    )
    if not (form.limit or columns.is_absorbed):
        form = replace(form, cap=_cap(core, columns, key, own, float(flat[own, 0].sum())))
    if own != key or key + 1 not in queries:
        return form

    flat, first, second, meets = flat[:, 0], first[:, 0], second[:, 0], meets[0]
    leak = first - meets * flat
    turns = leak[key + 1].abs() > 1e-11 * scales.abs()
    if not turns.any():
        return form
    partners = whole_numbers(((second - meets * first) / leak)[key + 1, turns], columns.d_k, 0.3)
    sines = leak[:, turns] / (partners - meets[turns])
    angles = torch.atan2(sines / scales[turns], (flat[:, turns] - sines) / scales[turns])
    far = max(queries)
    rotation = _rotation(turns, meets.argsort()[partners - 1], angles[[key + 1, far]], far - key)
    if not turns.all():
        plain = float(scales[~turns].median())
        gain = tidy(float(scales[turns].median()) / plain, tolerance)
        form, rotation = replace(form, scale=plain), replace(rotation, gain=gain)
    return replace(form, rotation=rotation)


def _probed_positions(form: AttentionForm) -> tuple[int, list[int]]:
    """A key, and the queries that see it and something else. Its own is among them if possible."""
    rows = [int(row) for row in form.judged_rows if form.allowed[row].sum() > 1]
    seen_by = [[row for row in rows if column[row]] for column in form.allowed.T]
    key = max(
        range(len(seen_by)),
        key=lambda j: (j in seen_by[j], j + 1 in seen_by[j], len(seen_by[j])),
    )
    if not seen_by[key]:
        raise NotAttention
    return key, seen_by[key]


def _slopes(
    core: Core, form: AttentionForm, key: int, queries: list[int], vector: Tensor
) -> Tensor:
    """(rows, heads, d_k): the gradient of each query's score for `key`, which holds `vector`."""
    columns, x = form.columns, core.zeros()
    size = vector.max()  # A large key might be clamped.
    x[:, columns.query] = TINY**2
    x[key, columns.value] = 1
    for head in columns.key:
        x[key, head] = vector / size
    value = x[key, columns.value[:, 0]]
    weight = core(x.requires_grad_())[queries][:, columns.output[:, 0]] / value
    weight = (weight if columns.gate is None else 2 * weight) / form.value_factor
    (gradient,) = torch.autograd.grad(weight.logit().sum(), x)
    return gradient[:, columns.query] * size


def _cap(core: Core, columns: Columns, key: int, query: int, unit_score: float) -> float | None:
    """A score of 100 shows as less in the odds between its key and the others."""

    def log_odds(size: float) -> float:
        x = core.zeros()
        x[query, columns.query], x[key, columns.key] = size, 1
        x[:, columns.value] = 1
        x[key, columns.value] = 0
        others = core(x)[query, columns.output[0, 0]]
        x[:, columns.value] = 1 - x[:, columns.value]
        return float((core(x)[query, columns.output[0, 0]] / others).log())

    score = 100.0
    capped = log_odds(score / unit_score) - log_odds(0.0)
    if not 0 < capped < score * (1 - 1e-5):
        return None
    low, high = capped, 1e6
    for _ in range(60):
        cap = math.sqrt(low * high)
        low, high = (cap, high) if cap * math.tanh(score / cap) < capped else (low, cap)
    return tidy(cap, 1e-4)


def _rotation(turns: Tensor, partners: Tensor, angles: Tensor, distance: int) -> Rotation:
    """`angles` holds each turning feature's angle at a distance of 1, and at `distance`."""
    features, others = turns.nonzero().flatten().numpy(), partners.numpy()
    leads = features < others
    if sorted([*features[leads], *others[leads]]) != list(features):
        raise NotAttention
    near, far = angles.numpy()[:, leads]
    # The far angle is the more exact, once it is known how many full turns it has made.
    refined = near + ((far - near * distance + np.pi) % (2 * np.pi) - np.pi) / distance
    frequencies = refined if np.allclose(refined, near, rtol=0.03, atol=0) else near
    is_halves = len(features) > 2 and np.array_equal(others[leads], features[len(features) // 2 :])
    rotated = features if is_halves else np.stack([features[leads], others[leads]], 1).flatten()
    order = np.concatenate([rotated, (~turns).nonzero().flatten().numpy()])
    return Rotation(order, "halves" if is_halves else "neighbours", frequencies)
