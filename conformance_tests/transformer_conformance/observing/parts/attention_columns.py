"""Which columns of a core's inputs are each head's queries, keys and values."""

import torch
from torch import Tensor

from transformer_conformance.observing.parts.attention_form import Columns, Core

TINY = 1e-14
"""Queries and keys of this size leave the weights as they are, and still pass through a ReLU."""


class NotAttention(Exception):
    """The core does not answer a probe as attention would."""


def value_columns(core: Core) -> Tensor:
    """For each output, the input of which it is a mean. Each column holds its own number."""
    ones = core.zeros() + TINY
    base = core(0 * ones)
    unit = (core(ones) - base).nan_to_num()
    row = unit.abs().amin(1).argmax()
    numbers = (core(ones * torch.arange(1, core.shape[1] + 1)) - base)[row] / unit[row]
    return whole_numbers(numbers, core.shape[1]) - 1


def whole_numbers(measured: Tensor, most: int, tolerance: float = 1e-3) -> Tensor:
    numbers = measured.round()
    if not (((measured - numbers).abs() < tolerance) & (numbers >= 1) & (numbers <= most)).all():
        raise NotAttention
    return numbers.long()


def head_outputs(core: Core, values: Tensor) -> Tensor:
    """(heads, d_v). The outputs of a head are those that weigh the keys alike."""
    x = 0.3 * torch.rand(core.shape, dtype=torch.float64)
    x[:, values] = 1
    totals = core(x)
    x[:, values] = 1 + torch.rand(core.shape[0], 1, dtype=torch.float64)
    marks = (core(x) / totals).nan_to_num()
    marks = torch.rand(len(marks), dtype=torch.float64) @ marks / len(marks)
    marks, order = marks.sort()
    starts = (marks.diff() > 1e-13).nonzero().flatten() + 1
    heads = sorted((head.sort().values for head in order.tensor_split(starts)), key=min)
    if len({len(head) for head in heads}) > 1 or len(heads[0]) == 1 < len(heads):
        raise NotAttention
    return torch.stack(heads)


def resting_weights(core: Core, value: Tensor, output: Tensor) -> Tensor:
    """(heads, queries, keys), when all scores are 0. One-hot values read the weights out."""
    blocks = []
    for keys in torch.split(torch.arange(core.rows_of(value)), value.shape[1]):
        x = core.zeros()
        x[keys, value[:, : len(keys)]] = 1
        blocks.append(core(x)[:, output[:, : len(keys)]].transpose(0, 1))
    return torch.cat(blocks, -1)


def scoring_columns(core: Core, value: Tensor, output: Tensor, row: int) -> Columns:
    """Query `row` depends on its own row of the queries, and on several rows of the keys."""
    gate = _gate_columns(core, value, output)
    x = (0.1 + 0.2 * torch.rand(core.shape, dtype=torch.float64)).requires_grad_()
    y = core(x)[row]
    queries, keys = [], []
    for head in output:
        size = _gradient(y[head], x).abs()
        size[:, value] = 0
        if gate is not None:
            size[:, gate] = 0
        rows = (size > 1e-13 * size.max()).sum(0)
        queries.append((rows == 1).nonzero().flatten())
        keys.append((rows > 1).nonzero().flatten())
    if len(queries[0]) == len(keys[0]) + value.shape[1] and len(keys[0]):
        keys = [torch.cat(pair) for pair in zip(value, keys, strict=True)]  # Absorbed attention.
    if len({len(columns) for columns in queries + keys}) > 1 or not len(keys[0]):
        raise NotAttention
    columns = Columns(torch.stack(queries), torch.stack(keys), value, output, gate)
    lengths = [core.rows_of(part) for part in (columns.query, columns.key, value)]
    if lengths[0] != core.stretch.output.rows or lengths[1] != lengths[2]:
        raise NotAttention
    return columns


def value_factor(core: Core, columns: Columns, row: int, key: int) -> float:
    """What the weights of a query add up to when `key` takes all, so that no sink has any."""
    totals = []
    for sign in (1, -1):  # A rotation may turn the score negative.
        x = core.zeros()
        x[row, columns.query], x[key, columns.key], x[:, columns.value] = 1e3, sign * 1e3, 1
        totals.append(float(core(x)[row, columns.output[0, 0]]))
    return max(totals) if columns.gate is None else 2 * max(totals)


def value_limit(core: Core, columns: Columns, row: int) -> float:
    """The bound at which the values are clamped, or 0 for none."""
    outputs, huge = [], 1e6
    for size in (1e-3, huge):
        x = core.zeros()
        x[:, columns.value] = size
        outputs.append(float(core(x)[row, columns.output[0, 0]]))
    limit = 1e-3 * outputs[1] / outputs[0] if outputs[0] else huge
    return limit if limit < huge / 2 else 0.0


def _gradient(y: Tensor, x: Tensor) -> Tensor:
    if not y.requires_grad:
        raise NotAttention
    try:
        (gradient,) = torch.autograd.grad(y, x, 1 + torch.rand_like(y), retain_graph=True)
    except RuntimeError as error:
        raise NotAttention from error
    return gradient.nan_to_num()


def _gate_columns(core: Core, value: Tensor, output: Tensor) -> Tensor | None:
    """With equal values and no scores, only a sigmoid gate can move the output."""
    x = core.zeros()
    x[:, value] = 1
    resting = core(x).nan_to_num()
    row, step = resting.amin(1).argmax(), 1e-9
    x = core.zeros() + step * torch.arange(1, core.shape[1] + 1)
    x[:, value] = 1
    numbers = (core(x)[row] / resting[row] / 2).logit() / step
    if numbers.abs().max() < 0.5:
        return None
    return whole_numbers(numbers, core.shape[1], 0.2)[output] - 1
